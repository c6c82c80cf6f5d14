"""Prefill by chunks, from and into a pool, with the checkpoints that a prefix cache asks for."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import chunked_form
from fastweight.engines.step.request import Request, check_indices
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.checks import checks_values
from fastweight.runtime.op import Op
from fastweight.runtime.rows import first_rows, read_rows, write_rows


class Prefill(NamedTuple):
    """Where states come from, and where results go. States have the problem's layout."""

    out: Tensor  # [B, T, Hv, V]
    pool: Tensor | None = None  # [slots, Hv, K, V]
    slots: Tensor | None = None  # [N]
    continues: Tensor | None = (
        None  # [N] bool: the others start from zero, whatever their slots hold
    )
    checkpoints: Tensor | None = None  # [N, Hv, K, V]
    # [N]: how many tokens lie before each one. It is kept from `least_tokens` to the last token.
    checkpoint_tokens: Tensor | None = None
    least_tokens: int = 0
    first_slot: int = 0  # lower slots are padding, which starts from zero
    writes_back: bool = True


def _real(r: Prefill) -> Tensor:
    assert r.pool is not None
    assert r.slots is not None
    return (r.slots >= r.first_slot) & (r.slots < len(r.pool))


def first_states(r: Prefill) -> Tensor | None:
    if r.pool is None or r.slots is None:
        return None
    return read_rows(r.pool, r.slots, _real(r) if r.continues is None else _real(r) & r.continues)


def _write_back(p: Problem, r: Prefill, final: Tensor) -> None:
    if r.writes_back and r.pool is not None and r.slots is not None:
        write_rows(r.pool, (r.slots,), _real(r) & (p.offsets().diff() > 0), final)


def keep_checkpoints(p: Problem, tokens: Tensor, least: int, buffer: Tensor) -> None:
    """As in a `Prefill`, by a scan of their own. They are not rounded to the inputs' dtype."""
    offsets, tokens = p.offsets(), tokens[: p.sequences]
    wanted = (tokens >= least) & (tokens < offsets.diff())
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


class _Composed:
    def serve(self, job: str, outputs: Any, p: Any, *fields: Any, forced: str | None) -> None:
        r, plan = Prefill(*fields), p.v.plan
        if checks_values(p.v, plan.settings.check_variable):
            plan.compute(check_slots, p, r)
        if r.pool is not None:
            first = plan.compute(first_states, r, like=r.pool.new_empty(p.state_shape))
            p = p._replace(initial_state=first)
        if r.checkpoints is not None:
            plan.compute(keep_checkpoints, p, r.checkpoint_tokens, r.least_tokens, r.checkpoints)
        scan = functools.partial(chunked_form(p).forward_op.serve, p, True, forced)
        _, final = plan.into(r.out, (p.q, p.k, p.v, p.g, p.beta), scan)
        plan.compute(_write_back, p, r, final)


_PREFILL = Op(
    "prefill_pool",
    Problem,
    Prefill.__annotations__,
    _Composed(),
    job="prefill",
    flops=lambda p, *_: p.flops,
    mutates=("out", "pool", "checkpoints"),
)


def prefill(p: Problem, r: Prefill) -> None:
    """Fill what the request asks for. It is not differentiable."""
    tables = "slots", "continues", "checkpoints", "checkpoint_tokens"
    r = r._replace(**{name: first_rows(getattr(r, name), p.sequences) for name in tables})
    _PREFILL(p, *r, forced_backend(p.v))
