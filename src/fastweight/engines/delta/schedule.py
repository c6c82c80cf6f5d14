"""How a batch's scan is spread over the GPU. Only compiled kernels are chosen from."""

import math
from typing import NamedTuple

from fastweight.engines.delta.config import Config
from fastweight.tiles.posts import Batch, Spacing, space_posts

# Microseconds on an H200 at K = 128. Only their ratios matter.
_SCAN_CHUNK = 1.5, 2.3  # in a narrow and a wide program
_MAP_CHUNK = 1.15
_MAP_LAUNCH = 12.0
_MAP_APPLIED = 2.0
_MAX_SEGMENTS = 32


class ScanSchedule(NamedTuple):
    variant: int  # an index into the layer's configs
    spacing: Spacing


def schedule_scan(
    configs: tuple[Config, ...], batch: Batch, directions: int, may_cut: bool, multiprocessors: int
) -> ScanSchedule:
    """Which sequences are cut, and which start first, follows from their lengths on the device."""
    c = configs[0]
    # The share of the GPU that narrow programs take for each row of a segment's states.
    each = directions * c.value_heads / (c.value_block * multiprocessors)
    # A wide program does the work of two in less than twice the time, but draws out a long
    # sequence among short ones. So it pays only where there are waves of programs.
    variant = int(len(configs) > 1 and batch.sequences * each * c.state_rows > 2)
    share = each * c.state_rows * c.value_block / configs[variant].value_block  # of one segment
    pace, rows = _SCAN_CHUNK[variant], batch.rows

    def duration(length: int, size: int) -> float:
        cuts = (length - 1) // size
        waves = math.ceil(rows * cuts * each * (c.state_rows + c.key_block))
        return size * (pace + _MAP_CHUNK * waves) + _MAP_LAUNCH * (cuts > 0) + _MAP_APPLIED * cuts

    size = shortest = 0
    if c.splits and may_cut and batch.sequences and batch.longest:
        most = min(int(1 / (rows * share)), _MAX_SEGMENTS)
        sizes = [-(-batch.longest // parts) for parts in range(1, max(most, 1) + 1)]
        best = min(sizes, key=lambda size: duration(batch.longest, size))
        # Halving speeds up only a sequence that has nearly all the tokens.
        if best < batch.longest and (batch.sequences == rows or 2 * best < batch.longest):
            size, shortest = best, math.ceil(duration(2 * best, best) / pace)
    return ScanSchedule(variant, space_posts(batch, share, size, shortest))
