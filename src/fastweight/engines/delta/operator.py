"""The engine's operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta import torch_backend
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.op import Op

_HALVES = torch.bfloat16, torch.float16
_KERNELS = {"hopper": f"{__package__}.hopper.backend", "triton": f"{__package__}.triton_backend"}
_ENGINE = Engine(torch_backend, _KERNELS)
CHUNKED = Differentiable("gated_delta_rule", Problem, Gradients, _ENGINE)
_STATES_AT = Op(
    "gated_delta_states",
    Problem,
    {"positions": Tensor, "owners": Tensor, "dtype": torch.dtype},
    _ENGINE,
    job="states_at",
    flops=lambda p, *_: p.flops * 2 // 3,
    outputs=Problem.empty_states_at,
    returns="Tensor",
)


def _keeping_zeros(p: Any, *arguments: Any) -> Any:
    """A pass of `TRAINING` on another back end."""
    if len(arguments) > 2:
        d_out, d_final_state, _, forced = arguments
        return CHUNKED.backward_op.serve(p, d_out, d_final_state, forced)
    return *CHUNKED.forward_op.serve(p, *arguments), p.empty_kept_states(0.0)


# The same, but the Hopper kernels keep some states, from which the gradients start side by side.
TRAINING = Differentiable(
    "gated_delta_training",
    Problem,
    Gradients,
    Engine(None, {"hopper": _KERNELS["hopper"]}, compose=_keeping_zeros),
    prefix="training_",
    kept=("kept_states",),
    empty_results=lambda p, want: (*p.empty_results(want), p.empty_kept_states()),
)


def keeps_states(inputs: Sequence[Tensor | None], key_dim: int, v: Tensor, g: Tensor) -> bool:
    """Whether the Hopper kernels should take a call's gradients. A wrong guess costs time."""
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)):
        return False
    fits = key_dim == v.shape[3] == 128 and g.ndim == 3 and v.dtype in _HALVES
    if not fits or (forced := forced_backend(v)) in ("torch", "triton"):
        return False
    if v.device.type != "cuda" or torch.version.hip is not None:
        return forced == "hopper"
    return torch.cuda.get_device_properties(v.device).major == 9


def by_chunks(p: Problem, want_final_state: bool) -> Any:
    """The output and the final state, differentiable."""
    keeps = keeps_states((p.q, p.k, p.v, p.g, p.beta, p.initial_state), p.k.shape[3], p.v, p.g)
    return (TRAINING if keeps else CHUNKED).forward(p, want_final_state)


def states_at(p: Problem, positions: Tensor, owners: Tensor, dtype: torch.dtype) -> Tensor:
    """The `[len(positions), Hv, V, K]` states before those tokens of the sequences `owners`.

    `p` is packed, and a position is a multiple of `CHECKPOINT_SPACING` from its sequence's start.
    The states may have no more precision than v.
    """
    return _STATES_AT(p, positions, owners, dtype, forced_backend(p.v))
