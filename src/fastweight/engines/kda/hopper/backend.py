"""The Hopper back end: the Triton back end's call, with its own kernels on channels."""

from typing import Any

from torch import Tensor

from fastweight.engines.delta.config import fits_hopper
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.kda.hopper.kernels.channels import run_gradients
from fastweight.engines.kda.hopper.kernels.prepare import prepare_runs
from fastweight.engines.kda.triton_backend import ChannelCall
from fastweight.runtime.backends import Declined
from fastweight.runtime.plan import Plan
from fastweight.tiles.strided import fits_tma


class _Call(ChannelCall):
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        if not (fits_hopper(self.layer) and fits_tma(self.gate["g"])):
            raise Declined

    def launch_prepare(self, *arguments: dict[str, Any]) -> None:
        self.launch(prepare_runs, self.config.value_heads, *arguments)

    def launch_gradients(self, *arguments: dict[str, Any]) -> None:
        self.launch(run_gradients, 2 * self.config.value_heads, *arguments)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    return _Call(plan, p).forward(want_final_state)


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    return _Call(plan, p._replace(initial_state=r.pool)).prefill(r)


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    return _Call(plan, p, d_out).backward(d_final_state)
