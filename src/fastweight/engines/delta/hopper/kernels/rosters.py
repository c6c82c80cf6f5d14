"""The table that tells each CTA what to do. `scheduler` writes it, and the other kernels read it.

A *gang* is some CTAs that take neighbouring heads through the same tokens, and so share q and k in
the cache. Its *roster* is a list of works. The table is int32, and has a page of rosters for each
kernel and direction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span

SCANS, MAPS, GRADIENTS = map(tl.constexpr, range(3))  # the kinds of page
MOST_CTAS, MOST_CUTS = tl.constexpr(256), tl.constexpr(32)

# A state is an index among the passed states, which are fp32 and value-first, or one of these.
OF_CALLER = tl.constexpr(-1)  # the initial or final state, or its gradient
NO_STATE = tl.constexpr(-2)

# The bits of a work's `marks`.
OPENS, CLOSES = tl.constexpr(1), tl.constexpr(2)  # it has its sequence's first or last chunk
WAITS, RELAYS = tl.constexpr(4), tl.constexpr(8)  # another gang has the chunks before, or after

# The table's parts. It begins with the number of maps to apply after each cut.
_FLAGS = tl.constexpr(MOST_CUTS.value)  # [2 kinds, relayed states, 2 halves]
_HEADERS = tl.constexpr(_FLAGS.value + 8 * MOST_CTAS.value)  # [5 pages, gangs, 4]
FIRST_WORK = tl.constexpr(_HEADERS.value + 20 * MOST_CTAS.value)
WORK_FIELDS = tl.constexpr(10)


class Slab(NamedTuple):
    """A kernel argument, of hidden numbers: the value heads that share one set of buffers."""

    first: int
    heads: int  # in whole groups
    gang: int  # the value heads of a gang that scans
    key_gang: int  # the key heads of one that takes gradients


class Roster(NamedTuple):
    """A gang's, as one of its CTAs sees it."""

    first: tl.tensor  # the address of its first work. The others lie before it
    works: tl.tensor
    chunks: tl.tensor  # of them all
    member: tl.tensor  # this CTA's head, counted in the gang
    column: tl.tensor  # and its first value channel


class Work(NamedTuple):
    """Consecutive chunks of one sequence and head."""

    sequence: tl.tensor
    span: Span
    member: tl.tensor  # its head, counted in the slab
    column: tl.tensor  # its first value channel. Past the last lie the rows of a map's M
    source: tl.tensor  # the state before it
    target: tl.tensor  # and after it
    copy: tl.tensor  # where a sequence's first map leaves the caller's state, for the scan
    marks: tl.tensor


@triton.jit
def small(hidden: tl.tensor) -> tl.tensor:
    return reveal(hidden).to(tl.int32)


@triton.jit
def header_at(table, kind: tl.tensor, direction: tl.tensor, gang: tl.tensor):
    """The offset of the first work, the works, the chunks, and the carriers or else the cuts."""
    return table + _HEADERS + ((2 * kind + direction) * MOST_CTAS + gang) * 4


@triton.jit
def flag_at(table, kind: tl.tensor, state: tl.tensor, half: tl.tensor):
    """It is set once half of a relayed state's rows are written."""
    return table + _FLAGS + (kind * 2 * MOST_CTAS + state) * 2 + half


@triton.jit
def open_roster(table, heads: tl.tensor, KIND: tl.constexpr, CARRIERS: tl.constexpr) -> Roster:
    """This CTA's, in a gang of so many heads. It is empty if the scans have the other width."""
    BLOCKS: tl.constexpr = 2 // CARRIERS
    head = tl.program_id(0) // BLOCKS
    header = header_at(table, KIND, tl.program_id(1), head // heads)
    works = tl.load(header + 1)
    if KIND == SCANS:
        works = tl.where(tl.load(header + 3) == CARRIERS, works, 0)
    column = tl.program_id(0) % BLOCKS * 64
    return Roster(table + tl.load(header), works, tl.load(header + 2), head % heads, column)


@triton.jit
def _own(state: tl.tensor, roster: Roster) -> tl.tensor:
    return tl.where(state < 0, state, state + roster.member)


@triton.jit
def load_work(roster: Roster, index: tl.tensor, sequences: Sequences) -> Work:
    """A role loads only the fields that it uses."""
    at = roster.first - index * WORK_FIELDS
    sequence = tl.load(at)
    batch = sequence if sequences.offsets is None else sequence * 0
    return Work(
        sequence=sequence,
        span=Span(batch, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)),
        member=tl.load(at + 4) + roster.member,
        column=tl.load(at + 5) + roster.column,
        source=_own(tl.load(at + 6), roster),
        target=_own(tl.load(at + 7), roster),
        copy=_own(tl.load(at + 8), roster),
        marks=tl.load(at + 9),
    )


@triton.jit
def store_works(at, works: Work, mask: tl.tensor) -> None:
    fields = works.sequence, works.span.start, works.span.length, works.span.entry, works.member
    fields += works.column, works.source, works.target, works.copy, works.marks
    for field in tl.static_range(WORK_FIELDS):
        tl.store(at + field, fields[field], mask)


@triton.jit
def count_chunks(work: Work) -> tl.tensor:
    return (work.span.length + 63) >> 6


@triton.jit
def chunk_of(work: Work, chunk: tl.tensor) -> Span:
    batch, start, length, entry = work.span
    return Span(batch, start + 64 * chunk, tl.minimum(length - 64 * chunk, 64), entry + chunk)


class Kept(NamedTuple):
    """A kernel argument: a state for each chunk, as `[rows, heads of the slab, 128, 128]`.

    A chunk's row is its first token's `// 64`, which no other has, except at a sequence's *edge*:
    its first chunk, or for gradients its last. Edges have a row for each sequence after those. If
    their states are zeros the buffer ends before them, so that short sequences take no room.
    """

    data: tl.tensor
    edges: int  # hidden: the first of their rows
    rows: int


@triton.jit
def kept_row(
    kept: Kept,
    sequences: Sequences,
    slab: Slab,
    work: Work,
    chunk: tl.tensor,
    member: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Of a chunk's state in the buffer as a matrix. `EDGE` is `OPENS` or `CLOSES`."""
    span = chunk_of(work, chunk)
    row = ((span.batch * reveal(sequences.tokens) + span.start) >> 6).to(tl.int32)
    is_edge = (work.marks & EDGE != 0) & (chunk == (0 if EDGE == OPENS else count_chunks(work) - 1))
    row = tl.where(is_edge, small(kept.edges) + work.sequence, row)
    return (row * small(slab.heads) + member) * 128
