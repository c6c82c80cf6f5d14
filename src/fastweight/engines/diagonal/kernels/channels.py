"""What the kernels share that sum over value channels, given the state that enters each chunk.

A program takes one chunk, one query head and some key channels, so all chunks run in parallel.
Its tiles are `[channels, tokens]`: then bands and scores are right operands, which stay in shared
memory, and all that is computed goes into the next product from registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.workspace import (
    key_window,
    load_keys,
    state_window,
    value_window,
)
from fastweight.tiles.bands import decay_by_channel, half_band, turns, within
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import diagonal, matmul, pair_product, rounded
from fastweight.tiles.sequences import Sequences, Span, chunk_span, workspace_index
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile


class ChunkWork(NamedTuple):
    """What a program works on."""

    span: Span
    head: tl.tensor  # a query head
    owner: tl.tensor  # the head of the keys, gates and values
    column: tl.tensor  # the first key channel
    index: tl.tensor  # in a workspace


class Sums(NamedTuple):
    """The gradients of a chunk's four factors, with the scale."""

    scores: tl.tensor  # [readers, writers]
    readers: tl.tensor
    writers: tl.tensor
    carry: tl.tensor


@triton.jit
def find_work(sequences: Sequences, C: tl.constexpr) -> ChunkWork:
    """Neighbouring programs take the same chunk, and so find its values in the cache."""
    SLICES: tl.constexpr = (C.key_dim + C.key_slice - 1) // C.key_slice
    pair, column = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * C.key_slice
    head, entry = pair % C.query_heads, pair // C.query_heads
    span, index = chunk_span(sequences, entry, C.chunk), workspace_index(sequences, head, entry)
    return ChunkWork(span, head, head // C.group, column, index)


@triton.jit
def channel_cells(buffer, work: ChunkWork, C: tl.constexpr):
    """In a workspace with one number for each chunk and channel."""
    return buffer + work.index * C.key_block + work.column + tl.arange(0, C.key_slice)


@triton.jit
def load_carry(carries, work: ChunkWork, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each channel's decay over the chunk as a column, and whether all are mild."""
    carry = tl.load(channel_cells(carries, work, C), work.span.length > 0, 1.0)
    if C.precision == "fp32":
        carry = tl.exp(carry)
    return carry[:, None], tl.min(carry) >= tl.exp(C.mild_limit)


@triton.jit
def load_channels(x: Strided, work: ChunkWork, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_keys(x, work.span, head, work.column, C).T


@triton.jit
def store_channels(x: Strided, work: ChunkWork, tile: tl.tensor, C: tl.constexpr) -> None:
    window = key_window(x, work.span, work.head, C)
    store_tile(window, 0, work.column, tile.to(window.origin.dtype.element_ty).T)


@triton.jit
def sum_over_values(
    v: Strided,
    d_out: Strided,
    sequences: Sequences,
    states,
    d_states,
    work: ChunkWork,
    scale: tl.tensor,
    C: tl.constexpr,
) -> Sums:
    """`sum(state * d_state)` is the diagonal of a product, as no tile here may be read directly.

    On Hopper, Triton 3.6 would give that tile one buffer too few.
    """
    index = workspace_index(sequences, work.owner, work.span.entry)
    entering = state_window(states, index, C.value_dim, C.key_slice, C)
    d_scores = tl.zeros([C.chunk, C.chunk], tl.float32)
    d_readers = tl.zeros([C.key_slice, C.chunk], tl.float32)
    d_writers, overlap = tl.zeros_like(d_readers), tl.zeros([C.key_slice, C.key_slice], tl.float32)
    for row in tl.range(0, C.value_dim, C.value_block, num_stages=C.stages):
        value = load_tile(value_window(v, work.span, work.owner, C), 0, row)
        d_result = load_tile(value_window(d_out, work.span, work.head, C), 0, row)
        state = load_tile(entering, row, work.column)
        if d_states is not None:
            leaving = state_window(d_states, work.index, C.value_dim, C.key_slice, C)
            d_state = load_tile(leaving, row, work.column)
            overlap = matmul(state.T, d_state, overlap)
            d_writers = matmul(d_state.T, value.T, d_writers)
        d_scores = matmul(d_result, value.T, d_scores)
        d_readers = matmul(state.T, d_result.T, d_readers)
    # Masking an accumulator before any arithmetic would make ptxas serialise the products.
    return Sums(d_scores * scale, d_readers * scale, d_writers, diagonal(overlap)[:, None])


@triton.jit
def halving_level(
    half: tl.tensor,
    like: tl.tensor,
    d_scores: tl.tensor,
    both: tl.tensor,
    gate: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A level's band, its decay, the decayed `both` and that tile's gradient.

    `both` holds the level's readers and writers, and a row of `d_scores` a token's partners.
    """
    band = half_band(half, 0, like, C)
    factor = decay_by_channel(gate, band, C)
    decayed = rounded(tied(both, factor) * factor, C)
    opposite = (turns(C) & -half) ^ half
    straddling = tl.where(within(opposite, opposite * 0 + half, C), d_scores, 0.0)
    return band, factor, decayed, pair_product(decayed, straddling.T, None, C)
