"""The Triton back end's kernels, grids and workspaces for a call."""

import functools
from collections.abc import Hashable

import torch

from fastweight.engines.delta.config import Layer, choose_configs
from fastweight.engines.delta.kernels.gate_gradients import gate_gradients, gate_variant
from fastweight.engines.delta.kernels.gradients import chunk_gradients
from fastweight.engines.delta.kernels.prepare import prepare_chunks
from fastweight.engines.delta.kernels.scans import scan_backward, scan_forward, scan_maps
from fastweight.engines.delta.kernels.workspace import prepared_elements
from fastweight.engines.delta.plan import Plan
from fastweight.engines.delta.schedule import schedule_scan
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.launch import Launcher, Variant


class Kernels:
    """The launchers for one specialisation of every argument."""

    def __init__(self, device: torch.device, layer: Layer) -> None:
        self.configs = choose_configs(layer, target_of(device))
        self.multiprocessors = multiprocessors_of(device)
        c = self.configs[0]
        scans = [Variant(config, config.scan_warps) for config in self.configs]
        self.prepare = Launcher(
            prepare_chunks, device, Variant(c, c.prepare_warps, c.prepare_registers)
        )
        self.scan_maps = Launcher(scan_maps, device, scans[0])
        self.scan_forward = Launcher(scan_forward, device, *scans)
        self.scan_backward = Launcher(scan_backward, device, *scans)
        self.gradients = Launcher(chunk_gradients, device, Variant(c, c.gradient_warps))
        self.gate_gradients = Launcher(gate_gradients, device, gate_variant(layer, c.chunk))


@functools.cache
def _kernels(device: torch.device, layer: Layer, specialisation: Hashable) -> Kernels:
    return Kernels(device, layer)


class TritonPlan(Plan):
    def _plan_kernels(self, device: torch.device, job: str, specialisation: Hashable) -> None:
        self.kernels = _kernels(device, self.layer, specialisation)
        configs, batch = self.kernels.configs, self.batch
        c = self.config = configs[0]
        self._plan_chunks(c.chunk)
        size = self.layer.dtype.itemsize
        self.prepared_elements = prepared_elements(c.value_heads * self.slots, c.chunk, size)
        chunks = 0 if batch.invariant else batch.mean_tokens // c.chunk  # too short to be split
        self.scan = schedule_scan(
            configs, batch.sequences, chunks, job == "backward", self.kernels.multiprocessors
        )


plan_for = functools.lru_cache(maxsize=256)(TritonPlan)
