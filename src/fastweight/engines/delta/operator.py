"""The engine as `torch.library` operators, and the choice of its back end."""

import functools
import importlib
from typing import Any

from torch import Tensor

from fastweight.engines.delta.config import MAX_KEY_DIM, fits_hopper
from fastweight.engines.delta.problem import SIGNATURE, Gradients, Problem
from fastweight.runtime.backends import (
    CompileError,
    choose_backend,
    fall_back,
    forced_backend,
    working_context,
)
from fastweight.runtime.checks import check_offsets
from fastweight.runtime.differentiation import Differentiable

STATE_SPACING = 64  # a multiple of every back end's chunk
_MODULES = {"torch": "torch_backend", "triton": "triton_backend", "hopper": "hopper.backend"}


@functools.cache
def _module(backend: str) -> Any:
    try:
        return importlib.import_module(f"fastweight.engines.delta.{_MODULES[backend]}")
    except (ImportError, AttributeError, TypeError) as error:  # Triton changed a name or signature
        raise CompileError.of(f"the {backend} back end", error) from error


def _choose(forced: str | None, q: Tensor, v: Tensor, normalize: bool) -> str:
    fits = fits_hopper(q.shape[3], v.shape[3], q.dtype, normalize)
    return choose_backend(forced, q, MAX_KEY_DIM, fits)


def _serve(job: str, forced: str | None, p: Problem, *arguments: Any) -> Any:
    """Call the function `job` of the back end that serves `p`, which is imported on first use."""
    check_offsets(p.cu_seqlens, p.q.shape[1])
    backend = _choose(forced, p.q, p.v, p.normalize)
    try:
        with working_context(backend, p.q.device):
            return getattr(_module(backend), job)(p.with_invariance(), *arguments)
    except CompileError as error:
        forced = fall_back(error, backend, forced)
    return _serve(job, forced, p, *arguments)


def _forward(
    p: Problem, want_final_state: bool, forced: str | None
) -> tuple[Tensor, Tensor | None]:
    return _serve("forward", forced, p, want_final_state)


def compute_gradients(
    p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None
) -> Gradients:
    """What the backward operator does."""
    return _serve("backward", forced, p, d_out, d_state)


CHUNKED = Differentiable("gated_delta_rule", SIGNATURE, _forward, compute_gradients)


def states_at(p: Problem, positions: Tensor, owners: Tensor) -> Tensor:
    """The `[len(positions), Hv, K, V]` states before those tokens of the sequences `owners`.

    `p` is packed, and a position is a multiple of `STATE_SPACING` from its sequence's start. The
    states have any strides, and may have the dtype of v.
    """
    states: Tensor = _serve("states_at", forced_backend(), p, positions, owners)
    return states


def backend_for(q: Tensor, v: Tensor, normalize: bool) -> str:
    """The name of the back end that would serve such a call."""
    return _choose(forced_backend(), q, v, normalize)
