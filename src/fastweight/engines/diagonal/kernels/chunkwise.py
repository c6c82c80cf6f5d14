"""The kernels that sum over value channels, given the state that enters each chunk.

A program takes one chunk, one query head and some key channels, so all chunks run in parallel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.bands import add_crossings, chunk_decay, rounded
from fastweight.engines.diagonal.kernels.pairs import add_pair_gradients, writes_before
from fastweight.engines.diagonal.kernels.workspace import (
    cells,
    key_window,
    load_bonus,
    load_keys,
    state_window,
    value_window,
)
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import matmul
from fastweight.tiles.sequences import Sequences, Span, chunk_span, workspace_index
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile


class _Sums(NamedTuple):
    """The gradients of a chunk's four factors, without the scale."""

    scores: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    carry: tl.tensor


@triton.jit
def _find_place(sequences: Sequences, C: tl.constexpr) -> tuple[Span, tl.tensor, tl.tensor]:
    """Chunk, query head and first key channel. Neighbours share their values in the cache."""
    STEPS: tl.constexpr = (C.key_dim + C.key_step - 1) // C.key_step
    pair, column = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS * C.key_step
    return chunk_span(sequences, pair // C.query_heads, C.chunk), pair % C.query_heads, column


@triton.jit
def _diagonal(square: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0.0), AXIS, keep_dims=True)


@triton.jit
def _sum_over_values(
    v: Strided,
    d_out: Strided,
    sequences: Sequences,
    states,
    d_states,
    span: Span,
    head: tl.tensor,
    column: tl.tensor,
    C: tl.constexpr,
) -> _Sums:
    """`sum(state * d_state)` is the diagonal of a product, as no tile here may be read directly.

    On Hopper, Triton 3.6 would give that tile one buffer too few.
    """
    index = workspace_index(sequences, head // C.group, span.slot)
    entering = state_window(states, index, C.value_dim, C.key_step, C)
    d_scores = tl.zeros([C.chunk, C.chunk], tl.float32)
    d_queries = tl.zeros([C.chunk, C.key_step], tl.float32)
    d_keys, overlap = tl.zeros_like(d_queries), tl.zeros([C.key_step, C.key_step], tl.float32)
    for row in tl.range(0, C.value_dim, C.value_block, num_stages=C.stages):
        value = load_tile(value_window(v, span, head // C.group, C), 0, row)
        d_result = load_tile(value_window(d_out, span, head, C), 0, row)
        state = load_tile(entering, row, column)
        if d_states is not None:
            own = workspace_index(sequences, head, span.slot)
            d_state = load_tile(
                state_window(d_states, own, C.value_dim, C.key_step, C), row, column
            )
            overlap = matmul(state.T, d_state, overlap)
            d_keys = matmul(value, d_state, d_keys)
        d_scores = matmul(d_result, value.T, d_scores)
        d_queries = matmul(d_result, state, d_queries)
    return _Sums(d_scores, d_queries, d_keys, _diagonal(overlap, 0))


@triton.jit
def read_transposed(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    sequences: Sequences,
    states,
    out: Strided,
    scale: float,
    C: tl.constexpr,
) -> None:
    """`scale * S q`, which is the gradient of a query whose cotangent is q."""
    span, head, column = _find_place(sequences, C)
    if span.length == 0:
        return
    stored = load_keys(g, span, head // C.group, column, C)
    key = load_keys(k, span, head // C.group, column, C)
    sums = _sum_over_values(v, q, sequences, states, None, span, head, column, C)
    decay = chunk_decay(stored, sums.scores, C)
    key = tied(key, decay.read)
    result = sums.queries * decay.read + _diagonal(sums.scores, 1) * key
    weights = rounded(sums.scores, C)
    result = add_pair_gradients(result, result, result, weights, key, key, decay, C)[0]
    store_tile(key_window(out, span, head, C), 0, column, result * scale)


@triton.jit
def decay_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    bonus,
    d_out: Strided,
    sequences: Sequences,
    states,
    d_states,
    dq: Strided | None,
    dk: Strided,
    dg: Strided,
    bonus_shares,
    scale: float,
    C: tl.constexpr,
) -> None:
    """The gradients of all that is as wide as k. A gate's is the sum of the paths that cross it."""
    span, head, column = _find_place(sequences, C)
    if span.length == 0:
        return
    sums = _sum_over_values(v, d_out, sequences, states, d_states, span, head, column, C)
    d_own = _diagonal(sums.scores, 1) * scale
    d_scores = rounded(sums.scores * scale, C)
    d_scores = tl.where(writes_before(C), d_scores, tied(d_scores.T, sums.scores))
    weights = load_bonus(bonus, head, column, C.key_step, C)
    stored = load_keys(g, span, head // C.group, column, C)
    key, query = load_keys(k, span, head // C.group, column, C), load_keys(q, span, head, column, C)
    query, key = tied(query, sums.queries), tied(tied(key, query), sums.queries)
    if bonus is not None:
        index = workspace_index(sequences, head, span.slot)
        shares = cells(bonus_shares, index, 1, C.key_block, C.key_step) + column
        tl.store(shares, tl.sum(d_own * query * key, 0, keep_dims=True))

    decay = chunk_decay(stored, sums.scores, C)
    d_query, d_key = sums.queries * (decay.read * scale), sums.keys * decay.write
    d_gate = tl.broadcast_to(sums.carry * tl.exp(decay.total)[None, :], d_key.shape)
    d_gate = add_crossings(d_gate, d_query * query, C.chunk, True, C)
    d_gate = add_crossings(d_gate, d_key * key, C.chunk, False, C)
    d_query, d_key = d_query + d_own * weights * key, d_key + d_own * weights * query
    d_query, d_key, d_gate = add_pair_gradients(
        d_query, d_key, d_gate, d_scores, query, key, decay, C
    )
    store_tile(key_window(dg, span, head, C), 0, column, d_gate)
    store_tile(key_window(dk, span, head, C), 0, column, d_key)
    if dq is not None:
        store_tile(key_window(dq, span, head, C), 0, column, d_query)
