"""What the Hopper kernels are specialised on: a pure function of the layer."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastweight.engines.delta.config import Layer
from fastweight.runtime.compile import Variant

NARROW, WIDE = 1, 2  # the carriers of a scan's CTA
_MOST_IN_GANG = 4


@dataclass(frozen=True)
class Paces:
    """Microseconds that a CTA takes for a chunk, on an H100."""

    narrow: float
    wide: float
    maps: float
    memory: float  # for a head, when all CTAs are busy and share the bandwidth


FORWARD, BACKWARD = Paces(1.65, 2.55, 1.7, 2.85), Paces(1.95, 3.05, 2.6, 4.7)


@dataclass(frozen=True, kw_only=True)
class Config(Layer):
    group: int  # value heads per key head
    gang: int  # CTAs that take neighbouring heads through the same tokens
    summed: int  # those of them that add up their dq and dk
    backward: bool = False
    keeps: bool = False  # whether a forward pass keeps states for the gradients
    paces: Paces | None = None  # for the scheduler
    chain_rows: int = 16  # of a state, in one CTA of `chain_maps`

    maps: bool = False  # whether a scan yields a segment's map and nothing else
    reads_queries: bool = True
    carriers: int = 2
    solvers: int = 1
    # Chunks in shared memory: of q, k and the weights; of the values; of the scores and inverses.
    stages: int = 4
    value_stages: int = 3
    solutions: int = 2
    role_registers: tuple[int, ...] = ()  # all but the first role's, which gets what is left


def _base_config(layer: Layer) -> Config:
    """A gang's CTAs read neighbouring memory at once, and if they can, the same q and k."""
    heads, group = layer.value_heads, layer.value_heads // layer.key_heads
    sizes = (n for n in range(1, _MOST_IN_GANG + 1) if heads % n == 0)
    gang = max(n for n in sizes if n % group == 0 or group % n == 0)
    return Config(**vars(layer), group=group, gang=gang, summed=math.gcd(gang, group))


def _scan_variant(base: Config, carriers: int, maps: bool = False) -> Variant:
    """Rings are as long as shared memory allows."""
    # One thread of each of the four warpgroups: together they have 512 registers.
    helper, solver, one_warp = (192, 104, 24) if carriers == WIDE else (128, 128, 40)
    config = replace(
        base,
        maps=maps,
        carriers=carriers,
        solvers=3 - carriers,
        stages=3 if base.backward and not maps and carriers == WIDE else 4,
        solutions=3 if not base.backward and carriers == NARROW else 2,
        role_registers=(helper, solver, *[one_warp] * 4),
    )
    return Variant(config, 4, 128)


def _maps_variant(base: Config) -> Variant:
    """One solver would hold up carriers that have no results. Those of gradients need more room."""
    if base.backward:
        return _scan_variant(base, WIDE, maps=True)
    registers = 144, 80, 80, 24, 24, 24  # five warpgroups have 480
    config = replace(base, maps=True, reads_queries=False, solvers=2, role_registers=registers)
    return Variant(replace(config, stages=6, value_stages=4, solutions=4), 4, 96)


class Variants(NamedTuple):
    scheduler: Variant
    maps: Variant
    chain: Variant
    scans: dict[int, Variant]  # by their carriers
    gradients: Variant
    norms: Variant


@functools.cache
def choose_variants(layer: Layer, backward: bool, keeps: bool) -> Variants:
    shared = _base_config(layer)
    of_maps = replace(shared, backward=backward)
    base = replace(of_maps, keeps=keeps)
    rows = 16 if layer.value_heads <= 16 else 32  # a CTA of the chain fills a multiprocessor
    return Variants(
        scheduler=Variant(replace(base, paces=BACKWARD if backward else FORWARD), 4),
        maps=_maps_variant(of_maps),
        chain=Variant(replace(shared, chain_rows=rows), rows // 4),
        scans={carriers: _scan_variant(of_maps, carriers) for carriers in (WIDE, NARROW)},
        gradients=Variant(replace(base, role_registers=(176, 32, 32, 32, 32)), 4, 128),
        norms=Variant(shared, 4),
    )
