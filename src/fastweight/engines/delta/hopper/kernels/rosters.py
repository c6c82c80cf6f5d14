"""The table that tells each CTA what to do. `scheduler` writes it, and the other kernels read it.

A *gang* is some CTAs that take neighbouring heads through the same tokens, and so share q and k in
the cache. Its *roster* is a list of works. The table is int32, and has a page of rosters for each
kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span

SCANS, MAPS, GRADIENTS = map(tl.constexpr, range(3))  # the kinds of page
NEVER = tl.constexpr(2**25)  # more chunks than a sequence has
MOST_CTAS, MOST_CUTS = tl.constexpr(256), tl.constexpr(32)

# A state is an index among the passed or the kept states, which are fp32 and value-first, or else:
OF_CALLER = tl.constexpr(-1)  # the initial or final state, or its gradient
NO_STATE = tl.constexpr(-2)

# The bits of a work's `marks`.
CLOSES = tl.constexpr(1)  # it has its sequence's last chunk
WAITS, RELAYS = tl.constexpr(2), tl.constexpr(4)  # another gang has the chunks before, or after

# The table's parts. It begins with the number of maps to apply after each cut.
_FLAGS = tl.constexpr(MOST_CUTS.value)  # [3 pages, CTAs, 2]
_HEADERS = tl.constexpr(_FLAGS.value + 6 * MOST_CTAS.value)  # [3 pages, gangs, 4]
FIRST_WORK = tl.constexpr(_HEADERS.value + 12 * MOST_CTAS.value)
WORK_FIELDS = tl.constexpr(12)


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
    head: tl.tensor
    column: tl.tensor  # its first value channel. Past the last lie the rows of a map's M
    source: tl.tensor  # the state before it
    target: tl.tensor  # and after it
    on_the_way: tl.tensor  # the first other that it stores: a copy of the caller's, or a kept one
    marks: tl.tensor
    pause: tl.tensor  # the chunks before that kept state
    spacing: tl.tensor  # and between it and each next one


@triton.jit
def small(hidden: tl.tensor) -> tl.tensor:
    return reveal(hidden).to(tl.int32)


@triton.jit
def header_at(table, kind: tl.tensor, gang: tl.tensor):
    """The offset of the first work, the works, the chunks, and the carriers or else the cuts."""
    return table + _HEADERS + (kind * MOST_CTAS + gang) * 4


@triton.jit
def flag_at(table, kind: tl.tensor, index: tl.tensor, half: tl.tensor):
    """A scan sets it once half of a relayed state's rows are written.

    A CTA of the gradients counts in it the chunks whose dq and dk it has stored.
    """
    return table + _FLAGS + (kind * MOST_CTAS + index) * 2 + half


@triton.jit
def open_roster(table, KIND: tl.constexpr, C: tl.constexpr) -> Roster:
    """This CTA's. It is empty if the scans have the other width."""
    BLOCKS: tl.constexpr = 2 // C.carriers
    head = tl.program_id(0) // BLOCKS
    header = header_at(table, KIND, head // C.gang)
    works = tl.load(header + 1)
    if KIND == SCANS:
        works = tl.where(tl.load(header + 3) == C.carriers, works, 0)
    column = tl.program_id(0) % BLOCKS * 64
    return Roster(table + tl.load(header), works, tl.load(header + 2), head % C.gang, column)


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
        head=tl.load(at + 4) + roster.member,
        column=tl.load(at + 5) + roster.column,
        source=_own(tl.load(at + 6), roster),
        target=_own(tl.load(at + 7), roster),
        on_the_way=_own(tl.load(at + 8), roster),
        marks=tl.load(at + 9),
        pause=tl.load(at + 10),
        spacing=tl.load(at + 11),
    )


@triton.jit
def store_works(at, works: Work, mask: tl.tensor) -> None:
    fields = works.sequence, works.span.start, works.span.length, works.span.entry, works.head
    fields += works.column, works.source, works.target, works.on_the_way, works.marks
    fields += works.pause, works.spacing
    for field in tl.static_range(WORK_FIELDS):
        tl.store(at + field, fields[field], mask)


@triton.jit
def count_chunks(work: Work) -> tl.tensor:
    return (work.span.length + 63) >> 6


@triton.jit
def chunk_of(work: Work, chunk: tl.tensor) -> Span:
    batch, start, length, entry = work.span
    return Span(batch, start + 64 * chunk, tl.minimum(length - 64 * chunk, 64), entry + chunk)


class Leaving(NamedTuple):
    """A kernel argument: dS' for each chunk, as `[rows, value heads, 128, 128]`.

    A chunk's row is its first token's `// 64`, which no other has, except at a sequence's *edge*:
    its last chunk. Edges have a row for each sequence after those. If their gradients are zeros
    the buffer ends before them, so that short sequences take no room.
    """

    data: tl.tensor
    edges: int  # hidden: the first of their rows
    rows: int


@triton.jit
def leaving_row(
    leaving: Leaving, sequences: Sequences, work: Work, chunk: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Of a chunk's dS' in the buffer as a matrix."""
    span = chunk_of(work, chunk)
    row = ((span.batch * reveal(sequences.tokens) + span.start) >> 6).to(tl.int32)
    is_edge = (work.marks & CLOSES != 0) & (chunk == count_chunks(work) - 1)
    row = tl.where(is_edge, small(leaving.edges) + work.sequence, row)
    return (row * C.value_heads + work.head) * 128
