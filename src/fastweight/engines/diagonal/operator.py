"""The engine's operators."""

from fastweight.engines.diagonal import torch_backend
from fastweight.engines.diagonal.problem import Gradients, Problem
from fastweight.engines.diagonal.slots import SlotGradients, SlotProblem
from fastweight.runtime.backends import Engine
from fastweight.runtime.differentiation import Differentiable

_ENGINE = Engine(
    torch_backend,
    {"hopper": f"{__package__}.hopper.backend", "triton": f"{__package__}.triton_backend"},
)
DIAGONAL = Differentiable("diagonal_decay", Problem, Gradients, _ENGINE)
SLOTS = Differentiable(
    "slot_attention",
    SlotProblem,
    SlotGradients,
    _ENGINE,
    prefix="slots_",
    states=("final_keys", "final_values"),
    kept=("weights", "chunk_keys", "chunk_values"),
)
