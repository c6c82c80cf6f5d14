"""The engine's operators."""

from typing import Any

from torch import Tensor

from fastweight.engines.delta.operator import CHUNKED
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.step import torch_backend, torch_gradients
from fastweight.engines.step.indices import check_indices
from fastweight.engines.step.request import Request
from fastweight.runtime.backends import Engine, in_pytorch
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.checks import check_packed
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.op import Op

_TRITON = "fastweight.engines.step.triton_backend"
_REQUESTS = Engine(check_indices, torch_backend, triton=_TRITON)


def _serve(p: Problem, *arguments: Any) -> None:
    *fields, forced = arguments
    _REQUESTS.serve("serve", lambda *_: None, p, Request(*fields), forced)


def _flops(p: Problem, out: Tensor | None, *_: Any) -> int:
    return p.flops if out is not None else p.flops * 2 // 3


_READ, _WRITE = (
    Op(name, Problem, Request.__annotations__, serve=_serve, flops=_flops, mutates=written)
    for name, written in {
        "read_pool": ("out", "final", "snapshots"),
        "update_pool": ("out", "final", "pool", "snapshots"),
    }.items()
)


def serve(p: Problem, r: Request) -> None:
    """Fill what the request asks for. It is not differentiable."""
    (_WRITE if r.writes_pool else _READ)(p, *r, forced_backend(p.v))


def _backward(p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None) -> Gradients:
    """No kernel has the gradients of a gate or beta per channel, whichever back end is forced."""
    if p.g.ndim == p.beta.ndim == 3:
        return CHUNKED.backward_op.serve(p, d_out, d_state, forced)
    return in_pytorch(torch_gradients.backward, p, d_out, d_state, like=CHUNKED.empty_gradients(p))


RECURRENT = Differentiable(
    "recurrent_delta_rule",
    Problem,
    Gradients,
    Engine(check_packed, torch_backend, triton=_TRITON),
    serve_backward=_backward,
)
