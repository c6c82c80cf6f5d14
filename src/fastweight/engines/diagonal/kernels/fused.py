"""A whole forward pass in one kernel, for heads that fit in one tile and batches that fill a GPU.

It moves 40% of the bytes that `prepare_decays` and `scan_decays` do, but all its work is serial.
"""

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.pairs import factors_of, pair_scores, with_own_scores
from fastweight.engines.diagonal.kernels.workspace import key_window, load_bonus, value_window
from fastweight.tiles.bands import finite_gates, leading_bits, unknown_zero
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
    # Building the two bands anew at each iteration would cost a quarter more time.
    zero = unknown_zero(0)
    state, chunks = load_state(initial, sequence, owner, 0, C), tl.cdiv(span.length, C.chunk)
    for i in tl.range(chunks, num_stages=C.stages, disable_licm=True):
        row = (chunks - 1 - i if C.reverse else i) * C.chunk
        stored = load_tile(key_window(g, span, owner, C), row, 0)
        query = load_tile(key_window(q, span, head, C), row, 0)
        key = load_tile(key_window(k, span, owner, C), row, 0)
        value = load_tile(value_window(v, span, owner, C), row, 0)
        f = factors_of(query, key, finite_gates(stored), scale, zero, state, C)
        own = tl.sum(f.query * load_bonus(bonus, head, 0, C.key_slice, C)[None, :] * f.key, 1)
        total = tl.sum(f.gate.to(tl.float32), 0)
        reader, writer = f.reader.to(value.dtype), f.writer.to(value.dtype)
        scores = with_own_scores(pair_scores(f, total, scale, 1 + (i >> 30), C), own * scale)
        high = leading_bits(scores)  # in two parts, which makes up for bf16 pairs
        result = matmul(high.to(value.dtype), value, matmul(reader, state.to(value.dtype).T))
        result = matmul((scores - high).to(value.dtype), value, result)
        state = matmul(value.T, writer, state * exp(total)[None, :])
        store_tile(value_window(out, span, head, C), row, 0, result.to(value.dtype))
    if head % C.group == 0:
        store_state(final, sequence, owner, 0, state, C)
