"""The Triton back end: its buffers and launches."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.conv import torch_backend
from fastweight.engines.conv.config import CHANNELS, CHUNK, MAX_HEAD_DIM, WIDTHS, choose_variant
from fastweight.engines.conv.kernels.walk import convolve, convolve_backward
from fastweight.engines.conv.problem import Gradients, Problem
from fastweight.runtime.backends import Declined, in_pytorch
from fastweight.runtime.device import target_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.laps import Places
from fastweight.tiles.scalars import scalars
from fastweight.tiles.strided import strided


def _tokens(x: Tensor) -> Any:
    return strided(x[:, :, None])


def _columns(x: Tensor | None) -> Any:
    return None if x is None else scalars(x)


class _Call:
    def __init__(self, plan: Plan, p: Problem) -> None:
        if p.weight.shape[1] not in WIDTHS:
            expected = f"a width W of {WIDTHS[0]} to {WIDTHS[-1]}, got {p.weight.shape[1]}"
            raise Declined(f"weight: on the {{}} back end, expected {expected}")
        if p.head_dim > MAX_HEAD_DIM:
            expected = f"at most {MAX_HEAD_DIM}, got {p.head_dim}"
            raise Declined(f"key_dim: on the {{}} back end, expected {expected}")
        self._plan, self._p, self._on_nvidia = plan, p, target_of(p.x.device).vendor == "cuda"
        self.places = Places(p, CHUNK, -(-p.x.shape[2] // CHANNELS))
        self._shared = {
            "x": _tokens(p.x),
            "weight": scalars(p.weight[None]),
            "bias": None if p.bias is None else scalars(p.bias[None, :, None]),
            "initial": _columns(p.initial_state),
            "ages": None if p.ages is None else scalars(p.ages[:, :, None]),
            "sequences": self.places.sequences,
        }

    def launch(self, kernel: Any, first: int, count: int, **arguments: Any) -> None:
        """On `count` channels from `first` on."""
        p, (channels, width) = self._p, self._p.weight.shape
        variant = choose_variant(channels, first, count, width, p.silu, p.unit_heads, p.head_dim)
        is_lean = p.initial_state is None and p.x.dtype != torch.float32 and self._on_nvidia
        if kernel is convolve_backward and is_lean:  # four programs then fit, and nothing spills
            variant = variant._replace(registers=128)
        grid = self.places.of_chunks * variant.config.blocks, 1
        self._plan.launch(kernel, variant, grid, self._shared, **arguments)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    call, (out, final) = _Call(plan, p), p.empty_results(want_final_state)
    if p.x.shape[1] == 0:  # a dense batch then has no program to pass its states on
        return in_pytorch(torch_backend.forward, p, want_final_state, like=(out, final))
    call.launch(convolve, 0, p.x.shape[2], out=_tokens(out), final=_columns(final))
    return out, final


def _sum_shares(shares: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Any]:
    total = shares.sum(0)
    d_weight = weight.new_empty(weight.shape).copy_(total[:-1].T)
    return d_weight, None if bias is None else total[-1].to(bias.dtype, copy=True)


def backward(
    plan: Plan, p: Problem, d_out: Tensor | tuple[Tensor, ...], d_final: Tensor | None
) -> Gradients:
    """One launch for each run of the cotangent. A run has only unit heads, or none."""
    call, (channels, width) = _Call(plan, p), p.weight.shape
    d = Gradients._make(None if x is None else x.new_empty(x.shape) for x in p[:4])
    if p.x.shape[1] == 0:
        return in_pytorch(torch_backend.backward, p, d_out, d_final, like=d)
    shares = p.x.new_empty((call.places.of_chunks, width + 1, channels), dtype=torch.float32)
    results = {"dx": _tokens(d.x), "d_initial": _columns(d.initial_state), "shares": shares}
    first = 0
    for run in d_out if isinstance(d_out, tuple) else [d_out]:
        cotangents = {"d_out": _tokens(run), "d_final": _columns(d_final)}
        call.launch(convolve_backward, first, run.shape[2], **cotangents, **results)
        first += run.shape[2]
    plan.compute(_sum_shares, shares, p.weight, p.bias, like=(d.weight, d.bias))
    return d
