"""A whole forward pass in one kernel, for heads that fit in one tile and batches that fill a GPU.

It moves 40% of the bytes that `prepare_decays` and `scan_decays` do, but all its work is serial.
"""

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.bands import finite_gates, unknown_zero
from fastweight.engines.diagonal.kernels.pairs import (
    factors_of,
    in_two_parts,
    pair_scores,
    with_own_scores,
)
from fastweight.engines.diagonal.kernels.workspace import key_window, load_bonus, value_window
from fastweight.tiles.decay import exp
from fastweight.tiles.matmul import matmul
from fastweight.tiles.sequences import Sequences, sequence_span
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile


@triton.jit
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
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per sequence and query head."""
    sequence, head = tl.program_id(0) // C.query_heads, tl.program_id(0) % C.query_heads
    span, owner = sequence_span(sequences, sequence, C.chunk), head // C.group
    state, chunks = load_state(initial, sequence, owner, 0, C), tl.cdiv(span.length, C.chunk)
    for step in tl.range(chunks, num_stages=C.stages, disable_licm=True):
        row = (chunks - 1 - step if C.reverse else step) * C.chunk
        stored = load_tile(key_window(g, span, owner, C), row, 0)
        query = load_tile(key_window(q, span, head, C), row, 0)
        key = load_tile(key_window(k, span, owner, C), row, 0)
        value = load_tile(value_window(v, span, owner, C), row, 0)
        f = factors_of(query, key, finite_gates(stored), scale, unknown_zero(step), state, C)
        own = tl.sum(f.query * load_bonus(bonus, head, 0, C.key_step, C)[None, :] * f.key, 1)
        total = tl.sum(f.gate.to(tl.float32), 0)
        # Only `value` may be an operand in shared memory after the branch in `pair_scores`.
        result = matmul(f.reader.to(value.dtype), state.to(value.dtype).T)
        state = matmul(value.T, f.writer.to(value.dtype), state * exp(total)[None, :])
        scores = with_own_scores(pair_scores(f, total, scale, True, C), own * scale)
        high, low = in_two_parts(scores)
        result = matmul(high, value, matmul(low, value, result))
        store_tile(value_window(out, span, head, C), row, 0, result.to(value.dtype))
    if head % C.group == 0:
        store_state(final, sequence, owner, 0, state, C)
