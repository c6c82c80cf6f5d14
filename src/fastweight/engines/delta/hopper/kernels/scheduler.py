"""The kernel that shares a batch out among the gangs, by its true lengths.

A *job* is a segment's scan or map, for the heads of one gang. Jobs are laid end to end, and each
gang gets an equal stretch of that line, which is no shorter than any job. A job that two gangs
share is *relayed*: one runs its first chunks before all else, and the next runs the rest last of
all. That is McNaughton's rule, and no schedule ends sooner.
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
    NO_STATE,
    OF_CALLER,
    OPENS,
    RELAYS,
    SCANS,
    WAITS,
    WORK_FIELDS,
    Slab,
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
_UNCUT = tl.constexpr(2**25)  # chunks
_NEVER = tl.constexpr(1e30)

# Microseconds on an H200. Those for a chunk are the config's `paces`.
_CUTTING = tl.constexpr(22.0)  # to start the maps and their chain
_CHAINED = tl.constexpr(1.35)  # one map
_BOTH_WAYS = tl.constexpr(1.8)  # the backward pass's two scans, as a multiple of the slower one


class Limits(NamedTuple):
    """A kernel argument, of hidden numbers: what the host has launched, and made room for."""

    multiprocessors: int
    widths: int  # the sum of the carriers of the scans that it launches
    least_parts: int  # of the longest sequence
    cuts: int
    relays: int  # passed states, before those of the cuts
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
    if size < _UNCUT:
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
def _side_by_side(longest: tl.tensor, load: tl.tensor) -> tl.tensor:
    """Whether the two directions end sooner on half of the GPU each than one after the other."""
    return tl.maximum(longest, 2 * load) <= _BOTH_WAYS * tl.maximum(longest, load)


@triton.jit
def _duration(longest: tl.tensor, load: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """In chunks. `load` is a multiprocessor's share of one direction."""
    alone = tl.maximum(longest, load)
    return tl.minimum(tl.maximum(longest, 2 * load), _BOTH_WAYS * alone) if C.backward else alone


