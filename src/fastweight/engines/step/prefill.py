"""Prefill by chunks, from and into a pool, with the checkpoints that a prefix cache asks for.

The scans have a form that does all that in one pass. Without it, PyTorch moves the states, and
checkpoints take a scan of their own.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor

from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import chunked_form
from fastweight.engines.step.request import Request, check_indices
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.constants import CHECKPOINT_SPACING, MAX_ROW_STRIDE
from fastweight.runtime.op import Op
from fastweight.runtime.rows import first_rows, write_rows


def _write_back(p: Problem, r: Prefill, final: Tensor) -> None:
    if r.writes_back and r.pool is not None and r.slots is not None:
        write_rows(r.pool, (r.slots,), r.real_slots() & (p.offsets().diff() > 0), final)


def keep_checkpoints(p: Problem, tokens: Tensor, least: int, buffer: Tensor) -> None:
    """As in a `Prefill`."""
    offsets, tokens = p.offsets(), tokens[: p.sequences]
    wanted = (tokens >= least) & (tokens % CHECKPOINT_SPACING == 0) & (tokens < offsets.diff())
    # Each sequence becomes two, and the first of them ends at the checkpoint.
    bounds = torch.stack([offsets[:-1], offsets[:-1] + tokens.where(wanted, 0)], 1).flatten()
    dtype = offsets.dtype if p.cu_seqlens is None else p.cu_seqlens.dtype  # for the same kernels
    halves = p.packed()._replace(
        cu_seqlens=torch.cat([bounds, offsets[-1:]]).to(dtype),
        initial_state=None if p.initial_state is None else p.initial_state.repeat_interleave(2, 0),
    )
    with torch.no_grad():
        states = chunked_form(p).forward(halves, True)[1]
        write_rows(buffer, (torch.arange(len(wanted), device=wanted.device),), wanted, states[::2])


def check_slots(p: Problem, r: Prefill) -> None:
    request = Request(pool=r.pool, slots=r.slots, writes_back=r.writes_back)
    check_indices(p, request._replace(first_slot=r.first_slot))


def _compose(p: Any, r: Prefill, forced: str | None) -> tuple[Tensor]:
    plan = p.v.plan
    if r.pool is not None:
        first = plan.compute(Prefill.first_states, r, like=r.pool.new_empty(p.state_shape))
        p = p._replace(initial_state=first)
    if r.checkpoints is not None:
        plan.compute(keep_checkpoints, p, r.checkpoint_tokens, r.least_tokens, r.checkpoints)
    out, final = chunked_form(p).forward_op.serve(p, True, forced)
    plan.compute(_write_back, p, r, final)
    return (out,)


def _has_rows(states: Tensor | None) -> bool:
    """Whether kernels can take them where they lie."""
    return states is None or (states.stride()[3] == 1 and states.stride()[2] <= MAX_ROW_STRIDE)


class _Server:
    def serve(self, job: str, outputs: Any, p: Any, *fields: Any, forced: str | None) -> None:
        r, engine = Prefill(*fields), cast(Engine, chunked_form(p).engine)
        engine = engine._replace(check_values=check_slots, compose=_compose)
        if r.pool is None or not (
            r.pool.numel() and _has_rows(r.pool) and _has_rows(r.checkpoints)
        ):
            engine = engine._replace(kernels={})
        scan = functools.partial(engine.serve, job, outputs, p, r, forced=forced)
        p.v.plan.into(r.out, (p.q, p.k, p.v, p.g, p.beta), scan)


_PREFILL = Op(
    "prefill_pool",
    Problem,
    Prefill.__annotations__,
    _Server(),
    job="prefill",
    flops=lambda p, *_: p.flops,
    mutates=("out", "pool", "checkpoints"),
)


def prefill(p: Problem, r: Prefill) -> None:
    """Fill what the request asks for. It is not differentiable."""
    tables = "slots", "continues", "checkpoints", "checkpoint_tokens"
    r = r._replace(**{name: first_rows(getattr(r, name), p.sequences) for name in tables})
    _PREFILL(p, *r, forced_backend(p.v))
