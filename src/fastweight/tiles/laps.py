"""Grids that do not grow with the number of sequences, so that empty ones cost next to nothing.

A packed batch's grid has a *place* for each chunk's worth of tokens, and for some of the sequences.
A program goes on in *laps*, a grid apart, to the last sequence that has tokens. Most take one lap.
Their loops have `disable_licm`, as what is hoisted from them spills.
"""

from typing import Any

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span, chunk_span, load_offset, owner_of

_FEWEST_PROGRAMS = 1024  # enough to fill a GPU
_MOST_TOKENS = 256  # of the batch, for each sequence that has a place


def count_places(p: Any, programs: int) -> int:
    """How many of a problem's sequences have places, each of so many programs."""
    if p.cu_seqlens is None:
        return int(p.sequences)
    return int(
        min(p.sequences, max(p[0].shape[1] // _MOST_TOKENS, -(-_FEWEST_PROGRAMS // programs)))
    )


@triton.jit
def count_visited(sequences: Sequences, ALL: tl.constexpr) -> tl.tensor:
    """The packed sequences that the laps reach. With `ALL`, empty ones have a state to pass on."""
    number = reveal(sequences.number).to(tl.int32)
    if not ALL:
        if reveal(sequences.places) < number:
            last_token = load_offset(sequences, number) - 1
            number = owner_of(sequences, last_token, number * 0, number, 1, 0) + 1
    return number


@triton.jit
def _with_chunks(sequences: Sequences, number: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return (reveal(sequences.tokens).to(tl.int32) // CHUNK + number).to(tl.int32)


@triton.jit
def count_laps(
    sequences: Sequences, place: tl.tensor, CHUNK: tl.constexpr, ALL: tl.constexpr = False
) -> tl.tensor:
    """Of a program that takes chunks."""
    if sequences.offsets is None:
        laps = 1
    else:
        entries = _with_chunks(sequences, count_visited(sequences, ALL), CHUNK)
        laps = tl.cdiv(entries - place, _with_chunks(sequences, reveal(sequences.places), CHUNK))
    return laps


@triton.jit
def lap_entry(
    sequences: Sequences, place: tl.tensor, lap: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    return place + lap * _with_chunks(sequences, reveal(sequences.places), CHUNK)


@triton.jit
def lap_chunk(sequences: Sequences, place: tl.tensor, lap: tl.tensor, CHUNK: tl.constexpr) -> Span:
    """It has length 0 if the lap's entry is empty."""
    return chunk_span(sequences, lap_entry(sequences, place, lap, CHUNK), CHUNK)
