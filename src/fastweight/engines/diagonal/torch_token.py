"""One token of each sequence in PyTorch, for decoding. It makes few calls, as they are its cost."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.diagonal.problem import Problem
from fastweight.engines.diagonal.slots import SlotProblem
from fastweight.runtime.constants import CPU_CACHE_ELEMENTS
from fastweight.runtime.decay import Decay
from fastweight.runtime.differentiation import Results


def is_step(p: Any) -> bool:
    single = p.cu_seqlens is None and p.v.shape[1] == 1 and p.v.shape[0] > 0
    return single and p.recurrent and not p.batch_invariant


def _rows(p: Any, *tensors: Tensor) -> list[Tensor]:
    """As `[B * H, heads of a group, channels]`, in the working dtype."""
    count, dtype = p.v.shape[0] * p.v.shape[2], p.state_dtype
    return [
        (x if x.dtype == dtype else x.to(dtype)).reshape(count, -1, x.shape[3]) for x in tensors
    ]


def _advance(given: Tensor | None, decay: Decay, column: Tensor, row: Tensor) -> Tensor:
    """The states after the token, in one batch axis. A CPU takes those that fit in its cache."""
    if given is None:
        return column * row
    start = given.flatten(0, 1)
    start = start if start.dtype == row.dtype else start.to(row.dtype)
    lanes = max(2 * CPU_CACHE_ELEMENTS // (start.shape[1] * start.shape[2]), 1)
    if start.shape[0] <= 2 * lanes or not start.is_cpu:
        return decay.apply(start).addcmul_(column, row)
    states = torch.empty_like(start)
    for first in range(0, len(start), lanes):
        some = slice(first, first + lanes)
        decay.at(some).apply(start[some], out=states[some]).addcmul_(column[some], row[some])
    return states


def _final(p: Any, states: Tensor, wanted: bool) -> Tensor | None:
    return states.view(p.v.shape[0], -1, *states.shape[1:]) if wanted else None


def _out(p: Any, rows: Tensor) -> Tensor:
    out = rows.view(*p.q.shape[:3], -1)
    return out if out.dtype == p.v.dtype else out.to(p.v.dtype)


def _decaying_rows(
    given: Tensor | None, decay: Decay, k: Tensor, v: Tensor, transposed: bool
) -> Tensor:
    """`_advance` for `[K, V]` states that may be stored `transposed`, as the result then is."""
    if transposed:
        return _advance(given, decay, v.mT, k)
    rest = None if decay.rest is None else decay.rest.mT
    return _advance(given, Decay(decay.loss.mT, rest), k.mT, v)


def take_step(p: Problem, want_final_state: bool) -> Results:
    q, k, v, g = _rows(p, p.q, p.k, p.v, p.g)
    states = _decaying_rows(p.initial_state, Decay.of(g), k, v, p.state_v_first)
    own, seen = v, states
    if p.bonus is not None:
        own = (p.q * p.bonus.to(v.dtype)).reshape(q.shape).mul_(k).sum(2, True) * v
        if p.initial_state is None:
            return _out(p, own.mul_(p.query_scale)), _final(p, states, want_final_state)
        seen = p.initial_state.flatten(0, 1).to(v.dtype)
    scale, seen = p.query_scale, seen.mT if p.state_v_first else seen
    out = torch.baddbmm(own, q, seen, beta=0 if p.bonus is None else scale, alpha=scale)
    return _out(p, out), _final(p, states, want_final_state)


def take_slot_step(p: SlotProblem, want_final_state: bool) -> Results:
    q, k, v, s, g = _rows(p, p.q, p.k, p.v, *p.writes())
    decay, v_first = Decay.of(g), p.state_v_first
    keys = _decaying_rows(p.initial_keys, decay, s, k, not v_first)
    scale = q.shape[2] ** -0.5 if p.scale is None else float(p.scale)
    weights = torch.baddbmm(s, q, keys.mT if v_first else keys, beta=0, alpha=scale).softmax(2)
    values = _decaying_rows(p.initial_values, decay, s, v, v_first)
    out = _out(p, torch.bmm(weights, values.mT if v_first else values))
    finals = (_final(p, x, want_final_state) for x in (keys, values))
    return out, *finals, weights.view(*p.q.shape[:3], -1), None, None
