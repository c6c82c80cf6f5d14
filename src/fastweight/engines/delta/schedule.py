"""How a batch's scan is spread over the GPU. Only compiled kernels are chosen from."""

from typing import NamedTuple

from fastweight.engines.delta.config import Config

# Microseconds on an H200 at K = 128. Only their ratios matter.
_SCAN_CHUNK = 1.5
_MAP_CHUNK = 1.15
_MAP_LAUNCH = 12.0
_MAP_APPLIED = 2.0
_MAX_SEGMENTS = 32


class ScanSchedule(NamedTuple):
    variant: int  # an index into the layer's configs
    programs: int  # per segment
    segments: int = 1
    map_programs: int = 0  # per segment


def schedule_scan(
    configs: tuple[Config, ...], sequences: int, chunks: int, backward: bool, multiprocessors: int
) -> ScanSchedule:
    """The schedule for sequences of `chunks` chunks on average. Lengths stay on the device."""
    c = configs[0]
    heads = sequences * c.value_heads
    programs = heads * c.state_rows // c.value_block
    # A wide program does the work of two in less than twice the time, but draws out a long
    # sequence among short ones. So it pays only where there are waves of programs.
    if len(configs) > 1 and programs * (2 if backward else 1) > 2 * multiprocessors:
        return ScanSchedule(1, heads * c.state_rows // configs[1].value_block)
    if backward or not c.splits or programs == 0:
        return ScanSchedule(0, programs)

    map_programs = heads * (c.state_rows + c.key_block) // c.value_block

    def duration(segments: int) -> float:
        waves = -(-(segments - 1) * map_programs // multiprocessors)
        overhead = _MAP_LAUNCH * (segments > 1) + _MAP_APPLIED * (segments - 1)
        return -(-chunks // segments) * (_SCAN_CHUNK + _MAP_CHUNK * waves) + overhead

    most = max(1, min(multiprocessors // programs, _MAX_SEGMENTS))
    return ScanSchedule(0, programs, min(range(1, most + 1), key=duration), map_programs)
