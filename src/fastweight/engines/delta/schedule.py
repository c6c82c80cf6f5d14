"""How a batch's scan is spread over the GPU. Only compiled kernels are chosen from."""

import math
from typing import NamedTuple

from fastweight.engines.delta.config import Config

# Microseconds on an H200 at K = 128. Only their ratios matter.
_SCAN_CHUNK = 1.5, 2.3  # in a narrow and a wide program
_MAP_CHUNK = 1.15
_MAP_LAUNCH = 12.0
_MAP_APPLIED = 2.0
_MAX_SEGMENTS = 32
_POSTS = 4  # in a multiprocessor's share of the batch, which so ends within a quarter of that
_LEAST_INTERVAL = 4  # chunks. Segments that short gain nothing by starting first


class Batch(NamedTuple):
    """What the host knows of it."""

    sequences: int
    chunks: int  # of all its tokens
    longest: int  # that a sequence may be
    directions: int
    may_cut: bool


class ScanSchedule(NamedTuple):
    """The numbers are chunks, as in `kernels.posts`, and 0 is for no posts or no cuts."""

    variant: int  # an index into the layer's configs
    interval: int = 0
    size: int = 0
    shortest: int = 0


def schedule_scan(configs: tuple[Config, ...], batch: Batch, multiprocessors: int) -> ScanSchedule:
    """Which sequences are cut, and which start first, follows from their lengths on the device."""
    c = configs[0]
    # The share of the GPU that narrow programs take for each row of a segment's states.
    each = batch.directions * c.value_heads / (c.value_block * multiprocessors)
    # A wide program does the work of two in less than twice the time, but draws out a long
    # sequence among short ones. So it pays only where there are waves of programs.
    variant = int(len(configs) > 1 and batch.sequences * each * c.state_rows > 2)
    share = each * c.state_rows * c.value_block / configs[variant].value_block  # of one segment
    pace, rows = _SCAN_CHUNK[variant], batch.chunks // max(batch.longest, 1)

    def duration(length: int, size: int) -> float:
        cuts = (length - 1) // size
        waves = math.ceil(rows * cuts * each * (c.state_rows + c.key_block))
        return size * (pace + _MAP_CHUNK * waves) + _MAP_LAUNCH * (cuts > 0) + _MAP_APPLIED * cuts

    size = shortest = 0
    if c.splits and batch.may_cut and batch.sequences and batch.longest:
        most = min(int(1 / (rows * share)), _MAX_SEGMENTS)
        sizes = [-(-batch.longest // parts) for parts in range(1, max(most, 1) + 1)]
        best = min(sizes, key=lambda size: duration(batch.longest, size))
        # Halving speeds up only a sequence that has nearly all the tokens.
        if best < batch.longest and (batch.sequences == rows or 2 * best < batch.longest):
            size, shortest = best, math.ceil(duration(2 * best, best) / pace)
    interval = size
    if batch.sequences > rows and batch.sequences * share > 1:
        interval = max(int(batch.chunks * share) // _POSTS, _LEAST_INTERVAL)
    return ScanSchedule(
        variant, min(interval, size or interval), size, min(shortest, batch.longest)
    )
