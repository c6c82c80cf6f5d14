"""The Hopper back end's kernels, grids and slabs for a call."""

import functools
from collections.abc import Hashable
from itertools import pairwise
from typing import NamedTuple

import torch

from fastweight.engines.delta.config import Layer
from fastweight.engines.delta.hopper.config import CHAIN_ROWS, WIDE, base_config, scan_variants
from fastweight.engines.delta.hopper.kernels.gradients import fused_gradients
from fastweight.engines.delta.hopper.kernels.maps import MAP_ELEMENTS, chain_maps
from fastweight.engines.delta.hopper.kernels.norms import NORM_TOKENS, norm_factors
from fastweight.engines.delta.hopper.kernels.scans import fused_backward, fused_forward
from fastweight.engines.delta.hopper.kernels.segments import count_cuts, splitting
from fastweight.engines.delta.hopper.kernels.slabs import Slab, slab_of
from fastweight.engines.delta.hopper.schedule import Load, schedule_scans
from fastweight.engines.delta.kernels.gate_gradients import gate_gradients
from fastweight.engines.delta.plan import Plan
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.launch import Grid, Launcher, Variant
from fastweight.runtime.metadata import Metadata
from fastweight.tiles.strided import layout_of

# With more chunks than this over all heads, which is 80 MiB of states and errors, a backward pass
# takes the heads in two slabs.
_ONE_SLAB = 1000


class Kernels:
    """The launchers for one specialisation of every argument."""

    def __init__(self, device: torch.device, layer: Layer, backward: bool) -> None:
        c = base_config(layer, backward)
        self.scan = Launcher(
            fused_backward if backward else fused_forward, device, *scan_variants(c)
        )
        either_pass = Variant(base_config(layer, False), 4)
        self.chain = Launcher(chain_maps, device, either_pass)
        self.norms = Launcher(norm_factors, device, either_pass)
        self.gradients = Launcher(fused_gradients, device, Variant(c, 4, 168))
        self.gate_gradients = Launcher(gate_gradients, device, Variant(c, 1))
        self.no_maps = torch.empty(0, dtype=layer.dtype, device=device)


@functools.cache
def _kernels(
    device: torch.device, layer: Layer, backward: bool, specialisation: Hashable
) -> Kernels:
    return Kernels(device, layer, backward)


class SlabPlan(NamedTuple):
    slab: Slab
    opening_grid: Grid
    chain_grid: Grid
    scan_grid: Grid
    gradient_grid: Grid


class HopperPlan(Plan):
    def _plan_kernels(self, device: torch.device, job: str, specialisation: Hashable) -> None:
        layer, batch, backward = self.layer, self.batch, job == "backward"
        self.kernels = _kernels(device, layer, backward, specialisation)
        self._plan_chunks(64)
        heads, group = layer.value_heads, layer.value_heads // layer.key_heads
        bounds = [0, heads]
        if backward and layer.key_heads > 1 and heads * self.slots > _ONE_SLAB:
            bounds.insert(1, -(-layer.key_heads // 2) * group)
        rows = 1 if batch.packed else batch.sequences
        self.norm_elements = 2 * rows * layer.key_heads * batch.tokens
        self.norm_grid = rows * layer.key_heads * -(-batch.tokens // NORM_TOKENS.value), 1
        self.errors_shape = rows, batch.tokens, bounds[1], 128
        self.errors = layout_of(Metadata(self.errors_shape, (), layer.dtype, True).fresh()).strides

        processors = multiprocessors_of(device)
        chunks = -(-batch.mean_chunks(1) // 64)  # rounded up, so that the last one gets no cut
        load = Load(batch.sequences, chunks, bounds[1], backward, processors)
        schedule = schedule_scans(load, batch.packed and batch.sequences > 1, not batch.invariant)
        self.variant = schedule.variant
        self.split = splitting(64 * schedule.size, 64 * schedule.limit)
        cuts = count_cuts(batch.sequences, batch.tokens, batch.packed, 64 * schedule.size)
        programs = (batch.sequences + cuts) * (1 if schedule.variant == WIDE else 2)
        cuts = cuts if batch.tokens > 64 * schedule.limit else 0
        directions = 2 if backward else 1
        self.map_elements = cuts * directions * bounds[1] * MAP_ELEMENTS.value
        self.slabs = [
            SlabPlan(
                slab_of(first, end - first),
                (2 * cuts * (end - first), directions),
                (cuts * (end - first) * 128 // CHAIN_ROWS, directions),
                (programs * (end - first), directions),
                (min(processors, self.slots * (end - first) // group), 1),
            )
            for first, end in pairwise(bounds)
        ]


plan_for = functools.lru_cache(maxsize=256)(HopperPlan)
