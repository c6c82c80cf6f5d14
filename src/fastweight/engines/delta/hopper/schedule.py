"""What the host can tell of a schedule from a batch's shape: which launches might have work.

The lengths are on the device, where `kernels.scheduler` chooses among those.
"""

import math
from typing import NamedTuple

from fastweight.engines.delta.hopper.config import BACKWARD, FORWARD, NARROW, WIDE
from fastweight.engines.delta.hopper.kernels.rosters import MOST_CUTS

_LEAST_GAIN = 24.0  # microseconds, which pay for the launches of the maps and their chain


class Schedule(NamedTuple):
    widths: tuple[int, ...]  # the carriers of each scan to launch
    cuts: int = 0  # the most in the batch
    least_parts: int = 1  # of the longest sequence


class Load(NamedTuple):
    rows: int
    chunks: int  # of a row
    sequences: int
    heads: int
    backward: bool
    multiprocessors: int
    may_cut: bool

    @property
    def share(self) -> float:
        """Of the GPU, that one sequence takes with wide CTAs."""
        return self.heads / self.multiprocessors


def schedule_scans(load: Load) -> Schedule:
    """A row may be one sequence, and a packed one's sequences may all be as long as each other."""
    paces, least_share = BACKWARD if load.backward else FORWARD, load.rows * load.share
    cut_pace = 0.8 * (2 * paces.maps + paces.wide) * least_share
    cuts = 0
    if load.may_cut and load.chunks * (paces.narrow - cut_pace) > _LEAST_GAIN:
        cuts = min(math.ceil(1.25 / load.share), MOST_CUTS.value)
    even = paces.wide / (2 * paces.narrow)  # the share at which both widths take as long
    is_useful = {WIDE: cuts or load.sequences * load.share >= even, NARROW: least_share < even}
    return Schedule(tuple(width for width in (WIDE, NARROW) if is_useful[width]), cuts)
