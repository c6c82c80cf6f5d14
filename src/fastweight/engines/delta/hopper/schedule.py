"""How a batch's scans are spread over the GPU, by a cost model over its shape.

A CTA fills a multiprocessor, so a launch takes as many rounds as it has CTAs for each. A narrow CTA
has one carrier, and finishes a chunk sooner than a wide one does with two. Cutting sequences makes
more CTAs, at the price of an opening launch. The lengths stay on the device, so the model takes
them to be equal.
"""

import functools
from typing import NamedTuple

from fastweight.engines.delta.hopper.config import NARROW, WIDE, segment_shares


class _ChunkTimes(NamedTuple):
    """Microseconds for a chunk, measured on an H200. Only the ratios of these times matter."""

    narrow: float
    wide: float
    maps: float


_FORWARD, _BACKWARD = _ChunkTimes(1.6, 2.5, 1.85), _ChunkTimes(1.85, 2.9, 2.4)
_START = 8.0  # of a CTA, or of the kernel that chains the maps
_CHAINED = 2.0  # one map

_MOST_PARTS = 33
_LEAST_SEGMENT = 8  # chunks
_SMALL = 1000  # chunks over all heads, which have 80 MiB of states and errors
UNCUT = 2**24  # chunks: the longest that a sequence can be


class Schedule(NamedTuple):
    """A sequence of more than `limit` chunks gets a segment for each `size` of them."""

    variant: int
    size: int = UNCUT
    limit: int = UNCUT


class Load(NamedTuple):
    """One slab of a batch, as the model sees it."""

    sequences: int
    chunks: int  # of one sequence
    heads: int
    backward: bool
    multiprocessors: int
    may_cut: bool

    @property
    def chunk_times(self) -> _ChunkTimes:
        return _BACKWARD if self.backward else _FORWARD

    def _rounds(self, ctas_per_scan: int) -> int:
        scans = self.sequences * self.heads * (2 if self.backward else 1)
        return -(-scans * ctas_per_scan // self.multiprocessors)

    def cost(self, variant: int, parts: int) -> tuple[float, float]:
        """Microseconds: a fixed part, and one for each chunk of a sequence."""
        width, chunk_time = 2 if variant == NARROW else 1, self.chunk_times[variant]
        if parts == 1:
            return self._rounds(width) * _START, self._rounds(width) * chunk_time
        cuts = parts - 1
        opening, rest = self._rounds(2 * cuts), self._rounds(width * cuts)
        fixed = (opening + 1 + rest) * _START + (cuts - 1) * _CHAINED
        segments = parts + 1 / segment_shares(self.backward)
        return fixed, (opening * self.chunk_times.maps + rest * chunk_time) / segments

    def quickest(self) -> tuple[float, int, int]:
        """The duration, the variant and the number of parts."""
        most = min(_MOST_PARTS, self.chunks // _LEAST_SEGMENT) if self.may_cut else 1
        choices = _choices(self.sequences * self.heads, self.backward, self.multiprocessors)[
            : 2 * max(most - 1, 1)
        ]
        durations = [fixed + self.chunks * each for fixed, each, _, _ in choices]
        return (least := min(durations)), *choices[durations.index(least)][2:]


@functools.lru_cache(maxsize=1024)
def _choices(
    scans: int, backward: bool, multiprocessors: int
) -> list[tuple[float, float, int, int]]:
    """Costs, variants and parts, for any length. Two parts would only run one after the other."""
    load = Load(1, 0, scans, backward, multiprocessors, True)
    counts = (1, *range(3, _MOST_PARTS + 1))
    return [(*load.cost(variant, n), variant, n) for n in counts for variant in (WIDE, NARROW)]


def size_slabs(load: Load, group: int, errors_in_place: bool) -> int:
    """The value heads of a slab. A backward pass takes them in two, which halves its workspace.

    It does without that if the workspace is small, or if it holds no errors and two slabs would
    leave the GPU so idle that the scans took a fifth longer.
    """
    if not load.backward or load.sequences * load.chunks * load.heads <= _SMALL:
        return load.heads
    half = load._replace(heads=-(-load.heads // group // 2) * group)
    whole_time, half_time = load.quickest()[0], half.quickest()[0]
    return load.heads if errors_in_place and 2 * half_time > 1.2 * whole_time else half.heads


def schedule_scans(load: Load, ragged: bool) -> Schedule:
    """`ragged` says that the lengths may differ."""
    duration, variant, parts = load.quickest()
    if parts > 1:
        size = -(-load.chunks // parts)
        return Schedule(variant, size, 2 * size)
    if not (ragged and load.may_cut):
        return Schedule(variant)
    # One sequence may still outlast all the rest. Its maps cost about as much as its scan, so it
    # is cut only if it is well over twice what a multiprocessor would do anyway.
    share = max(int(duration / load.chunk_times[variant]), _LEAST_SEGMENT)
    return Schedule(variant, share, 5 * share // 2)
