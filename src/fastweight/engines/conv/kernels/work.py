"""What one program of the convolution takes, and how it reads and writes."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.laps import lap_entry
from fastweight.tiles.scalars import Scalars, load_scalars
from fastweight.tiles.sequences import Sequences, Span, entry_owner, sequence_span
from fastweight.tiles.strided import Strided, row_address


class Work(NamedTuple):
    """A chunk of a sequence, and a tile of channels. Tokens count from the sequence's start."""

    sequence: tl.tensor
    span: Span
    start: tl.tensor
    end: tl.tensor
    channel: tl.tensor  # the tile's first
    heads: tl.tensor  # [rows, 1]: each row's first channel
    channels: tl.tensor
    inside: tl.tensor


@triton.jit
def find_work(sequences: Sequences, lap: tl.tensor, C: tl.constexpr) -> Work:
    """One program per place and tile."""
    entry = lap_entry(sequences, tl.program_id(0) // C.blocks, lap, C.chunk)
    sequence = entry_owner(sequences, entry, C.chunk)
    span = sequence_span(sequences, sequence, C.chunk)
    start = (entry - span.entry) * C.chunk
    start = tl.where(start < 0, span.length + 1, start)  # only bad offsets give that
    channel = C.first + tl.program_id(0) % C.blocks * (C.rows * C.head_dim)
    heads = channel + tl.arange(0, C.rows)[:, None] * C.head_dim
    column = tl.arange(0, C.columns)[None, :]
    if C.columns == C.head_dim and C.count % (C.rows * C.head_dim) == 0:
        inside = tl.full([C.rows, C.columns], True, tl.int1)
    else:
        inside = (column < C.head_dim) & (heads + column < C.first + C.count)
    end = tl.minimum(start + C.chunk, span.length)
    return Work(sequence, span, start, end, channel, heads, heads + column, inside)


@triton.jit
def is_idle(work: Work) -> tl.tensor:
    """An empty sequence keeps its first entry, which passes its state on."""
    return (work.start > 0) & (work.start >= work.span.length)


@triton.jit
def token_address(x: Strided, work: Work, token: tl.tensor) -> tl.tensor:
    return row_address(x, work.span.batch, work.span.start + token, 0) + work.channels


@triton.jit
def column_address(x: Scalars, work: Work, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """In `[rows, D, columns]`: a state, or a parameter with one row."""
    first = row * reveal(x.batch) + column * reveal(x.head)
    return x.data + first + work.channels * reveal(x.token)


@triton.jit
def load_column(x: Scalars | None, work: Work, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if x is None:
        tile = tl.zeros(work.channels.shape, tl.float32)
    else:
        tile = tl.load(column_address(x, work, row, column), work.inside, 0.0).to(tl.float32)
    return tile


@triton.jit
def load_inputs_before(
    x: Strided, initial: Scalars | None, work: Work, token: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Those that a token reaches back to, oldest first. The initial state precedes token 0."""
    inputs = ()
    for n in tl.static_range(C.width - 1):
        source = token - (C.width - 1) + n
        value = tl.load(token_address(x, work, source), work.inside & (source >= 0), 0.0)
        value = value.to(tl.float32)
        if initial is not None:
            address = column_address(initial, work, work.sequence, token + n)
            value += tl.load(address, work.inside & (source < 0), 0.0).to(tl.float32)
        inputs += (value,)
    return inputs


@triton.jit
def load_age(ages: Scalars | None, work: Work, token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if ages is None:
        age = tl.full([], C.width, tl.int32)
    else:
        age = load_scalars(ages, work.span, 0, token, token < work.span.length)
    return age
