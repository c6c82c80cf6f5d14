"""Where each sequence and chunk lies, worked out on the device.

*Entries* number the chunks. In a dense batch, sequence n owns those from `n * ceil(T / chunk)`. In
a packed one it owns those from `start // chunk + n`, which needs no prefix sum and leaves at most
one entry per sequence empty. Offsets are clamped into the tensor, so that bad ones give wrong
results but no stray access.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal


class Sequences(NamedTuple):
    """A kernel argument that describes a batch. The numbers are hidden."""

    offsets: torch.Tensor | None
    number: int
    tokens: int
    entries: int
    places: int | None  # those of the sequences, if programs may take `laps`


class Span(NamedTuple):
    """A run of tokens in a kernel, and the entry of its first chunk."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    entry: tl.tensor


def sequences_of(p: Any, entries: int = 0, places: int | None = None) -> Sequences:
    """Those of a problem."""
    offsets = None if p.cu_seqlens is None else p.cu_seqlens.contiguous()
    numbers = hide(p.sequences), hide(p[0].shape[1]), hide(entries)
    return Sequences(offsets, *numbers, None if places is None else hide(places))


@triton.jit
def load_offset(sequences: Sequences, index: tl.tensor) -> tl.tensor:
    offset = tl.load(sequences.offsets + index).to(tl.int64)
    return tl.minimum(tl.maximum(offset, 0), reveal(sequences.tokens)).to(tl.int32)


@triton.jit
def sequence_span(sequences: Sequences, index: tl.tensor, CHUNK: tl.constexpr) -> Span:
    """The tokens of one sequence."""
    zero = index * 0
    if sequences.offsets is None:
        length = reveal(sequences.tokens).to(tl.int32)
        span = Span(index, zero, length, index * tl.cdiv(length, CHUNK))
    else:
        start = load_offset(sequences, index)
        length = tl.maximum(load_offset(sequences, index + 1) - start, 0)
        span = Span(zero, start, length, start // CHUNK + index)
    return span


@triton.jit
def owner_of(
    sequences: Sequences,
    entry: tl.tensor,
    first: tl.tensor,
    beyond: tl.tensor,
    size: tl.tensor,
    SPARE: tl.constexpr,
) -> tl.tensor:
    """The last packed sequence n in a range for which `start // size + SPARE * n <= entry`."""
    while beyond - first > 1:
        middle = first + (beyond - first) // 2
        reached = load_offset(sequences, middle) // size + SPARE * middle <= entry
        first = tl.where(reached, middle, first)
        beyond = tl.where(reached, beyond, middle)
    return first


@triton.jit
def entry_owner(sequences: Sequences, entry: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    if sequences.offsets is None:
        owner = entry // tl.cdiv(reveal(sequences.tokens).to(tl.int32), CHUNK)
    else:
        owner = owner_of(
            sequences, entry, entry * 0, reveal(sequences.number).to(tl.int32), CHUNK, 1
        )
    return owner


@triton.jit
def chunk_span(sequences: Sequences, entry: tl.tensor, CHUNK: tl.constexpr) -> Span:
    """The tokens of the chunk in `entry`. An empty entry has length 0."""
    sequence = sequence_span(sequences, entry_owner(sequences, entry, CHUNK), CHUNK)
    skipped = (entry - sequence.entry) * CHUNK
    length = tl.where(skipped < 0, 0, tl.minimum(tl.maximum(sequence.length - skipped, 0), CHUNK))
    return Span(sequence.batch, sequence.start + skipped, length, entry)
