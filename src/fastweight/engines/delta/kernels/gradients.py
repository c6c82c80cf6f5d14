"""The gradients of q and k, and the sums behind those of g and beta. All chunks run in parallel.

A program makes three passes over the value heads of its key head, each with few enough
accumulators to stay in registers: pairs of tokens, then queries and keys against the states.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    BETA,
    CARRIED,
    CROSSING,
    FACTORS,
    FEEDS_STATE,
    FEEDS_TOKENS,
    GATE_COARSE,
    GATE_FINE,
    KEY_NORM,
    KEY_READS_STATE,
    QUERY_NORM,
    QUERY_READS_STATE,
    SUMS,
    Vectors,
    key_window,
    load_last,
    load_vector,
    open_vectors,
    state_window,
    store_vector,
)
from fastweight.tiles.decay import RunningSum, decay_between, decay_from_start, pairwise_decay
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.matmul import matmul
from fastweight.tiles.norms import norm_backward, norm_factor
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile, token_window
from fastweight.tiles.workspaces import ChunkStates, state_index, workspace_row


class _Chunk(NamedTuple):
    """A program's tokens and head, and its queries and keys as given, with their norm factors."""

    sequences: Sequences
    span: Span
    first_head: tl.tensor
    query: tl.tensor
    key: tl.tensor
    query_norm: tl.tensor
    key_norm: tl.tensor


@triton.jit
def _vectors(
    buffer, chunk: _Chunk, head: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr
) -> Vectors:
    row = workspace_row(chunk.sequences, head, chunk.span)
    return open_vectors(buffer, row, chunk.span.length, COUNT, C)


