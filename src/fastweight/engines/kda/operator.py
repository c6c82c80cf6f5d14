"""The engine's operator."""

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.kda import torch_backend
from fastweight.runtime.backends import Engine
from fastweight.runtime.differentiation import Differentiable

_KERNELS = {"hopper": f"{__package__}.hopper.backend", "triton": f"{__package__}.triton_backend"}
ENGINE = Engine(torch_backend, _KERNELS)
KDA = Differentiable("kda", Problem, Gradients, ENGINE)
