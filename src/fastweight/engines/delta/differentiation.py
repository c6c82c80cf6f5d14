"""A differentiable pair of `torch.library` operators, from an engine's two passes over a problem.

The forward pass saves only its inputs. The backward pass recomputes the rest, which keeps nothing
alive between layers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.engines.delta.problem import SCHEMA, TENSORS, Gradients, Problem
from fastweight.runtime.backends import forced_backend
from fastweight.runtime.operators import define_operator, define_shortcut, is_plain_eager

# The last argument of each is the forced back end, if any.
Forward = Callable[[Problem, bool, str | None], tuple[Tensor, Tensor | None]]
Backward = Callable[[Problem, Tensor, Tensor | None, str | None], Gradients]

_DIFFERENTIABLE = len(Gradients._fields)


class Differentiable(NamedTuple):
    forward_operator: Any
    shortcut: Any
    backward_operator: Any

    def forward(self, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
        """The outputs and the final state, differentiable."""
        operator = self.shortcut if is_plain_eager(p[:TENSORS]) else self.forward_operator
        out, state = operator(*p, want_final_state, forced_backend())
        return out, state if want_final_state else None

    def backward(self, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
        """The gradients, without a forward pass before."""
        return _gradients(self.backward_operator, p, d_out, d_final_state, forced_backend())


def _gradients(operator: Any, p: Problem, *arguments: Any) -> Gradients:
    present = iter(operator(*p, *arguments))
    return Gradients._make(None if x is None else next(present) for x in p[:_DIFFERENTIABLE])


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    *fields, want_final_state, _ = arguments
    p = Problem(*fields)
    state_shape = p.state_shape if want_final_state else (0,)
    return p.v.new_empty(p.v.shape), p.v.new_empty(state_shape, dtype=p.state_dtype)


def _backward_fake(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:_DIFFERENTIABLE] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    *ctx.settings, ctx.has_final_state, ctx.forced = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def define_differentiable(name: str, forward: Forward, backward: Backward) -> Differentiable:
    """Define the operators `name` and `name_backward`."""

    def run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        p = Problem(*arguments[:-2])
        out, state = forward(p, *arguments[-2:])
        return out, p.v.new_empty(0, dtype=p.state_dtype) if state is None else state

    def run_backward(*arguments: Any) -> list[Tensor]:
        return [x for x in backward(Problem(*arguments[:-3]), *arguments[-3:]) if x is not None]

    def differentiate(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> tuple[Any, ...]:
        p = Problem(*ctx.saved_tensors, *ctx.settings)
        d_out = p.v.new_zeros(p.v.shape) if d_out is None else d_out
        d_state = d_state if ctx.has_final_state else None
        gradients = _gradients(backward_operator, p, d_out, d_state, ctx.forced)
        return (*gradients, *[None] * (len(p) + 2 - len(gradients)))

    backward_operator = define_operator(
        f"{name}_backward",
        f"({SCHEMA}, Tensor d_out, Tensor? d_final_state, str? backend) -> Tensor[]",
        *(run_backward, _backward_fake),
    )
    forward_operator = define_operator(
        name,
        f"({SCHEMA}, bool output_final_state, str? backend) -> (Tensor, Tensor)",
        *(run_forward, _forward_fake, differentiate, _save),
    )
    shortcut = define_shortcut(name.title().replace("_", ""), run_forward, differentiate, _save)
    return Differentiable(forward_operator, shortcut, backward_operator)
