"""The kernel that shares a batch out among the gangs, by its true lengths.

A *job* is a segment's scan or map, for the heads of one gang. Jobs are laid end to end, and each
gang gets an equal stretch of that line, which is no shorter than any job. A job that two gangs
share is *relayed*: one runs its first chunks before all else, and the next runs the rest last of
all. That is McNaughton's rule, and no schedule ends sooner.

The gradients need no relay. The forward pass knows their rosters, and keeps a state for each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.hopper.kernels.rosters import (
    CLOSES,
    FIRST_WORK,
    GRADIENTS,
    MAPS,
    MOST_CUTS,
    NEVER,
    NO_STATE,
    OF_CALLER,
    RELAYS,
    SCANS,
    WAITS,
    WORK_FIELDS,
    Work,
    flag_at,
    header_at,
    small,
    store_works,
)
from fastweight.engines.delta.kernels.gate_gradients import clear_spare_gradients
from fastweight.tiles.integers import reveal
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences, Span, sequence_span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided

_BLOCK = tl.constexpr(256)  # sequences at a time
_FOREVER = tl.constexpr(1e30)
_FILLED = tl.constexpr(2048)  # cells of kept states at a time

# Microseconds on an H100. Those for a chunk are the config's `paces`.
_CUTTING = tl.constexpr(16.0)  # to start the maps and their chain
_CHAINED = tl.constexpr(1.75)  # one cut
_RELAYED = tl.constexpr(12.0)  # what a launch loses if it has more jobs than CTAs
_READ_TWICE = tl.constexpr(1.15)  # two narrow CTAs' time for memory, over a wide one's


class Limits(NamedTuple):
    """A kernel argument, of hidden numbers: what the host has launched, and made room for."""

    multiprocessors: int
    widths: int  # the sum of the carriers of the scans that it launches
    least_parts: int  # of the longest sequence
    cuts: int
    relays: int  # passed states, before those of the cuts
    kept: int  # states: one for each CTA of the gradients, at most
    works: int  # on a page
    overhead: int  # the chunks that a job's states cost
    keeps_empty: int  # whether an empty sequence has a state to copy


class _Jobs(NamedTuple):
    """Those of some sequences."""

    span: Span
    parts: tl.tensor  # segments
    each: tl.tensor  # the chunks of one, of which the last may have fewer
    count: tl.tensor
    cost: tl.tensor  # of one


class _Totals(NamedTuple):
    jobs: tl.tensor
    cuts: tl.tensor
    cost: tl.tensor
    longest: tl.tensor  # the greatest cost of a job
    number: tl.tensor  # of sequences, up to the last with a job


@triton.jit
def _spans(sequences: Sequences, index: tl.tensor, number: tl.tensor) -> Span:
    batch, start, length, entry = sequence_span(sequences, tl.minimum(index, number - 1), 64)
    return Span(batch, start, tl.where(index < number, length, 0), entry)


@triton.jit
def _jobs(
    sequences: Sequences,
    limits: Limits,
    index: tl.tensor,
    number: tl.tensor,
    size: tl.tensor,
    kind: tl.tensor,
) -> _Jobs:
    """A first segment's map is one job, a middle one's h and M are two, and the last has none."""
    span = _spans(sequences, index, number)
    parts, each = index * 0 + 1, (span.length + 63) >> 6
    if size < NEVER:
        parts = tl.maximum(tl.cdiv(each, size), 1)
        each = tl.cdiv(each, parts)
    copies = (index < number) & (small(limits.keeps_empty) == 1) & (kind == SCANS)
    count = tl.where(kind == MAPS, tl.maximum(2 * parts - 3, 0), parts)
    cost = tl.maximum(each + tl.where(kind == GRADIENTS, 0, small(limits.overhead)), 1)
    return _Jobs(span, parts, each, tl.where((each > 0) | copies, count, 0), cost)


@triton.jit
def _totals(
    sequences: Sequences, limits: Limits, number: tl.tensor, size: tl.tensor, kind: tl.tensor
) -> _Totals:
    none = tl.zeros([_BLOCK], tl.int32)
    jobs, cuts, cost, longest, used = none, none, none.to(tl.int64), none, none
    for first in range(0, number, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        own = _jobs(sequences, limits, index, number, size, kind)
        jobs, cuts, cost = jobs + own.count, cuts + own.parts - 1, cost + own.count * own.cost
        longest = tl.where(own.count > 0, tl.maximum(longest, own.cost), longest)
        used = tl.where(own.count > 0, index + 1, used)
    cost = tl.minimum(cost, 2**30).to(tl.int64)
    return _Totals(*tl.reduce((jobs, cuts, cost, longest, used), 0, _combine))


@triton.jit
def _combine(jobs, cuts, cost, longest, used, jobs_2, cuts_2, cost_2, longest_2, used_2):
    sums = jobs + jobs_2, cuts + cuts_2, cost + cost_2
    return sums[0], sums[1], sums[2], tl.maximum(longest, longest_2), tl.maximum(used, used_2)


@triton.jit
def _duration(longest: tl.tensor, load: tl.tensor, jobs: tl.tensor) -> tl.tensor:
    """A launch's, from the time of its longest job, and a CTA's mean time and jobs."""
    return tl.maximum(longest, load) + tl.where(jobs > 1, _RELAYED, 0.0)


@triton.jit
def _choose(
    sequences: Sequences, limits: Limits, whole: _Totals, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The quickest size of a segment, in chunks, and the carriers of a scan's CTA."""
    parts, overhead = tl.arange(0, MOST_CUTS) + 1, small(limits.overhead)
    share = C.value_heads / small(limits.multiprocessors).to(tl.float32)
    size = tl.cdiv(tl.maximum(whole.longest - overhead, 1), parts)
    longest, load = (size + overhead).to(tl.float32), whole.cost * share
    cuts, maps = tl.zeros([MOST_CUTS], tl.float32), tl.zeros([MOST_CUTS], tl.float32)
    may_gain = (whole.longest > load) | (small(limits.least_parts) > 1)
    for first in range(0, tl.where(may_gain & (small(limits.cuts) > 0), whole.number, 0), 32):
        length = _spans(sequences, first + tl.arange(0, 32), whole.number).length
        chunks = ((length + 63) >> 6)[:, None]
        own = tl.maximum(chunks - 1, 0) // size[None, :] * 1.0
        cuts += tl.sum(own, 0)
        maps += tl.sum(tl.maximum(2 * own - 1, 0.0) * (chunks / (own + 1) + overhead), 0)
    before = _CUTTING + _CHAINED * cuts
    before += _duration(C.paces.maps * longest, C.paces.maps * maps * share, maps * share / longest)
    before = tl.where((cuts > 0) & (cuts <= small(limits.cuts)), before, _FOREVER)
    before = tl.where(parts == 1, 0.0, before) + (parts < small(limits.least_parts)) * 1e9
    load += cuts * overhead * share
    jobs, widths = (whole.jobs + cuts) * share, small(limits.widths)
    narrow = _duration(C.paces.narrow * longest, C.paces.memory * _READ_TWICE * load, 2 * jobs)
    narrow = tl.where(widths & 1 != 0, narrow, _FOREVER)
    wide = _duration(C.paces.wide * longest, C.paces.memory * load, jobs)
    wide = tl.where(widths & 2 != 0, wide, _FOREVER)
    is_best = parts - 1 == tl.argmin(before + tl.minimum(narrow, wide), 0)
    size = tl.max(tl.where(is_best, tl.where(parts == 1, NEVER, size), 0))
    return size, tl.max(tl.where(is_best, tl.where(narrow < wide, 1, 2), 0))


