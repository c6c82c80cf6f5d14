"""The Hopper back end: the Triton back end's call, with its own kernels on channels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal import triton_backend
from fastweight.engines.diagonal.config import Layer
from fastweight.engines.diagonal.hopper.kernels.choice import MOST_DELAY, Room, choose_fused
from fastweight.engines.diagonal.hopper.kernels.fused import fused_decays
from fastweight.engines.diagonal.hopper.kernels.gradients import decay_run_gradients
from fastweight.engines.diagonal.hopper.kernels.prepare import prepare_decay_runs
from fastweight.engines.diagonal.problem import Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import hide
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


def count_resident(device: torch.device) -> int:
    """CTAs of the fused kernel."""
    return 2 * multiprocessors_of(device)


class _Call(triton_backend.Call):
    def __init__(self, plan: Plan, p: Problem, slotted: bool = False) -> None:
        super().__init__(plan, p, slotted)
        inputs = self.q, self.v, self.shared["k"], self.shared["g"]
        if not (fits_hopper(p) and all(map(fits_tma, inputs))):
            raise Declined
        self._own = choose_variants(self.layer)

    def fuse(self, out: Tensor, final: Tensor | None, allowed: bool) -> bool:
        """For a packed batch it launches both ways, and the device chooses."""
        if (self.layer.key_dim, self.layer.value_dim) != (64, 64):
            return False
        programs = self.places.of_sequences * self.layer.query_heads
        ctas = count_resident(out.device)
        if self.p.cu_seqlens is None:
            fuses = allowed and 4 * (-programs % ctas) <= programs  # it idles a fifth at most
        else:
            copies_in_laps = self.places.has_laps and final is not None
            fuses = allowed and MOST_DELAY.value * programs >= ctas and not copies_in_laps
            self.is_fused = out.new_empty((1,), dtype=torch.bool)
            given = {"sequences": self.places.sequences, "room": Room(hide(ctas * fuses))}
            self.plan.launch(choose_fused, self._own.fused, (1, 1), given, is_fused=self.is_fused)
        arguments = self.whole_pass(out, final) | {"is_fused": self.is_fused}
        self.plan.launch(fused_decays, self._own.fused, (programs, 1), arguments, when=fuses)
        return fuses and self.is_fused is None

    def launch_prepare(self, programs: int, arguments: dict[str, Any]) -> None:
        if arguments["q"] is None:  # then there are no pairs
            return super().launch_prepare(programs, arguments)
        if not fits_tma(arguments["q"]):
            raise Declined
        arguments |= {"is_fused": self.is_fused}
        self.places.launch(self.plan, prepare_decay_runs, self._own.prepare, programs, arguments)

    def launch_gradients(self, programs: int, arguments: dict[str, Any]) -> None:
        if not fits_tma(arguments["d_out"]):
            raise Declined
        del arguments["carries"]
        self.places.launch(self.plan, decay_run_gradients, self._own.gradients, programs, arguments)


forward = functools.partial(triton_backend.forward, kind=_Call)
backward = functools.partial(triton_backend.backward, kind=_Call)
slots_forward = functools.partial(triton_backend.slots_forward, kind=_Call)
slots_backward = functools.partial(triton_backend.slots_backward, kind=_Call)
