"""The engine's operator."""

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.kda import torch_backend
from fastweight.runtime.backends import Engine
from fastweight.runtime.differentiation import Differentiable

ENGINE = Engine(torch_backend, {"triton": f"{__package__}.triton_backend"})
KDA = Differentiable("kda", Problem, Gradients, ENGINE)
