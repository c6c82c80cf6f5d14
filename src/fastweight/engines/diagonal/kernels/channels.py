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
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import diagonal, matmul, pair_product, rounded
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile
from fastweight.tiles.workspaces import ChunkStates, state_index, workspace_index


class ChunkWork(NamedTuple):
    """What a program works on."""

    span: Span
    head: tl.tensor  # a query head
    owner: tl.tensor  # the head of the keys, gates and values
    column: tl.tensor  # the first key channel


class Sums(NamedTuple):
    """The gradients of a chunk's four factors, with the scale."""

    scores: tl.tensor  # [readers, writers]
    readers: tl.tensor
    writers: tl.tensor
    carry: tl.tensor


@triton.jit
def _assignment(C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The place and head in one number, and the first key channel.

    Neighbouring programs take the same chunk, and so find its values in the cache.
    """
    SLICES: tl.constexpr = (C.key_dim + C.key_slice - 1) // C.key_slice
    return tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * C.key_slice


@triton.jit
def count_works(sequences: Sequences, C: tl.constexpr) -> tl.tensor:
    return count_laps(sequences, _assignment(C)[0] // C.query_heads, C.chunk)


@triton.jit
def find_work(sequences: Sequences, lap: tl.tensor, C: tl.constexpr) -> ChunkWork:
    pair, column = _assignment(C)
    span, head = lap_chunk(sequences, pair // C.query_heads, lap, C.chunk), pair % C.query_heads
    return ChunkWork(span, head, head // C.group, column)


@triton.jit
def add_bonus_shares(
    shares, channels: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> None:
    """`shares` is `[places, heads, WIDTH]`. Each cell has one program, which adds up its laps."""
    tl.atomic_add(shares + _assignment(C)[0].to(tl.int64) * WIDTH + channels, values, sem="relaxed")


@triton.jit
def load_carry(
    carries, sequences: Sequences, work: ChunkWork, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each channel's decay over the chunk as a column, and whether all are mild."""
    first = workspace_index(sequences, work.head, work.span.entry) * C.key_block + work.column
    carry = tl.load(carries + first + tl.arange(0, C.key_slice), work.span.length > 0, 1.0)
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
    states: ChunkStates,
    d_states: ChunkStates | None,
    work: ChunkWork,
    scale: tl.tensor,
    C: tl.constexpr,
) -> Sums:
    """`sum(state * d_state)` is the diagonal of a product, as no tile here may be read directly.

    On Hopper, Triton 3.6 would give that tile one buffer too few.
    """
    index = state_index(states, sequences, work.owner, work.span, C.reverse, C.chunk)
    entering = state_window(states, index, C.value_dim, C.key_slice, C)
    if d_states is not None:
        index = state_index(d_states, sequences, work.head, work.span, not C.reverse, C.chunk)
        leaving = state_window(d_states, index, C.value_dim, C.key_slice, C)
    d_scores = tl.zeros([C.chunk, C.chunk], tl.float32)
    d_readers = tl.zeros([C.key_slice, C.chunk], tl.float32)
    d_writers, overlap = tl.zeros_like(d_readers), tl.zeros([C.key_slice, C.key_slice], tl.float32)
    for row in tl.range(0, C.value_dim, C.value_block, num_stages=C.stages):
        value = load_tile(value_window(v, work.span, work.owner, C), 0, row)
        d_result = load_tile(value_window(d_out, work.span, work.head, C), 0, row)
        state = load_tile(entering, row, work.column)
        if d_states is not None:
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
