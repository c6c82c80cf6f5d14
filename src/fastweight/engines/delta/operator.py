"""The engine as `torch.library` operators, and the choice of its back end.

The forward pass saves only its inputs. The backward pass recomputes the rest, which costs a tenth
of its time and keeps nothing alive between layers.
"""

import functools
import importlib
from typing import Any

from torch import Tensor

from fastweight.engines.delta.config import MAX_KEY_DIM, fits_hopper
from fastweight.engines.delta.problem import TENSORS, Gradients, Problem
from fastweight.runtime.backends import (
    CompileError,
    choose_backend,
    forced_backend,
    give_up_on_hopper,
    working_context,
)
from fastweight.runtime.checks import check_offsets
from fastweight.runtime.invariance import invariant_by_default
from fastweight.runtime.operators import define_operator, define_shortcut, is_plain_eager

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? A_log, "
    "Tensor? dt_bias, Tensor? cu_seqlens, float? scale, bool normalize, int? beta_ceiling, "
    "bool state_v_first, bool? batch_invariant"
)
STATE_SPACING = 64  # a multiple of every back end's chunk
_MODULES = {"torch": "torch_backend", "triton": "triton_backend", "hopper": "hopper.backend"}
_DIFFERENTIABLE = len(Gradients._fields)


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
    if p.batch_invariant is None and invariant_by_default():
        p = p._replace(batch_invariant=True)
    backend = _choose(forced, p.q, p.v, p.normalize)
    try:
        with working_context(backend, p.q.device):
            return getattr(_module(backend), job)(p, *arguments)
    except CompileError as error:
        if backend != "hopper":
            raise
        give_up_on_hopper(error)
    return _serve(job, forced, p, *arguments)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *fields, want_final_state, forced = arguments
    p = Problem(*fields)
    out, state = _serve("forward", forced, p, want_final_state)
    return out, p.v.new_empty(0, dtype=p.state_dtype) if state is None else state


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    *fields, want_final_state, _ = arguments
    p = Problem(*fields)
    state_shape = p.state_shape if want_final_state else (0,)
    return p.v.new_empty(p.v.shape), p.v.new_empty(state_shape, dtype=p.state_dtype)


def _backward(*arguments: Any) -> list[Tensor]:
    *fields, d_out, d_final_state, forced = arguments
    gradients = _serve("backward", forced, Problem(*fields), d_out, d_final_state)
    return [x for x in gradients if x is not None]


def _backward_fake(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:_DIFFERENTIABLE] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    *ctx.settings, ctx.has_final_state, ctx.forced = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> tuple[Any, ...]:
    p = Problem(*ctx.saved_tensors, *ctx.settings)
    d_out = p.v.new_zeros(p.v.shape) if d_out is None else d_out
    gradients = _gradients(p, d_out, d_state if ctx.has_final_state else None, ctx.forced)
    return (*gradients, *[None] * (len(p) + 2 - len(gradients)))


def _gradients(p: Problem, d_out: Tensor, d_state: Tensor | None, forced: str | None) -> Gradients:
    present = iter(_BACKWARD(*p, d_out, d_state, forced))
    return Gradients._make(None if x is None else next(present) for x in p[:_DIFFERENTIABLE])


_FORWARD = define_operator(
    "gated_delta_rule",
    f"({_PROBLEM}, bool output_final_state, str? backend) -> (Tensor, Tensor)",
    *(_forward, _forward_fake, _differentiate, _save),
)
_FORWARD_EAGER = define_shortcut("GatedDeltaRule", _forward, _differentiate, _save)
_BACKWARD = define_operator(
    "gated_delta_rule_backward",
    f"({_PROBLEM}, Tensor d_out, Tensor? d_final_state, str? backend) -> Tensor[]",
    *(_backward, _backward_fake),
)


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs and the final state, differentiable."""
    operator = _FORWARD_EAGER if is_plain_eager(p[:TENSORS]) else _FORWARD
    out, state = operator(*p, want_final_state, forced_backend())
    return out, state if want_final_state else None


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """The gradients, without a forward pass before."""
    return _gradients(p, d_out, d_final_state, forced_backend())


def states_at(p: Problem, positions: Tensor, owners: Tensor) -> Tensor:
    """The `[len(positions), Hv, K, V]` states before those tokens of the sequences `owners`.

    `p` is packed, and its offsets and the positions are multiples of `STATE_SPACING`.
    """
    states: Tensor = _serve("states_at", forced_backend(), p, positions, owners)
    return states


def backend_for(q: Tensor, v: Tensor, normalize: bool) -> str:
    """The name of the back end that would serve such a call."""
    return _choose(forced_backend(), q, v, normalize)
