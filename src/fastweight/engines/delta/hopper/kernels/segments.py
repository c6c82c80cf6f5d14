"""How a batch is cut: in heads into slabs, and on the device long sequences in time into segments.

A slab is the value heads of one launch, whose states and errors share one set of buffers.

The host gives a size and a limit. A sequence longer than the limit gets a segment for each `size`
tokens, and the others stay whole. Segments are counted in the order in which a scan visits them,
and have entries, just as chunks do. The cuts of a packed sequence are numbered from `start // size`
on, so short sequences cost no room for maps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal
from fastweight.tiles.sequences import Sequences, Span, owner_of, sequence_span


class Splitting(NamedTuple):
    """A kernel argument. Both are hidden numbers of tokens, and the size is whole chunks."""

    size: int
    limit: int


class Segment(NamedTuple):
    """Segment `part` of `parts`. There is none unless `0 <= part < parts`."""

    sequence: tl.tensor
    part: tl.tensor
    parts: tl.tensor
    first_cut: tl.tensor  # the sequence's; cut `first_cut + part` follows this segment


def splitting(size: int, limit: int) -> Splitting:
    return Splitting(hide(size), hide(limit))


def count_cuts(number: int, tokens: int, packed: bool, size: int) -> int:
    """The cuts that `number` sequences need room for, in rows of `tokens`."""
    return tokens // size if packed else number * (max(tokens - 1, 0) // size)


@triton.jit
def _row_cuts(sequences: Sequences, size: tl.tensor) -> tl.tensor:
    return tl.maximum(reveal(sequences.tokens).to(tl.int32) - 1, 0) // size


@triton.jit
def first_segment(sequences: Sequences, split: Splitting, sequence: tl.tensor) -> Segment:
    size, span = reveal(split.size).to(tl.int32), sequence_span(sequences, sequence, 64)
    if sequences.offsets is None:
        first_cut = sequence * _row_cuts(sequences, size)
    else:
        first_cut = span.start // size
    parts = tl.where(span.length > reveal(split.limit), (span.length - 1) // size + 1, 1)
    return Segment(sequence, sequence * 0, parts, first_cut)


@triton.jit
def find_segment(
    sequences: Sequences, split: Splitting, index: tl.tensor, SPARE: tl.constexpr
) -> Segment:
    """The segment of entry `index`, or with `SPARE` 0 the one before cut `index`."""
    size = reveal(split.size).to(tl.int32)
    tokens, number = reveal(sequences.tokens).to(tl.int32), reveal(sequences.number).to(tl.int32)
    if sequences.offsets is None:
        sequence = index // (_row_cuts(sequences, size) + SPARE)
    else:
        first, beyond = index * 0, number
        if SPARE:
            first, beyond = tl.maximum(index - tokens // size, 0), tl.minimum(index + 1, number)
        sequence = owner_of(sequences, index, first, beyond, size, SPARE)
    _, _, parts, first_cut = first_segment(sequences, split, sequence)
    return Segment(sequence, index - first_cut - SPARE * sequence, parts, first_cut)


@triton.jit
def _chunks_before(
    segment: Segment, part: tl.tensor, chunks: tl.tensor, SHARES: tl.constexpr
) -> tl.tensor:
    """The first segment has one share more: it runs beside the others' maps, which are slower."""
    shares = tl.where(part > 0, SHARES * part + 1, 0)
    return (chunks.to(tl.int64) * shares // (SHARES * segment.parts + 1)).to(tl.int32)


@triton.jit
def segment_span(
    sequences: Sequences, segment: Segment, REVERSE: tl.constexpr, C: tl.constexpr
) -> Span:
    span = sequence_span(sequences, segment.sequence, 64)
    if segment.parts > 1:
        chunks = tl.cdiv(span.length, 64)
        first = _chunks_before(segment, segment.part, chunks, C.shares)
        end = _chunks_before(segment, segment.part + 1, chunks, C.shares)
        if REVERSE:
            first, end = chunks - end, chunks - first
        length = tl.maximum(tl.minimum(span.length, 64 * end) - 64 * first, 0)
        span = Span(span.batch, span.start + 64 * first, length, span.entry + first)
    return span


class Slab(NamedTuple):
    """A kernel argument: hidden numbers of value heads, in whole groups."""

    first: int
    heads: int


def slab_of(first: int, heads: int) -> Slab:
    return Slab(hide(first), hide(heads))


@triton.jit
def slab_heads(slab: Slab) -> tuple[tl.tensor, tl.tensor]:
    return reveal(slab.first).to(tl.int32), reveal(slab.heads).to(tl.int32)