@triton.jit
def _choose(
    sequences: Sequences, slab: Slab, limits: Limits, whole: _Totals, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The quickest size of a segment, in chunks, and the carriers of a scan's CTA."""
    parts, overhead = tl.arange(0, MOST_CUTS) + 1, small(limits.overhead)
    share = small(slab.heads).to(tl.float32) / small(limits.multiprocessors)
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
    before = _CUTTING + _CHAINED * (parts - 2) + C.paces.maps * _duration(longest, maps * share, C)
    before = tl.where((cuts > 0) & (cuts <= small(limits.cuts)), before, _NEVER)
    before = tl.where(parts == 1, 0.0, before) + (parts < small(limits.least_parts)) * 1e9
    load += cuts * overhead * share
    narrow = tl.where(
        small(limits.widths) & 1 != 0, C.paces.narrow * _duration(longest, 2 * load, C), _NEVER
    )
    wide = tl.where(
        small(limits.widths) & 2 != 0, C.paces.wide * _duration(longest, load, C), _NEVER
    )
    is_best = parts - 1 == tl.argmin(before + tl.minimum(narrow, wide), 0)
    size = tl.max(tl.where(is_best, tl.where(parts == 1, _UNCUT, size), 0))
    return size, tl.max(tl.where(is_best, tl.where(narrow < wide, 1, 2), 0))


@triton.jit
def _stretch(total: _Totals, blocks: tl.tensor, gangs: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """A gang's. Equal jobs stay whole if that costs little, as all heads then keep in step."""
    cost, longest = total.cost.to(tl.int32), tl.maximum(total.longest, 1)
    even = tl.maximum(tl.cdiv(cost * blocks, gangs), tl.where(kind == GRADIENTS, 1, longest))
    whole = tl.cdiv(even, longest) * longest
    return tl.where((cost == total.jobs * longest) & (whole <= even + even // 32 + 1), whole, even)


class _Place(NamedTuple):
    """Where a gang's work lies."""

    kind: tl.tensor
    direction: tl.tensor
    gang: tl.tensor
    heads: tl.tensor  # of the gang
    member: tl.tensor  # the first of them, in the slab


@triton.jit
def _works(
    jobs: _Jobs,
    sequence: tl.tensor,
    job: tl.tensor,
    first_cut: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    place: _Place,
    slab: Slab,
    limits: Limits,
    C: tl.constexpr,
) -> Work:
    """What lies of each sequence's `job` between `low` and `high`, counted from the job's start."""
    DIRECTIONS: tl.constexpr = 1 + C.backward
    is_map, chunks = place.kind == MAPS, (jobs.span.length + 63) >> 6
    part, is_m = tl.where(is_map, (job + 1) >> 1, job), is_map & (job > 0) & (job & 1 == 0)
    own, overhead = tl.minimum(jobs.each, chunks - part * jobs.each), jobs.cost - jobs.each
    first, end = tl.minimum(tl.maximum(low - overhead, 0), own), tl.maximum(high - overhead, 0)
    goes_on, end = high < jobs.cost, tl.minimum(end, own)
    waits, relays = first > 0, goes_on & (end > 0)

    heads = small(slab.heads)
    cut = small(limits.relays) + (first_cut * DIRECTIONS + place.direction) * 2 * heads
    cut, step = cut + place.member, 2 * DIRECTIONS * heads  # a cut has its h, and then its M
    relay = (place.gang * DIRECTIONS + place.direction) * place.heads
    source = tl.where(part > 0, cut + (part - 1) * step, cut + heads)
    source = tl.where(is_map, NO_STATE, source)
    source = tl.where((job == 0) & (is_map | (jobs.parts == 1)), OF_CALLER, source)
    source = tl.where(waits, relay - DIRECTIONS * place.heads, source)
    source = tl.where(goes_on & ~relays, NO_STATE, source)  # only its overhead is this gang's
    target = tl.where(part == jobs.parts - 1, OF_CALLER, NO_STATE)
    target = tl.where(is_map, cut + part * step + is_m * heads, target)
    target = tl.where(goes_on, tl.where(relays, relay, NO_STATE), target)
    copy = tl.where(is_map & (source == OF_CALLER), cut + heads, NO_STATE)

    first, end = first + part * jobs.each, end + part * jobs.each
    if C.backward:
        if (place.direction == 0) & (place.kind != GRADIENTS):
            first, end = chunks - end, chunks - first
    length = tl.maximum(tl.minimum(jobs.span.length, 64 * end) - 64 * first, 0)
    span = Span(sequence, jobs.span.start + 64 * first, length, jobs.span.entry + first)
    marks = (first == 0) * OPENS + (end == chunks) * CLOSES + waits * WAITS + relays * RELAYS
    return Work(sequence, span, place.member, is_m * 128, source, target, copy, marks)


@triton.jit
def _write_roster(
    table,
    sequences: Sequences,
    slab: Slab,
    limits: Limits,
    total: _Totals,
    size: tl.tensor,
    gangs: tl.tensor,
    place: _Place,
    C: tl.constexpr,
) -> None:
    """The line has all jobs once for each block of heads.

    A work's index is its job's plus its gang's, which leaves room for those that two gangs share.
    """
    kind, direction, gang, heads, _ = place
    blocks = small(slab.heads) // tl.where(kind == GRADIENTS, heads * C.group, heads)
    stretch, cost = _stretch(total, blocks, gangs, kind), tl.maximum(total.cost.to(tl.int32), 1)
    page = FIRST_WORK + (kind * (1 + C.backward) + direction) * small(limits.works) * WORK_FIELDS
    none = tl.zeros([_BLOCK], tl.int32)
    last, works, chunks = none, none, none
    end = tl.where(gang < gangs, tl.minimum(tl.cdiv((gang + 1) * stretch, cost), blocks), 0)
    for block in range(gang * stretch // cost, end):
        low, earlier_jobs, earlier_cuts = gang * stretch - block * cost, block * total.jobs, 0
        for first in range(0, total.number, _BLOCK):
            sequence = first + tl.arange(0, _BLOCK)
            jobs = _jobs(sequences, limits, sequence, total.number, size, kind)
            weight, cuts = jobs.count * jobs.cost, jobs.parts - 1
            own_low = low - (tl.cumsum(weight, 0) - weight)
            first_job = earlier_jobs + tl.cumsum(jobs.count, 0) - jobs.count
            first_cut = earlier_cuts + tl.cumsum(cuts, 0) - cuts
            job = tl.maximum(own_low, 0) // jobs.cost
            beyond = tl.minimum(tl.cdiv(tl.maximum(own_low + stretch, 0), jobs.cost), jobs.count)
            for _turn in range(tl.max(beyond - job)):
                start, is_own = own_low - job * jobs.cost, job < beyond
                found = _works(
                    jobs, sequence, job, first_cut, start, start + stretch,
                    _Place(kind, direction, gang, heads, block * heads), slab, limits, C,
                )  # fmt: skip
                offset = page + (first_job + job + gang) * WORK_FIELDS
                store_works(table + offset, found, is_own)
                if kind == MAPS:  # every gang that meets a cut writes the same
                    links = tl.where(job == 0, jobs.parts - 2, 0)
                    tl.store(table + first_cut + ((job + 1) >> 1), links, is_own)
                last, works = tl.where(is_own, tl.maximum(last, offset), last), works + is_own
                chunks += tl.where(is_own, (found.span.length + 63) >> 6, 0)
                job += 1
            if first + _BLOCK < total.number:
                low -= tl.sum(weight)
                earlier_jobs += tl.sum(jobs.count)
                earlier_cuts += tl.sum(cuts)
    header = header_at(table, kind, direction, gang)
    tl.store(header, tl.max(last))
    tl.store(header + 1, tl.sum(works))
    tl.store(header + 2, tl.sum(chunks))


@triton.jit
def schedule_works(
    sequences: Sequences,
    slab: Slab,
    limits: Limits,
    table,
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
    DIRECTIONS: tl.constexpr = 1 + C.backward
    PAGES: tl.constexpr = 5 if C.backward else 2
    gang, page = tl.program_id(0) // PAGES, tl.program_id(0) % PAGES
    kind, direction = page // DIRECTIONS, page % DIRECTIONS
    heads = tl.where(kind == GRADIENTS, small(slab.key_gang), small(slab.gang))
    gangs = tl.maximum(small(limits.multiprocessors) // heads, 1)
    if gang < gangs:
        number, size, carriers = small(sequences.number), kind * 0 + _UNCUT, kind * 0 + 2
        total = _totals(sequences, limits, number, size, tl.where(kind == MAPS, SCANS, kind))
        # Offsets that fall can make sequences overlap. Then there is no bound on the line's length.
        if total.cost > reveal(sequences.entries) + reveal(limits.overhead) * number:
            total = _totals(sequences, limits, number * 0, size, kind)
        if kind != GRADIENTS:
            size, carriers = _choose(sequences, slab, limits, total, C)
            if (size < _UNCUT) | (kind == MAPS):
                number = tl.where(size < _UNCUT, total.number, 0)
                total = _totals(sequences, limits, number, size, kind)
            lanes = tl.arange(0, 64)
            relay = (gang * DIRECTIONS + direction) * heads
            tl.store(flag_at(table, kind, relay, lanes), 0, lanes < 2 * heads)
            ctas = small(limits.multiprocessors) // tl.where(kind == MAPS, 1, 3 - carriers)
            load = total.cost * (small(slab.heads).to(tl.float32) / tl.maximum(ctas, 1))
            if C.backward:
                ctas = tl.where(_side_by_side(total.longest, load), ctas // 2, ctas)
            gangs = tl.maximum(ctas // heads, 1)
        place = _Place(kind, direction, gang, heads, gang * 0)
        _write_roster(table, sequences, slab, limits, total, size, gangs, place, C)
        last = tl.where(kind == MAPS, total.cuts, carriers)
        tl.store(header_at(table, kind, direction, gang) + 3, last)
    clear_spare_tokens(out, sequences, C.value_heads, 128)
    if C.backward:
        clear_spare_gradients(dq, dk, dv, dg, d_beta, sequences, C)
