"""The gradients that follow from the scans' results. All chunks run in parallel.

The norms are held constant, and value heads are kept apart, until `finish_gradients`.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    Vectors,
    key_window,
    load_vector,
    square_window,
    store_vector,
)
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    BETA_SLOPE,
    D_LOG_BETA,
    D_OWN,
    FEEDS_STATE,
    FEEDS_TOKENS,
    KEY_NORM,
    QUERY_NORM,
    Work,
    is_keys_pair,
    pair_betas,
    pair_norms,
    vectors_of,
)
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.layouts import arrived
from fastweight.tiles.matmul import diagonal, matmul, rounded
from fastweight.tiles.norms import norm_backward, norm_factor
from fastweight.tiles.scalars import Scalars, store_scalars
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.spare import clear_spare_scalars, clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, open_window, store_tile, token_window
from fastweight.tiles.workspaces import ChunkStates, state_index, workspace_index, workspace_row


@triton.jit
def _values(x: Strided, work: Work, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    window = token_window(x, work.span, work.head, C.value_dim, C.chunk, C.value_slice)
    return load_tile(window, 0, first)


@triton.jit
def pair_gradients(
    d_out: Strided,
    errors: Strided,
    dv: Strided,
    sequences: Sequences,
    vectors,
    pairs,
    d_pairs,
    C: tl.constexpr,
) -> None:
    """One program per place and value head. `d_pairs` is for q and k as they are given."""
    place, head = tl.program_id(0) // C.value_heads, tl.program_id(0) % C.value_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            work = Work(span, head, workspace_row(sequences, head, span), head * 0)
            rows = vectors_of(vectors, work.row, span, C)
            kept = load_tile(square_window(pairs, work.row, span.length, C), 0, 0)
            query_norm, key_norm = load_vector(rows, QUERY_NORM), load_vector(rows, KEY_NORM)
            beta = load_vector(rows, BETA)
            by_key = tl.zeros([C.chunk, C.chunk], tl.float32)
            by_query = tl.zeros_like(by_key)
            for first in tl.range(0, C.value_dim, C.value_slice, num_stages=C.stages):
                error = _values(errors, work, first, C)
                by_key = matmul(_values(dv, work, first, C), error.T, by_key)
                by_query = matmul(error, _values(d_out, work, first, C).T, by_query)
            kept, of_keys = arrived(kept), is_keys_pair(C)
            query_norm, key_norm, beta = arrived(query_norm), arrived(key_norm), arrived(beta)
            feeds = tl.sum(tl.where(of_keys, 0.0, by_query * kept), 1)
            feeds -= tl.sum(tl.where(of_keys, by_key * kept, 0.0), 0)
            store_vector(rows, FEEDS_TOKENS, feeds)
            factors = pair_norms(query_norm, key_norm, C) * pair_betas(beta, C)
            gradient = tl.where(of_keys, by_key * -factors, by_query * factors)
            store_vector(rows, D_LOG_BETA, diagonal(by_key))
            store_vector(rows, D_OWN, diagonal(gradient))
            store_tile(square_window(d_pairs, work.row, span.length, C), 0, 0, rounded(gradient, C))


@triton.jit
def _state(
    states: ChunkStates, index: tl.tensor, work: Work, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    origin = states.data + index * (C.state_rows * C.state_width)
    window = open_window(
        origin, C.state_width, C.value_dim, C.key_dim, C.value_slice, C.state_slice
    )
    return load_tile(window, first, work.column)


@triton.jit
def _store_channels(x: Strided, work: Work, tile: tl.tensor, C: tl.constexpr) -> None:
    window = token_window(x, work.span, work.head, C.key_dim, C.chunk, C.state_slice)
    store_tile(window, 0, work.column, tile)


@triton.jit
def state_gradients(
    d_out: Strided,
    errors: Strided,
    dv: Strided,
    sequences: Sequences,
    vectors,
    states: ChunkStates,
    d_states: ChunkStates,
    query_shares: Strided,
    key_shares: Strided,
    d_writers: Strided,
    overlaps,
    C: tl.constexpr,
) -> None:
    """What the readers and writers of a chunk's states get, before any decay and without beta.

    One program per place, value head and slice of channels. `overlaps` are `sum(S ⊙ dS')`.
    """
    pair, part = tl.program_id(0) // C.state_slices, tl.program_id(0) % C.state_slices
    place, head = pair // C.value_heads, pair % C.value_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            work = Work(span, head, workspace_row(sequences, head, span), part * C.state_slice)
            rows = vectors_of(vectors, work.row, span, C)
            query_norm, key_norm = load_vector(rows, QUERY_NORM), load_vector(rows, KEY_NORM)
            index = state_index(states, sequences, head, span, False, C.chunk)
            d_index = state_index(d_states, sequences, head, span, True, C.chunk)
            d_query = tl.zeros([C.chunk, C.state_slice], tl.float32)
            d_key, d_writer = tl.zeros_like(d_query), tl.zeros_like(d_query)
            overlap = tl.zeros([C.state_slice, C.state_slice], tl.float32)
            for first in tl.range(0, C.value_dim, C.value_slice, num_stages=C.stages):
                state = _state(states, index, work, first, C)
                d_state = _state(d_states, d_index, work, first, C)
                overlap = matmul(state.T, d_state, overlap)
                d_query = matmul(_values(d_out, work, first, C), state, d_query)
                d_key = matmul(_values(dv, work, first, C), state, d_key)
                d_writer = matmul(_values(errors, work, first, C), d_state, d_writer)
            query_norm, key_norm = arrived(query_norm)[:, None], arrived(key_norm)[:, None]
            _store_channels(query_shares, work, d_query * query_norm, C)
            _store_channels(key_shares, work, d_key * -key_norm, C)
            _store_channels(d_writers, work, d_writer * key_norm, C)
            channels = work.column + tl.arange(0, C.state_slice)
            first_cell = workspace_index(sequences, head, span.entry) * C.key_block
            tl.store(overlaps + first_cell + channels, diagonal(overlap))


@triton.jit
def _finish_rows(
    x: Strided, shares: Strided, dx: Strided, span: Span, key_head: tl.tensor, C: tl.constexpr
) -> None:
    total = tl.zeros([C.chunk, C.key_block], tl.float32)
    for member in tl.range(C.group, num_stages=1):
        head = key_head * C.group + member
        total += load_tile(key_window(shares, span, head, C), 0, 0)
    if C.normalize:
        rows = load_tile(key_window(x, span, key_head, C), 0, 0)
        total = norm_backward(rows, norm_factor(rows, True), total)
    store_tile(key_window(dx, span, key_head, C), 0, 0, total)


@triton.jit
def _beta_gradient(rows: Vectors, C: tl.constexpr) -> tl.tensor:
    feeds = load_vector(rows, FEEDS_TOKENS)
    for part in tl.static_range(C.slices):
        feeds += load_vector(rows, FEEDS_STATE + part)
    beta, slope = load_vector(rows, BETA), load_vector(rows, BETA_SLOPE)
    # Those paths cancel on correlated keys. This form does not, but is lost as beta vanishes.
    feeds = tl.where(beta > 0.25, load_vector(rows, D_LOG_BETA) / tl.maximum(beta, 0.25), feeds)
    return feeds * slope


@triton.jit
def finish_gradients(
    q: Strided,
    k: Strided,
    sequences: Sequences,
    vectors,
    query_shares: Strided,
    key_shares: Strided,
    dq: Strided,
    dk: Strided,
    dv: Strided,
    dg: Strided,
    d_beta: Scalars,
    C: tl.constexpr,
) -> None:
    """One program per place and key head. It also clears every gradient's spare tokens."""
    place, key_head = tl.program_id(0) // C.key_heads, tl.program_id(0) % C.key_heads
    clear_spare_tokens(dq, sequences, C.key_heads, C.key_dim)
    clear_spare_tokens(dk, sequences, C.key_heads, C.key_dim)
    clear_spare_tokens(dv, sequences, C.value_heads, C.value_dim)
    clear_spare_tokens(dg, sequences, C.value_heads, C.key_dim)
    clear_spare_scalars(d_beta, sequences, C.value_heads)
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            _finish_rows(q, query_shares, dq, span, key_head, C)
            _finish_rows(k, key_shares, dk, span, key_head, C)
            for member in tl.range(C.group, num_stages=1):
                head = key_head * C.group + member
                rows = vectors_of(vectors, workspace_row(sequences, head, span), span, C)
                store_scalars(d_beta, span, head, rows.token, _beta_gradient(rows, C))
