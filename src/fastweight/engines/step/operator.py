"""The engine's operators."""

import functools
from typing import Any

from torch import Tensor

from fastweight.engines.delta.operator import CHUNKED
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.kda import operator as kda
from fastweight.engines.step import torch_backend, torch_gradients
from fastweight.engines.step.request import (
    OF_UPDATES,
    PER_SEQUENCE,
    Request,
    check_indices,
    check_real_gates,
)
from fastweight.runtime.backends import Engine, in_pytorch
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.chunks import averages_at_most
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.op import Op
from fastweight.runtime.rows import first_rows

_MOST_WALKED = 16  # tokens in an average sequence

_ENGINE = Engine(torch_backend, {"triton": f"{__package__}.triton_backend"})
_POOLS = _ENGINE._replace(
    check_values=lambda p, *fields: check_indices(p, Request(*fields)),
    check_gates=lambda p, *fields: check_real_gates(p, Request(*fields)),
)


def _pool_op(name: str, *written: str) -> Op:
    def flops(p: Problem, out: Tensor | None, *_: Any) -> int:
        return p.flops if out is not None else p.flops * 2 // 3

    fields = Request.__annotations__
    if "updates" not in written:
        fields = {n: kind for n, kind in fields.items() if n not in OF_UPDATES}
    return Op(name, Problem, fields, _POOLS, "serve", flops, mutates=written)


def chunked_form(p: Problem) -> Differentiable:
    return CHUNKED if p.g.ndim == 3 else kda.KDA


def walk_or_chunk(p: Any, want_final_state: bool, forced: str | None, by_chunks: Any = None) -> Any:
    """Long sequences go by chunks. A layer's first call compiles both ways."""
    plan, arguments = p.v.plan, (p, want_final_state, forced)
    walk = functools.partial(Op.serve, RECURRENT.forward_op)
    by_chunks = by_chunks or chunked_form(p).forward_op.serve
    invariant = (
        plan.settings.default_invariance() if p.batch_invariant is None else p.batch_invariant
    )
    if invariant or p.beta.ndim == 4:  # chunks take no beta per channel
        return walk(*arguments)
    is_long = not averages_at_most(p, _MOST_WALKED)
    plan.record(walk if is_long else by_chunks, *arguments, when=False)
    return (by_chunks if is_long else walk)(*arguments)


def _backward(p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None) -> Gradients:
    """No kernel has the gradients of a beta per channel, whichever back end is forced."""
    if p.beta.ndim == 3:
        return chunked_form(p).backward_op.serve(p, d_out, d_state, forced)
    return in_pytorch(torch_gradients.backward, p, d_out, d_state, like=p.empty_gradients())


_READ = _pool_op("read_pool", "out", "final", "snapshots")
_WRITE = _pool_op("update_pool", "out", "final", "pool", "snapshots")
_KEEP = _pool_op("keep_updates", "out", "pool", "snapshots", *OF_UPDATES)
RECURRENT = Differentiable("recurrent_delta_rule", Problem, Gradients, _ENGINE)
RECURRENT.forward_op.serve = walk_or_chunk  # type: ignore[method-assign]
RECURRENT.backward_op.serve = _backward  # type: ignore[method-assign]


def serve(p: Problem, r: Request) -> None:
    """Fill what the request asks for. It is not differentiable."""
    r = r._replace(**{name: first_rows(getattr(r, name), p.sequences) for name in PER_SEQUENCE})
    if r.updates is not None:
        _KEEP(p, *r, forced_backend(p.v))
    else:
        (_WRITE if r.writes_pool else _READ)(p, *(*r,)[: -len(OF_UPDATES)], forced_backend(p.v))
