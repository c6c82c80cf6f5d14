"""What the host can tell of a schedule from a batch's shape: which launches might have work.

The lengths are on the device, where `kernels.scheduler` chooses among those.
"""

import math
from typing import NamedTuple

from fastweight.engines.delta.hopper.config import BACKWARD, FORWARD, NARROW, WIDE
from fastweight.engines.delta.hopper.kernels.rosters import MOST_CUTS

_LEAST_GAIN = 24.0  # microseconds, which pay for the launches of the maps and their chain
_SMALL = 4096  # chunks over all heads, which have 320 MiB of states and errors
_MOST_IN_GANG = 4


class Schedule(NamedTuple):
    widths: tuple[int, ...]  # the carriers of each scan to launch
    cuts: int = 0  # the most in the batch
    least_parts: int = 1  # of the longest sequence


class Load(NamedTuple):
    """One slab of a batch."""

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
        return self.heads * (1 + self.backward) / self.multiprocessors


def size_gang(heads: int, group: int = 1) -> int:
    """Its CTAs read neighbouring memory at the same time, and if they can, the same q and k."""
    sizes = (n for n in range(1, _MOST_IN_GANG + 1) if heads % n == 0)
    return max(n for n in sizes if n % group == 0 or group % n == 0)


def size_slabs(load: Load, group: int, errors_in_place: bool) -> int:
    """The value heads of a slab. A backward pass takes them in two, which halves its workspace.

    It does without that if the workspace is small, or if it holds no errors and two slabs would
    leave the GPU idle.
    """
    if not load.backward or load.rows * load.chunks * load.heads <= _SMALL:
        return load.heads
    if errors_in_place and load.sequences * load.share < 1.6 and load.sequences * load.heads >= 16:
        return load.heads
    return -(-load.heads // group // 2) * group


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
