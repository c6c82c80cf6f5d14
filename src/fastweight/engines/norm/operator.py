"""The engine's operator."""

from fastweight.engines.norm import torch_backend
from fastweight.engines.norm.problem import Gradients, Problem
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import nothing
from fastweight.runtime.differentiation import Differentiable

_KERNELS = {"triton": f"{__package__}.triton_backend"}
ENGINE = Engine(torch_backend, _KERNELS, check_gates=nothing)
GATED_NORM = Differentiable("rms_norm_gated", Problem, Gradients, ENGINE, states=())
