"""One token of each sequence in PyTorch, for decoding. It makes few calls, as they are its cost.

Sequences and heads share one batch axis, and states stay in the user's layout.
"""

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


class _Step:
    def __init__(self, p: Any, want_final_state: bool) -> None:
        self._p, self._wanted, self._dtype = p, want_final_state, p.state_dtype
        self._sequences, _, self._heads, _ = p.v.shape
        self._count = self._sequences * self._heads

    def widened(self, x: Tensor) -> Tensor:
        return x if x.dtype == self._dtype else x.to(self._dtype)

    def vectors(self, x: Tensor, columns: bool = False) -> Tensor:
        """As rows or columns. A group's query heads are the rows of one matrix."""
        shape = (x.shape[3], -1) if columns else (-1, x.shape[3])
        return self.widened(x).reshape(self._count, *shape)

    def states(self, given: Tensor | None) -> Tensor | None:
        return None if given is None else self.widened(given).flatten(0, 1)

    def final(self, states: Tensor) -> Tensor | None:
        return (
            states.view(self._sequences, self._heads, *states.shape[1:]) if self._wanted else None
        )

    def out(self, rows: Tensor) -> Tensor:
        out, dtype = rows.view(self._sequences, 1, -1, rows.shape[2]), self._p.v.dtype
        return out if dtype == self._dtype else out.to(dtype)


def _advance(start: Tensor | None, decay: Decay, key: Tensor, value: Tensor) -> Tensor:
    """The states after the token. Of its key and value, one is a row and the other a column.

    A CPU takes as many states at a time as stay in its cache.
    """
    if start is None:
        return key * value
    if start.numel() <= 4 * CPU_CACHE_ELEMENTS or not start.is_cpu:
        return decay.apply(start).addcmul_(key, value)
    states, lanes = torch.empty_like(start), max(2 * CPU_CACHE_ELEMENTS // start[0].numel(), 1)
    for first in range(0, len(start), lanes):
        some = slice(first, first + lanes)
        decay.at(some).apply(start[some], out=states[some]).addcmul_(key[some], value[some])
    return states


def take_step(p: Problem, want_final_state: bool) -> Results:
    step, v_first, scale = _Step(p, want_final_state), p.state_v_first, p.query_scale
    q, k, v = step.vectors(p.q), step.vectors(p.k, not v_first), step.vectors(p.v, v_first)
    start = step.states(p.initial_state)
    states = _advance(start, Decay.of(step.vectors(p.g, not v_first)), k, v)
    if p.bonus is None:
        seen, unread = (states.mT, v.mT) if v_first else (states, v)
        out = torch.baddbmm(unread, q, seen, beta=0, alpha=scale)
    else:
        own = torch.bmm(step.vectors(p.q * step.widened(p.bonus)), k.mT if v_first else k)
        out = own * (v.mT if v_first else v)
        if start is None:
            out *= scale
        else:
            out.baddbmm_(q, start.mT if v_first else start, beta=scale, alpha=scale)
    return step.out(out), step.final(states)


def take_slot_step(p: SlotProblem, want_final_state: bool) -> Results:
    step, v_first, (write, gate) = _Step(p, want_final_state), p.state_v_first, p.writes()
    q, s, decay = step.vectors(p.q), step.vectors(write), Decay.of(step.vectors(gate))
    by_column, by_row = (decay, s), (decay.transposed(), s.mT)
    of_keys, of_values = (by_row, by_column) if v_first else (by_column, by_row)
    keys = _advance(step.states(p.initial_keys), *of_keys, step.vectors(p.k, not v_first))
    scale = q.shape[2] ** -0.5 if p.scale is None else float(p.scale)
    weights = torch.baddbmm(s, q, keys.mT if v_first else keys, beta=0, alpha=scale).softmax(2)
    values = _advance(step.states(p.initial_values), *of_values, step.vectors(p.v, v_first))
    out = step.out(torch.bmm(weights, values.mT if v_first else values))
    return out, step.final(keys), step.final(values), weights.view(*p.q.shape[:3], -1), None, None
