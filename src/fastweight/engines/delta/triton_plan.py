"""What a call of the Triton back end needs that follows from its arguments' metadata alone.

Plans are cached, so the layers of a model work theirs out once per shape. Compiled kernels are
cached apart from them, by less: no length or batch size.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from fastweight.engines.delta.config import Layer, choose_configs
from fastweight.engines.delta.kernels.gate_gradients import gate_gradients
from fastweight.engines.delta.kernels.gradients import chunk_gradients
from fastweight.engines.delta.kernels.prepare import prepare_chunks
from fastweight.engines.delta.kernels.scans import scan_backward, scan_forward, scan_maps
from fastweight.engines.delta.kernels.workspace import prepared_elements
from fastweight.engines.delta.schedule import schedule_scan
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.launch import Launcher, Variant
from fastweight.runtime.metadata import Metadata
from fastweight.tiles.scalars import scalar_strides
from fastweight.tiles.sequences import count_slots, sequence_numbers
from fastweight.tiles.strided import STATE_ROWS, is_readable, layout_of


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
        self.gate_gradients = Launcher(gate_gradients, device, Variant(c, 1))


@functools.cache
def _kernels(device: torch.device, layer: Layer, specialisation: Hashable) -> Kernels:
    return Kernels(device, layer)


class Plan:
    """Strides as the kernels take them, sizes of grids and workspaces, and the kernels.

    `key` covers a problem's tensors and the two cotangents. `job` names what is asked for, which
    decides the optional arguments. `copies` lists the tensors that must be made contiguous first,
    and the rest of the plan holds only if there are none.
    """

    def __init__(
        self,
        device: torch.device,
        job: str,
        settings: tuple[bool, int | None, bool],
        key: tuple[Any, ...],
    ) -> None:
        tensors = [fields and Metadata(*fields) for fields in key]
        q, k, v, g, beta, initial, _, _, offsets, d_out, d_final = tensors
        self.copies = [
            index
            for index, x in enumerate(tensors)
            if x and not is_readable(x, STATE_ROWS if x is initial or x is d_final else 1)
        ]
        if self.copies:
            return
        (batch, tokens, key_heads, key_dim), (_, _, heads, value_dim) = q.shape, v.shape
        number = offsets.shape[0] - 1 if offsets else batch
        dims = (value_dim, key_dim) if settings[2] else (key_dim, value_dim)
        self.state_shape = (number, heads, *dims)
        state = Metadata(self.state_shape, (), torch.float32, True).fresh()

        tokenwise = [layout_of(x) for x in (q, k, v, d_out or v)]
        states = [layout_of(x or state, STATE_ROWS) for x in (initial, d_final)]
        self.q, self.k, self.v, self.d_out = (layout.strides for layout in tokenwise)
        self.initial, self.d_final = (layout.strides for layout in states)
        self.new_keys, self.new_values = layout_of(q.fresh()).strides, layout_of(v.fresh()).strides
        self.final = layout_of(state, STATE_ROWS).strides
        self.d_initial = layout_of((initial or state).fresh(), STATE_ROWS).strides
        self.g, self.beta, self.new_gates = map(scalar_strides, (g, beta, g.fresh()))

        aligned = all(layout.fits_copy_engine for layout in tokenwise)
        layer = Layer(key_heads, heads, key_dim, value_dim, q.dtype, *settings, aligned)
        pointers = tuple(x and (x.dtype, x.aligned) for x in tensors)
        units = tuple(layout.unit for layout in tokenwise + states)
        self.kernels = _kernels(device, layer, (job, pointers, units))

        configs = self.kernels.configs
        c = self.config = configs[0]
        self.slots = count_slots(number, tokens, offsets is not None, c.chunk)
        self.sequences = sequence_numbers(number, tokens, self.slots)
        self.prepared_elements = prepared_elements(heads * self.slots, c.chunk, q.dtype.itemsize)
        chunks = batch * tokens // max(number, 1) // c.chunk
        self.scan = schedule_scan(
            configs, number, chunks, job == "backward", self.kernels.multiprocessors
        )


plan_for = functools.lru_cache(maxsize=256)(Plan)
