"""The Hopper back end: the Triton back end's call, with its own kernels on channels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal import triton_backend
from fastweight.engines.diagonal.config import Layer
from fastweight.engines.diagonal.hopper.kernels.fused import fused_decays
from fastweight.engines.diagonal.hopper.kernels.gradients import decay_run_gradients
from fastweight.engines.diagonal.hopper.kernels.prepare import prepare_decay_runs
from fastweight.engines.diagonal.problem import Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.compile import Grid, Variant
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.strided import fits_tma


@dataclass(frozen=True)
class Config(Layer):
    stages: int  # of the loop over 64 channels at a time
    key_slice: int = 64
    chunk: int = 64


class Variants(NamedTuple):
    prepare: Variant
    fused: Variant
    gradients: Variant


@functools.cache
def choose_variants(layer: Layer) -> Variants:
    """With one slice, three CTAs fit on a multiprocessor."""
    key_slices, value_slices = layer.key_dim // 64, layer.value_dim // 64
    prepare = Config(**vars(layer), stages=min(key_slices, 2))
    gradients = Config(**vars(layer), stages=min(value_slices, 3))
    return Variants(
        prepare=Variant(prepare, 4, 168 if key_slices == 1 else None),
        fused=Variant(prepare, 4),
        gradients=Variant(gradients, 4, 168 if value_slices == 1 else None),
    )


def fits_hopper(p: Problem) -> bool:
    has_sizes = p.k.shape[3] in (64, 128, 256) and p.v.shape[3] % 64 == 0
    has_dtypes = p.v.dtype.itemsize == 2 and all(x.dtype != torch.float64 for x in p[:4])
    return has_sizes and has_dtypes and not p.reverse


def fills_whole_waves(programs: int, multiprocessors: int) -> bool:
    """Whether the fused kernel, two to a multiprocessor, leaves at most a fifth of the GPU idle."""
    return 4 * (-programs % (2 * multiprocessors)) <= programs


class _Call(triton_backend.Call):
    def __init__(self, plan: Plan, p: Problem, slotted: bool = False) -> None:
        super().__init__(plan, p, slotted)
        inputs = self.q, self.v, self.shared["k"], self.shared["g"]
        if not (fits_hopper(p) and all(map(fits_tma, inputs))):
            raise Declined
        self._own = choose_variants(self.layer)

    def fuse(self, out: Tensor, final: Tensor | None, allowed: bool) -> bool:
        """A packed batch's longest sequence would hold that kernel up."""
        p, programs = self.p, self.p.sequences * self.layer.query_heads
        if p.cu_seqlens is not None or (self.layer.key_dim, self.layer.value_dim) != (64, 64):
            return False
        fuses = allowed and fills_whole_waves(programs, multiprocessors_of(p.v.device))
        arguments = self.whole_pass(out, final)
        self.launch(fused_decays, self._own.fused, (programs, 1), arguments, when=fuses)
        return fuses

    def launch_prepare(self, grid: Grid, arguments: dict[str, Any]) -> None:
        if arguments["q"] is None:  # then there are no pairs
            return super().launch_prepare(grid, arguments)
        if not fits_tma(arguments["q"]):
            raise Declined
        self.launch(prepare_decay_runs, self._own.prepare, grid, arguments)

    def launch_gradients(self, grid: Grid, arguments: dict[str, Any]) -> None:
        if not fits_tma(arguments["d_out"]):
            raise Declined
        del arguments["carries"]
        self.launch(decay_run_gradients, self._own.gradients, grid, arguments)


forward = functools.partial(triton_backend.forward, kind=_Call)
backward = functools.partial(triton_backend.backward, kind=_Call)
slots_forward = functools.partial(triton_backend.slots_forward, kind=_Call)
slots_backward = functools.partial(triton_backend.slots_backward, kind=_Call)
