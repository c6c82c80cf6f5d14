"""A whole forward pass in one kernel, for heads of 64 and batches that fill a GPU.

It moves 40% of the bytes that `prepare_decay_runs` and `scan_decays` do, but its work is serial.
The state is `[keys, values]`, with its keys in the order of `store_operand`.
"""

from fastweight.engines.diagonal.hopper.kernels.pairs import (
    fetch_inputs,
    fetch_square,
    find_factors,
    load_bonus,
    new_inputs,
)
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.ascent import store_operand
from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.names import async_copy, fence_async_shared, gl, jit, role_barrier
from fastweight.tiles.hopper.squares import BY_ROWS, locate, token_index
from fastweight.tiles.hopper.wgmma import (
    SQUARE,
    TILE,
    column_index,
    operand,
    row_index,
    shared_tiles,
    transposed,
)
from fastweight.tiles.sequences import Sequences, Span, sequence_span
from fastweight.tiles.strided import Strided, row_address, row_stride


@jit
def _cells(states: Strided, sequence: gl.tensor, head: gl.tensor, C: gl.constexpr):
    rows, values = row_index(SQUARE)[:, None], column_index(64, SQUARE)[None, :]
    keys, stride = rows % 32 * 2 + rows // 32, row_stride(states)
    within = values * stride + keys if C.state_v_first else keys * stride + values
    return row_address(states, sequence, 0, head) + within


@jit
def _from(span: Span, token: gl.tensor) -> Span:
    return Span(span.batch, span.start + token, span.length - token, span.entry)


@jit
def fused_decays(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    bonus,
    sequences: Sequences,
    initial: Strided | None,
    final: Strided | None,
    out: Strided,
    is_fused,
    scale: float,
    C: gl.constexpr,
) -> None:
    """One CTA per sequence and head."""
    if is_fused is not None:
        if not gl.load(is_fused):
            return
    dtype: gl.constexpr = v.data.dtype.element_ty
    sequence, head = gl.program_id(0) // C.query_heads, gl.program_id(0) % C.query_heads
    span = sequence_span(sequences, sequence, 64)
    inputs, values = new_inputs(q, k, g, 2), shared_tiles(dtype, 2, 64, 64)
    fetch_inputs(inputs, 0, q, k, g, span, head, 0, C)
    fetch_square(values.index(0), v, span, head, 0)
    async_copy.commit_group()
    state, weights = gl.zeros([64, 64], gl.float32, SQUARE), load_bonus(bonus, head, 0, C)
    if initial is not None:
        state = gl.load(_cells(initial, sequence, head, C)).to(gl.float32)
    for token in range(0, span.length, 64):
        stage, rest = token >> 6 & 1, _from(span, token + 64)
        async_copy.wait_group(0)
        role_barrier()
        fetch_inputs(inputs, stage ^ 1, q, k, g, rest, head, 0, C)
        fetch_square(values.index(stage ^ 1), v, rest, head, 0)
        async_copy.commit_group()
        found = find_factors(inputs, stage, weights, scale, C)

        reader = gl.allocate_shared_memory(dtype, [64, 64], TILE)
        writer = gl.allocate_shared_memory(dtype, [64, 64], TILE)
        entering = gl.allocate_shared_memory(dtype, [64, 64], TILE)
        store_operand(reader, found.reader)
        store_operand(writer, found.writer)
        entering.store(state.to(dtype))
        carry = found.carry.reshape(32, 2).permute(1, 0).reshape(64)
        state *= gl.convert_layout(carry, gl.SliceLayout(1, SQUARE))[:, None]
        fence_async_shared()
        role_barrier()
        scores, value = operand(found.scores, dtype, SQUARE), values.index(stage)
        result = wgmma.start_add(scores, value, wgmma.start(transposed(reader), entering))
        result, state = wgmma.finish_both(result, wgmma.start_add(writer, value, state))
        role_barrier()  # other warps may still read the tiles whose memory the store takes
        cells, exists = locate(out, _from(span, token), head, 0, pinned(token_index(out)))
        gl.store(cells, gl.convert_layout(result.to(dtype), BY_ROWS), exists)
    async_copy.wait_group(0)
    if final is not None:
        gl.store(_cells(final, sequence, head, C), state)
