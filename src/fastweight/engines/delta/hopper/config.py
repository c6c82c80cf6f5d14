"""What the Hopper kernels are specialised on: a pure function of the layer."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastweight.engines.delta.config import Layer
from fastweight.runtime.compile import Variant

NARROW, WIDE = 1, 2  # the carriers of a scan's CTA
CHAIN_ROWS = 16  # of a state, in one CTA of `chain_maps`


@dataclass(frozen=True)
class Paces:
    """Microseconds that a CTA takes for a chunk, on an H200."""

    narrow: float
    wide: float
    maps: float


FORWARD, BACKWARD = Paces(1.6, 2.5, 1.85), Paces(1.85, 2.9, 2.4)


@dataclass(frozen=True, kw_only=True)
class Config(Layer):
    group: int  # value heads per key head
    backward: bool
    paces: Paces
    chain_rows: int = CHAIN_ROWS

    maps: bool = False  # whether a scan yields a segment's map and nothing else
    stores_states: bool = False
    carriers: int = 2
    solvers: int = 1
    # Chunks in shared memory: of q, k and the weights; of the values; of the scores and inverses.
    stages: int = 4
    value_stages: int = 3
    solutions: int = 2
    role_registers: tuple[int, ...] = ()  # all but the first carrier's, which gets what is left


def _base_config(layer: Layer, backward: bool) -> Config:
    group, paces = layer.value_heads // layer.key_heads, BACKWARD if backward else FORWARD
    return Config(**vars(layer), group=group, backward=backward, paces=paces)


def _scan_variant(base: Config, carriers: int, maps: bool = False) -> Variant:
    """Rings are as long as shared memory allows."""
    # One thread of each of the four warpgroups: together they have 512 registers.
    helper, solver, one_warp = (192, 104, 24) if carriers == WIDE else (128, 128, 40)
    stores_states = base.backward and not maps
    config = replace(
        base,
        maps=maps,
        stores_states=stores_states,
        carriers=carriers,
        solvers=3 - carriers,
        stages=3 if stores_states and carriers == WIDE else 4,
        solutions=3 if not base.backward and (maps or carriers == NARROW) else 2,
        role_registers=(helper, solver, *[one_warp] * 4),
    )
    return Variant(config, 4, 128)


class Variants(NamedTuple):
    scheduler: Variant
    maps: Variant
    chain: Variant
    scans: dict[int, Variant]  # by their carriers
    gradients: Variant
    norms: Variant


@functools.cache
def choose_variants(layer: Layer, backward: bool) -> Variants:
    base, of_both_passes = _base_config(layer, backward), _base_config(layer, False)
    return Variants(
        scheduler=Variant(base, 4),
        maps=_scan_variant(base, WIDE, maps=True),
        chain=Variant(of_both_passes, 8),
        scans={carriers: _scan_variant(base, carriers) for carriers in (WIDE, NARROW)},
        gradients=Variant(base, 4, 168),
        norms=Variant(of_both_passes, 4),
    )
