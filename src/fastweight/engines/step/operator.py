"""The engine as `torch.library` operators, and the choice of its back end."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta import operator as chunked
from fastweight.engines.delta import problem
from fastweight.engines.delta.config import MAX_KEY_DIM
from fastweight.engines.delta.problem import SCHEMA, SIGNATURE, Gradients, Problem
from fastweight.engines.step import request, torch_gradients
from fastweight.engines.step.indices import check_indices
from fastweight.engines.step.request import MAX_TREE, Request
from fastweight.runtime.backends import (
    CompileError,
    choose_backend,
    fall_back,
    forced_backend,
    working_context,
)
from fastweight.runtime.differentiation import Differentiable
from fastweight.runtime.operators import define_mutation, is_plain_eager

_REQUEST = (
    "Tensor(a!)? out, Tensor(b!)? final, Tensor{pool}? pool, Tensor(d!)? snapshots, Tensor? slots, "
    "Tensor? resume, Tensor? rows, Tensor? parents, Tensor? accepted, SymInt? longest, "
    "bool writes_back, int first_slot, bool skips_padding, bool spare_tokens"
)
_FIELDS = len(Problem._fields)
_share_memory: Any = vars(torch._C)["_is_alias_of"]


@functools.cache
def _module(backend: str) -> Any:
    return importlib.import_module(f"fastweight.engines.step.{backend}_backend")


def backend_for(q: Tensor) -> str:
    """The name of the back end that would serve such a call."""
    return choose_backend(forced_backend(), q, MAX_KEY_DIM, False)


def _run(p: Problem, r: Request, forced: str | None) -> None:
    check_indices(p, r)
    backend = choose_backend(forced, p.q, MAX_KEY_DIM, False)
    if r.parents is not None and min(p.q.shape[1], r.longest or 0) > MAX_TREE:
        backend = "torch"
    # A kernel may read a token after it has written another program's or leaf's output.
    shared = r.out is not None and any(_share_memory(r.out, x) for x in p[:5])
    out = p.v.new_empty(p.v.shape) if shared else r.out
    try:
        with working_context(backend, p.q.device):
            _module(backend).serve(p.with_invariance(), r._replace(out=out) if shared else r)
    except CompileError as error:
        return _run(p, r, fall_back(error, backend, forced))
    if shared and r.out is not None and out is not None:
        r.out.copy_(out)


def _mutate(*arguments: Any) -> None:
    r = Request(*arguments[_FIELDS:-1])
    _run(Problem(*arguments[:_FIELDS]), r, arguments[-1])
    written = r.out, r.snapshots, r.pool if r.writes_pool else None
    torch.autograd.graph.increment_version([x for x in written if x is not None])


_READ, _WRITE = (
    define_mutation(name, f"({SCHEMA}, {_REQUEST.format(pool=mark)}, str? backend) -> ()", _mutate)
    for name, mark in (("read_pool", ""), ("update_pool", "(c!)"))
)


def serve(p: Problem, r: Request) -> None:
    """Fill what the request asks for. It is not differentiable."""
    operator = _WRITE if r.writes_pool else _READ
    if is_plain_eager(p[: problem.TENSORS] + r[: request.TENSORS]):
        operator = _mutate
    operator(*p, *r, forced_backend())


def _forward(
    p: Problem, want_final_state: bool, forced: str | None
) -> tuple[Tensor, Tensor | None]:
    out, final = p.empty_results(want_final_state)
    _run(p, Request(out, final, p.initial_state), forced)
    return out, final


def _backward(p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None) -> Gradients:
    if p.g.ndim == p.beta.ndim == 3:
        return chunked.compute_gradients(p, d_out, d_state, forced)
    with working_context("torch", p.q.device):
        return torch_gradients.backward(p, d_out, d_state)


RECURRENT = Differentiable("recurrent_delta_rule", SIGNATURE, _forward, _backward)
