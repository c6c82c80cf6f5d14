"""The engine's operators."""

import torch
from torch import Tensor

from fastweight.engines.delta import torch_backend
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.op import Op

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


def states_at(p: Problem, positions: Tensor, owners: Tensor, dtype: torch.dtype) -> Tensor:
    """The `[len(positions), Hv, V, K]` states before those tokens of the sequences `owners`.

    `p` is packed, and a position is a multiple of `CHECKPOINT_SPACING` from its sequence's start.
    The states may have no more precision than v.
    """
    return _STATES_AT(p, positions, owners, dtype, forced_backend(p.v))
