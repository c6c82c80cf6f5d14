"""The engine's operators."""

from typing import Any

from torch import Tensor

from fastweight.engines.delta.operator import CHUNKED
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.step import torch_backend, torch_gradients
from fastweight.engines.step.request import Request, check_indices
from fastweight.runtime.backends import Engine, in_pytorch
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.op import Op

_ENGINE = Engine(torch_backend, {"triton": f"{__package__}.triton_backend"})
_POOLS = _ENGINE._replace(check_values=lambda p, *fields: check_indices(p, Request(*fields)))


def _pool_op(name: str, *written: str) -> Op:
    def flops(p: Problem, out: Tensor | None, *_: Any) -> int:
        return p.flops if out is not None else p.flops * 2 // 3

    return Op(name, Problem, Request.__annotations__, _POOLS, "serve", flops, mutates=written)


def _backward(p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None) -> Gradients:
    """No kernel has the gradients of a gate or beta per channel, whichever back end is forced."""
    if p.g.ndim == p.beta.ndim == 3:
        return CHUNKED.backward_op.serve(p, d_out, d_state, forced)
    return in_pytorch(torch_gradients.backward, p, d_out, d_state, like=CHUNKED.empty_gradients(p))


_READ = _pool_op("read_pool", "out", "final", "snapshots")
_WRITE = _pool_op("update_pool", "out", "final", "pool", "snapshots")
RECURRENT = Differentiable("recurrent_delta_rule", Problem, Gradients, _ENGINE)
RECURRENT.backward_op.serve = _backward  # type: ignore[method-assign]


def serve(p: Problem, r: Request) -> None:
    """Fill what the request asks for. It is not differentiable."""
    (_WRITE if r.writes_pool else _READ)(p, *r, forced_backend(p.v))
