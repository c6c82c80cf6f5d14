"""What the Hopper kernels are specialised on: a pure function of the layer."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastweight.engines.delta.config import Layer
from fastweight.runtime.compile import Variant

NARROW, WIDE = range(2)  # the variants of a scan kernel
CHAIN_ROWS = 16  # of a state, in one CTA of `chain_maps`


@dataclass(frozen=True, kw_only=True)
class Config(Layer):
    """The fields from `chunk` on are there for device functions shared with the Triton kernels."""

    group: int  # value heads per key head
    backward: bool
    shares: int  # of a segment's length; the first has one more
    factors: int  # rows kept for the gradients kernel; the norms' only if there are any

    maps: bool = False  # whether a scan yields a segment's map and nothing else
    stores_states: bool = False
    carriers: int = 2
    solvers: int = 1
    # Chunks in shared memory: of q, k and the weights; of the values; of the scores and inverses.
    stages: int = 4
    value_stages: int = 3
    solutions: int = 2
    role_registers: tuple[int, ...] = ()  # all but the first carrier's, which gets what is left
    for_maps: "Config | None" = None  # in the narrow variant, which also opens cut sequences

    chunk: int = 64
    key_block: int = 128
    state_rows: int = 128
    value_block: int = CHAIN_ROWS


def segment_shares(backward: bool) -> int:
    return 4 if backward else 8


def _base_config(layer: Layer, backward: bool) -> Config:
    group, shares = layer.value_heads // layer.key_heads, segment_shares(backward)
    factors = 4 if layer.normalize else 2
    return Config(**vars(layer), group=group, backward=backward, shares=shares, factors=factors)


def _scan_config(base: Config, carriers: int, maps: bool) -> Config:
    """Rings are as long as shared memory allows."""
    # One thread of each of the four warpgroups: together they have 512 registers.
    helper, solver, one_warp = (192, 104, 24) if carriers == 2 else (128, 128, 40)
    stores_states = base.backward and not maps
    return replace(
        base,
        maps=maps,
        stores_states=stores_states,
        carriers=carriers,
        solvers=3 - carriers,
        stages=3 if stores_states and carriers == 2 else 4,
        solutions=3 if not base.backward and (maps or carriers == 1) else 2,
        role_registers=(helper, solver, *[one_warp] * 4),
    )


class Variants(NamedTuple):
    scans: tuple[Variant, Variant]  # `NARROW` and `WIDE`
    gradients: Variant
    plain: Variant  # of the kernels that are the same in both passes


@functools.cache
def choose_variants(layer: Layer, backward: bool) -> Variants:
    base = _base_config(layer, backward)
    narrow = replace(_scan_config(base, 1, False), for_maps=_scan_config(base, 2, True))
    scans = Variant(narrow, 4, 128), Variant(_scan_config(base, 2, False), 4, 128)
    return Variants(scans, Variant(base, 4, 168), Variant(_base_config(layer, False), 4))