class _Line(NamedTuple):
    """Of jobs, in chunks."""

    block: tl.tensor  # the length for one block of heads
    stretch: tl.tensor  # a gang's


@triton.jit
def _lay_out(total: _Totals, gangs: tl.tensor, kind: tl.tensor, C: tl.constexpr) -> _Line:
    """If it costs little, equal jobs stay whole, and each block of heads has gangs of its own.

    Then all heads keep in step, and memory is read in whole rows.
    """
    BLOCKS: tl.constexpr = C.value_heads // C.gang
    cost, longest = tl.maximum(total.cost.to(tl.int32), 1), tl.maximum(total.longest, 1)
    least = tl.where(kind == GRADIENTS, 1, longest)
    even = tl.maximum(tl.cdiv(cost * BLOCKS, gangs), least)
    in_step = tl.maximum(tl.cdiv(cost, tl.maximum(gangs // BLOCKS, 1)), even)
    stretch = tl.where(in_step <= even + even // 16 + 1, in_step, even)
    whole = tl.cdiv(even, longest) * longest
    stretch = tl.where(
        (cost == total.jobs * longest) & (whole <= even + even // 32 + 1), whole, stretch
    )
    own = tl.cdiv(cost, stretch)
    return _Line(tl.where(own * BLOCKS <= gangs, own * stretch, cost), stretch)


class _Place(NamedTuple):
    """Where a gang's work lies."""

    kind: tl.tensor
    gang: tl.tensor
    block: tl.tensor  # of heads
    sequence: tl.tensor
    job: tl.tensor  # counted in the sequence
    cut: tl.tensor  # the cuts of the sequences before it
    chunk: tl.tensor  # and their chunks


@triton.jit
def _works(
    jobs: _Jobs,
    place: _Place,
    low: tl.tensor,
    high: tl.tensor,
    line: _Line,
    limits: Limits,
    C: tl.constexpr,
) -> Work:
    """What lies of each sequence's job between `low` and `high`, counted from the job's start."""
    is_map, chunks, job = place.kind == MAPS, (jobs.span.length + 63) >> 6, place.job
    part, is_m = tl.where(is_map, (job + 1) >> 1, job), is_map & (job > 0) & (job & 1 == 0)
    own, overhead = tl.minimum(jobs.each, chunks - part * jobs.each), jobs.cost - jobs.each
    first, end = tl.minimum(tl.maximum(low - overhead, 0), own), tl.maximum(high - overhead, 0)
    goes_on, end = high < jobs.cost, tl.minimum(end, own)
    waits, relays = (first > 0) & (place.kind != GRADIENTS), goes_on & (end > 0)

    head, heads, relay = place.block * C.gang, C.value_heads, place.gang * C.gang
    cut, step = small(limits.relays) + place.cut * 2 * heads + head, 2 * heads  # h, and then M
    source = tl.where(part > 0, cut + (part - 1) * step, cut + heads)
    source = tl.where(is_map, NO_STATE, source)
    source = tl.where((job == 0) & (is_map | (jobs.parts == 1)), OF_CALLER, source)
    source = tl.where(waits, relay - C.gang, tl.where(first > 0, relay, source))
    source = tl.where(goes_on & ~relays, NO_STATE, source)  # only its overhead is this gang's
    target = tl.where(part == jobs.parts - 1, OF_CALLER, NO_STATE)
    target = tl.where(is_map, cut + part * step + is_m * heads, target)
    target = tl.where(goes_on, tl.where(relays, relay, NO_STATE), target)
    other = tl.where(is_map & (source == OF_CALLER), cut + heads, NO_STATE)

    first, end = first + part * jobs.each, end + part * jobs.each
    pause = first * 0 + NEVER
    if C.keeps:
        position = place.block * line.block + place.chunk + first
        keeper = tl.maximum(tl.cdiv(position, line.stretch), 1)
        pause, other = keeper * line.stretch - position, tl.where(is_map, other, keeper * C.gang)
    if C.backward:
        if place.kind != GRADIENTS:
            first, end = chunks - end, chunks - first
    length = tl.maximum(tl.minimum(jobs.span.length, 64 * end) - 64 * first, 0)
    span = Span(place.sequence, jobs.span.start + 64 * first, length, jobs.span.entry + first)
    marks = (end == chunks) * CLOSES + waits * WAITS + relays * RELAYS
    column = is_m * 128
    return Work(span.batch, span, head, column, source, target, other, marks, pause, line.stretch)


@triton.jit
def _write_roster(
    table,
    sequences: Sequences,
    limits: Limits,
    total: _Totals,
    size: tl.tensor,
    kind: tl.tensor,
    gang: tl.tensor,
    gangs: tl.tensor,
    line: _Line,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The line has all jobs once for each block of heads. `line` is that of the gradients.

    A work's index is its job's plus its gang's, which leaves room for those that two gangs share.
    Without `splits` none do, and a job is that gang's in whose stretch it starts.
    """
    cost, stretch = _lay_out(total, gangs, kind, C)
    page = FIRST_WORK + kind * small(limits.works) * WORK_FIELDS
    none = tl.zeros([_BLOCK], tl.int32)
    last, works, chunks = none, none, none
    end = tl.minimum(tl.cdiv((gang + 1) * stretch, cost), C.value_heads // C.gang)
    for block in range(gang * stretch // cost, tl.where(gang < gangs, end, 0)):
        low, earlier_jobs = gang * stretch - block * cost, block * total.jobs
        earlier_cuts, earlier_chunks = 0, 0
        for first in range(0, total.number, _BLOCK):
            sequence = first + tl.arange(0, _BLOCK)
            jobs = _jobs(sequences, limits, sequence, total.number, size, kind)
            own = jobs.count * jobs.cost, jobs.count, jobs.parts - 1, (jobs.span.length + 63) >> 6
            sums = tl.associative_scan(own, 0, _add_four)
            own_low, first_job = low - (sums[0] - own[0]), earlier_jobs + sums[1] - own[1]
            cut, chunk = earlier_cuts + sums[2] - own[2], earlier_chunks + sums[3] - own[3]
            job = tl.where(splits, tl.maximum(own_low, 0) // jobs.cost, own_low > 0)
            beyond = tl.minimum(tl.cdiv(tl.maximum(own_low + stretch, 0), jobs.cost), jobs.count)
            for _turn in range(tl.max(beyond - job)):
                start, is_own = own_low - job * jobs.cost, job < beyond
                place = _Place(kind, gang, block, sequence, job, cut, chunk)
                high = tl.where(splits, start + stretch, NEVER)
                found = _works(jobs, place, start, high, line, limits, C)
                offset = page + (first_job + job + gang) * WORK_FIELDS
                store_works(table + offset, found, is_own)
                if kind == MAPS:  # every gang that meets a cut writes the same
                    links = tl.where(job == 0, jobs.parts - 2, 0)
                    tl.store(table + cut + ((job + 1) >> 1), links, is_own)
                last, works = tl.where(is_own, tl.maximum(last, offset), last), works + is_own
                chunks += tl.where(is_own, (found.span.length + 63) >> 6, 0)
                job += 1
            if first + _BLOCK < total.number:
                whole = tl.reduce(own, 0, _add_four)
                low, earlier_jobs = low - whole[0], earlier_jobs + whole[1]
                earlier_cuts, earlier_chunks = earlier_cuts + whole[2], earlier_chunks + whole[3]
    header = header_at(table, kind, gang)
    tl.store(header, tl.max(last))
    tl.store(header + 1, tl.sum(works))
    tl.store(header + 2, tl.sum(chunks))


@triton.jit
def _add_four(a, b, c, d, a_2, b_2, c_2, d_2):
    return a + a_2, b + b_2, c + c_2, d + d_2


@triton.jit
def _mark_kept(kept, line: _Line, limits: Limits, C: tl.constexpr) -> None:
    """The first gang and the idle ones need no state, and have the stretch in its place."""
    PARTS: tl.constexpr = 128 * 128 // _FILLED
    busy = tl.cdiv(line.block * (C.value_heads // C.gang), line.stretch)
    needed = (busy - 1) * C.gang
    for part in range(tl.program_id(0), (small(limits.kept) - needed) * PARTS, tl.num_programs(0)):
        first = tl.where(part < C.gang * PARTS, part, part + needed * PARTS) * _FILLED
        tl.store(kept + first + tl.arange(0, _FILLED), line.stretch.to(tl.float32))


@triton.jit
def schedule_works(
    sequences: Sequences,
    limits: Limits,
    table,
    kept,
    out: Strided | None,
    dq: Strided | None,
    dk: Strided | None,
    dv: Strided | None,
    dg: Scalars | None,
    d_beta: Scalars | None,
    C: tl.constexpr,
) -> None:
    """One program per gang and page. Each works out the whole schedule, and writes one roster.

    They also clear the results' spare tokens.
    """
    PAGES: tl.constexpr = 2 + C.backward
    gang, kind = tl.program_id(0) // PAGES, tl.program_id(0) % PAGES
    ctas = small(limits.multiprocessors)
    number, size, carriers = small(sequences.number), kind * 0 + NEVER, kind * 0 + 2
    total = _totals(sequences, limits, number, size, tl.where(kind == MAPS, SCANS, kind))
    # Offsets that fall can make sequences overlap. Then there is no bound on the line's length.
    if total.cost > reveal(sequences.entries) + reveal(limits.overhead) * number:
        total = _totals(sequences, limits, number * 0, size, kind)
    gangs = tl.maximum(tl.minimum(ctas, small(limits.kept)) // C.gang, 1)
    line, splits = _Line(size, size), kind >= 0
    if C.keeps:
        theirs = _totals(sequences, limits, total.number, size, kind * 0 + GRADIENTS)
        line = _lay_out(theirs, gangs, GRADIENTS, C)
        _mark_kept(kept, line, limits, C)
    if kind != GRADIENTS:
        size, carriers = _choose(sequences, limits, total, C)
        if (size < NEVER) | (kind == MAPS):
            total = _totals(sequences, limits, tl.where(size < NEVER, total.number, 0), size, kind)
        gangs = tl.maximum(ctas // tl.where(kind == MAPS, 1, 3 - carriers) // C.gang, 1)
    elif C.backward:  # another back end's forward pass keeps zeros
        splits = tl.load(kept) == _lay_out(total, gangs, kind, C).stretch.to(tl.float32)
    lanes = tl.arange(0, 8)
    tl.store(flag_at(table, kind, gang * C.gang, lanes), 0, lanes < 2 * C.gang)
    _write_roster(table, sequences, limits, total, size, kind, gang, gangs, line, splits, C)
    tl.store(header_at(table, kind, gang) + 3, tl.where(kind == MAPS, total.cuts, carriers))
    clear_spare_tokens(out, sequences, C.value_heads, 128)
    if C.backward:
        clear_spare_gradients(dq, dk, dv, dg, d_beta, sequences, C.value_heads // C.summed, C)
