"""The engine's operator."""

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.kda import torch_backend
from fastweight.runtime.backends import Engine
from fastweight.runtime.differentiation import Differentiable

# The step kernels follow it for bounded gates, and for `verify_tree` with a gate per channel.
ENGINE = Engine(torch_backend, {"triton": f"{__package__}.triton_backend"}, proven=False)
KDA = Differentiable("kda", Problem, Gradients, ENGINE)