@triton.jit
def _values(
    x: Strided, span: Span, head: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return load_tile(token_window(x, span, head, C.value_dim, C.chunk, BLOCK), 0, column)


@triton.jit
def _state(
    states: ChunkStates, index: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return load_tile(state_window(states.data, index, C.value_dim, BLOCK, C), column, 0)


@triton.jit
def _running_sum(factors: Vectors) -> RunningSum:
    """Past the chunk's length it stays as it is."""
    held = Vectors(factors.origin, tl.minimum(factors.token, factors.length - 1), factors.length)
    return RunningSum(load_vector(held, GATE_COARSE), load_vector(held, GATE_FINE))


@triton.jit
def _add_overlap(overlap: tl.tensor, state: tl.tensor, d_state: tl.tensor) -> tl.tensor:
    """Add `sum(state * d_state)`, to the diagonal of a square `overlap` or else to its one column.

    The square is for Hopper. There, Triton 3.6 gives a tile that is also read into registers one
    buffer too few, and prefetches into it under an unfinished product.
    """
    if overlap.shape[1] > 1:
        overlap = matmul(state, d_state.T, overlap)
    else:
        overlap += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)[:, None]
    return overlap


@triton.jit
def _total_overlap(overlap: tl.tensor) -> tl.tensor:
    if overlap.shape[1] > 1:
        channel = tl.arange(0, overlap.shape[0])
        overlap = tl.where(channel[:, None] == channel[None, :], overlap, 0.0)
    return tl.sum(tl.sum(overlap, 1))


@triton.jit
def _between_tokens(
    chunk: _Chunk,
    d_out: Strided,
    errors: Strided,
    dv: Strided,
    factors,
    sums,
    scale: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `Q Kᵀ` and `K Kᵀ`."""
    token = tl.arange(0, C.chunk)
    earlier = token[:, None] > token[None, :]
    query_key, key_key = matmul(chunk.query, chunk.key.T), matmul(chunk.key, chunk.key.T)
    d_query_key, d_key_key = tl.zeros_like(query_key), tl.zeros_like(key_key)
    for member in tl.range(C.group, num_stages=C.pair_stages):
        head = chunk.first_head + member
        by_query, by_key = tl.zeros_like(query_key), tl.zeros_like(key_key)
        for column in tl.range(0, C.value_dim, C.pair_block, num_stages=C.pair_stages):
            error = _values(errors, chunk.span, head, column, C.pair_block, C)
            d_result = _values(d_out, chunk.span, head, column, C.pair_block, C)
            d_residual = _values(dv, chunk.span, head, column, C.pair_block, C)
            by_query = matmul(d_result, error.T, by_query)
            by_key = matmul(d_residual, error.T, by_key)

        kept = _vectors(factors, chunk, head, FACTORS, C)
        beta = load_vector(kept, BETA)[None, :]
        reach = pairwise_decay(_running_sum(kept), C.split_gate) * chunk.key_norm[None, :]
        by_query *= reach * (chunk.query_norm * scale)[:, None]
        by_key = tl.where(earlier, by_key * reach * -chunk.key_norm[:, None], 0.0)
        d_query_key += by_query * beta
        d_key_key += by_key * beta

        pairs = by_query * query_key + by_key * key_key
        up_to = tl.cumsum(pairs * beta, 1)
        found = _vectors(sums, chunk, head, SUMS, C)
        store_vector(found, CROSSING, tl.sum(tl.where(earlier, up_to, 0.0), 0))
        store_vector(found, FEEDS_TOKENS, tl.sum(pairs, 0))
    return d_query_key.to(chunk.key.dtype), d_key_key.to(chunk.key.dtype)


@triton.jit
def _queries_and_state(
    chunk: _Chunk,
    d_out: Strided,
    factors,
    states: ChunkStates,
    sums,
    scale: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradient of the queries through what they read from the incoming state."""
    d_query = tl.zeros([C.chunk, C.key_block], tl.float32)
    for member in tl.range(C.group, num_stages=C.query_stages):
        head = chunk.first_head + member
        index = state_index(states, chunk.sequences, head, chunk.span, False, C.chunk)
        read = tl.zeros_like(d_query)
        for column in tl.range(0, C.value_dim, C.query_block, num_stages=C.query_stages):
            d_result = _values(d_out, chunk.span, head, column, C.query_block, C)
            read = matmul(d_result, _state(states, index, column, C.query_block, C), read)
        total = _running_sum(_vectors(factors, chunk, head, FACTORS, C))
        weight = decay_from_start(total, C.split_gate) * chunk.query_norm * scale
        d_query += read * weight[:, None]
        found = _vectors(sums, chunk, head, SUMS, C)
        store_vector(found, QUERY_READS_STATE, tl.sum(read * chunk.query, 1) * weight)
    return d_query


@triton.jit
def _keys_and_states(
    chunk: _Chunk,
    errors: Strided,
    dv: Strided,
    factors,
    states: ChunkStates,
    d_states: ChunkStates,
    sums,
    C: tl.constexpr,
) -> tl.tensor:
    """The keys' gradient, through their reads of the incoming state and writes to the outgoing."""
    d_key = tl.zeros([C.chunk, C.key_block], tl.float32)
    for member in tl.range(C.group, num_stages=C.state_stages):
        head = chunk.first_head + member
        index = state_index(states, chunk.sequences, head, chunk.span, False, C.chunk)
        d_index = state_index(d_states, chunk.sequences, head, chunk.span, True, C.chunk)
        read, written = tl.zeros_like(d_key), tl.zeros_like(d_key)
        overlap = tl.zeros([C.state_block, C.state_block if C.state_block >= 64 else 1], tl.float32)
        for column in tl.range(0, C.value_dim, C.state_block, num_stages=C.state_stages):
            state = _state(states, index, column, C.state_block, C)
            d_state = _state(d_states, d_index, column, C.state_block, C)
            d_residual = _values(dv, chunk.span, head, column, C.state_block, C)
            error = _values(errors, chunk.span, head, column, C.state_block, C)
            read = matmul(d_residual, state, read)
            written = matmul(error, d_state, written)
            overlap = _add_overlap(overlap, state, d_state)

        kept = _vectors(factors, chunk, head, FACTORS, C)
        total = _running_sum(kept)
        last = RunningSum(load_last(kept, GATE_COARSE), load_last(kept, GATE_FINE))
        read_weight = -decay_from_start(total, C.split_gate) * chunk.key_norm
        to_end = decay_between(last, total, C.split_gate) * chunk.key_norm
        d_key += read * read_weight[:, None] + written * (to_end * load_vector(kept, BETA))[:, None]
        found = _vectors(sums, chunk, head, SUMS, C)
        store_vector(found, KEY_READS_STATE, tl.sum(read * chunk.key, 1) * read_weight)
        store_vector(found, FEEDS_STATE, tl.sum(written * chunk.key, 1) * to_end)
        store_vector(found, CARRIED, _total_overlap(overlap))
    return d_key


@triton.jit
def chunk_gradients(
    q: Strided,
    k: Strided,
    d_out: Strided,
    errors: Strided,
    dv: Strided,
    sequences: Sequences,
    factors,
    states: ChunkStates,
    d_states: ChunkStates,
    sums,
    dq: Strided,
    dk: Strided,
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per place and key head. It fills `sums`."""
    place, key_head = tl.program_id(0) // C.key_heads, tl.program_id(0) % C.key_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            query = load_tile(key_window(q, span, key_head, C), 0, 0)
            key = load_tile(key_window(k, span, key_head, C), 0, 0)
            row = workspace_row(sequences, key_head * C.group, span)
            kept = open_vectors(factors, row, span.length, FACTORS, C)
            query_norm, key_norm = norm_factor(query, False), norm_factor(key, False)
            if C.normalize and not C.stores_unit_rows:
                query_norm, key_norm = load_vector(kept, QUERY_NORM), load_vector(kept, KEY_NORM)
            chunk = _Chunk(sequences, span, key_head * C.group, query, key, query_norm, key_norm)

            d_query_key, d_key_key = _between_tokens(
                chunk, d_out, errors, dv, factors, sums, scale, C
            )

            d_query = _queries_and_state(chunk, d_out, factors, states, sums, scale, C)
            d_query = matmul(d_query_key, key, d_query)
            if C.normalize:
                d_query = norm_backward(query, query_norm, d_query)
            if C.stores_unit_rows:
                d_query *= load_vector(kept, QUERY_NORM)[:, None]
            store_tile(key_window(dq, span, key_head, C), 0, 0, d_query)

            d_key = _keys_and_states(chunk, errors, dv, factors, states, d_states, sums, C)
            d_key = matmul(d_key_key, key, d_key)
            # On Hopper, Triton 3.4 to 3.7.0 miscompiles a transposed product as a left operand,
            # so the writers' terms are computed as their transposes.
            d_key += matmul(key.T, d_key_key, matmul(query.T, d_query_key)).T
            if C.normalize:
                d_key = norm_backward(key, key_norm, d_key)
            if C.stores_unit_rows:
                d_key *= load_vector(kept, KEY_NORM)[:, None]
            store_tile(key_window(dk, span, key_head, C), 0, 0, d_key)
