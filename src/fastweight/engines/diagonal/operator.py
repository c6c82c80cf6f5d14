"""The engine as `torch.library` operators, and the choice of its back end."""

import functools
import importlib
from typing import Any

from torch import Tensor

from fastweight.engines.diagonal import problem, slots
from fastweight.engines.diagonal.problem import MAX_KEY_DIM, Problem
from fastweight.engines.diagonal.slots import SlotProblem
from fastweight.runtime.backends import (
    CompileError,
    choose_backend,
    fall_back,
    requested_backend,
    working_context,
)
from fastweight.runtime.checks import check_offsets, fail
from fastweight.runtime.differentiation import Differentiable, Results
from fastweight.runtime.invariance import invariant_by_default


@functools.cache
def _module(backend: str) -> Any:
    return importlib.import_module(f"fastweight.engines.diagonal.{backend}_backend")


def backend_for(forced: str | None, q: Tensor, s: Tensor | None = None) -> str:
    """The kernels bound the channels that decay: those of s, if there is one."""
    if s is None:
        return choose_backend(forced, q, MAX_KEY_DIM, False)
    if s.shape[3] <= MAX_KEY_DIM:
        return choose_backend(forced, q, q.shape[3], False)
    if (name := requested_backend(forced)) not in ("auto", "torch"):
        raise fail("s", f"at most {MAX_KEY_DIM} slots on the {name} back end", s.shape[3])
    return "torch"


def _serve(job: str, p: Problem | SlotProblem, *arguments: Any) -> Any:
    """Call the function `job` of the back end that serves `p`. The last argument may force one."""
    check_offsets(p.cu_seqlens, p.q.shape[1])
    backend = backend_for(arguments[-1], p.q, p.s if isinstance(p, SlotProblem) else None)
    if p.batch_invariant is None and invariant_by_default():
        p = p._replace(batch_invariant=True)
    try:
        with working_context(backend, p.q.device):
            return getattr(_module(backend), job)(p, *arguments[:-1])
    except CompileError as error:
        forced = fall_back(error, backend, arguments[-1])
    return _serve(job, p, *arguments[:-1], forced)


def _forward(p: Problem, want_final_state: bool, forced: str | None) -> Results:
    return _serve("forward", p, want_final_state, forced)[:2]


DIAGONAL = Differentiable(
    "diagonal_decay", problem.SIGNATURE, _forward, functools.partial(_serve, "backward")
)
SLOTS = Differentiable(
    "slot_attention",
    slots.SIGNATURE,
    functools.partial(_serve, "slots_forward"),
    functools.partial(_serve, "slots_backward"),
)
