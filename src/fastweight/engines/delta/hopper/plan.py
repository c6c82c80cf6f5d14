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
from fastweight.engines.delta.hopper.schedule import Load, schedule_scans, size_slabs
from fastweight.engines.delta.kernels.gate_gradients import gate_gradients, gate_variant
from fastweight.engines.delta.plan import Plan
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.launch import Grid, Launcher, Variant
from fastweight.runtime.metadata import Metadata
from fastweight.tiles.strided import layout_of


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
        self.gate_gradients = Launcher(gate_gradients, device, gate_variant(layer, c.chunk))
        self.factors = c.factors
        self.no_maps = torch.empty(0, dtype=layer.dtype, device=device)


@functools.cache
def _kernels(
    device: torch.device, layer: Layer, backward: bool, specialisation: Hashable
) -> Kernels:
    return Kernels(device, layer, backward)


class SlabPlan(NamedTuple):
    slab: Slab
    key_head: int  # its first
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
        rows = 1 if batch.packed else batch.sequences
        self.norm_elements = 2 * rows * layer.key_heads * batch.tokens
        self.norm_grid = rows * layer.key_heads * -(-batch.tokens // NORM_TOKENS.value), 1

        processors = multiprocessors_of(device)
        chunks = -(-batch.mean_tokens // 64)  # rounded up, so that the last one gets no cut
        load = Load(batch.sequences, chunks, heads, backward, processors, not batch.invariant)
        in_place = group == 2  # the errors of a key head's value heads fit in its dq and dk
        self.slab_heads = size_slabs(load, group, in_place)
        shape = rows, batch.tokens, -(-self.slab_heads // 2), 128
        self.errors_shape = None if in_place else shape
        self.errors = layout_of(Metadata(shape, (), layer.dtype, True).fresh()).strides

        ragged = batch.packed and batch.sequences > 1
        schedule = schedule_scans(load._replace(heads=self.slab_heads), ragged)
        self.variant = schedule.variant
        self.split = splitting(64 * schedule.size, 64 * schedule.limit)
        cuts = count_cuts(batch.sequences, batch.tokens, batch.packed, 64 * schedule.size)
        programs = (batch.sequences + cuts) * (1 if schedule.variant == WIDE else 2)
        chains = count_cuts(batch.sequences, batch.tokens, batch.packed, 64 * schedule.limit)
        if batch.tokens <= 64 * schedule.limit:
            cuts = chains = 0
        directions = 2 if backward else 1
        self.map_elements = cuts * directions * self.slab_heads * MAP_ELEMENTS.value
        self.slabs = [
            SlabPlan(
                slab_of(first, end - first),
                first // group,
                (2 * cuts * (end - first), directions),
                (chains * (end - first) * 128 // CHAIN_ROWS, directions),
                (programs * (end - first), directions),
                (min(processors, self.slots * (end - first) // group), 1),
            )
            for first, end in pairwise([*range(0, heads, self.slab_heads), heads])
        ]


plan_for = functools.lru_cache(maxsize=256)(HopperPlan)
