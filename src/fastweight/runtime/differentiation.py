"""A differentiable pair of `torch.library` operators, from an engine's two passes over a problem.

The forward pass saves its inputs and what it asks to keep. The backward pass recomputes the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.runtime.backends import forced_backend
from fastweight.runtime.operators import define_operator, define_shortcut, is_plain_eager
from fastweight.runtime.sharding import has_shards, on_local_shards

Results = tuple[Any, ...]  # the output, the final states, and what is kept. An absent one is None


class Signature(NamedTuple):
    """A kind of problem.

    `problem` is a named tuple of tensors and then settings. It has `v`, `state_dtype`, and
    `empty_results(want_final_state)`. `gradients` is a named tuple for its first fields.
    """

    problem: Any
    gradients: Any
    schema: str  # of the problem's fields
    states: tuple[str, ...] = ("final_state",)
    kept: tuple[str, ...] = ()


class Differentiable:
    """The operators `name` and `name_backward`.

    They call `forward(problem, want_final_state, backend)` and
    `backward(problem, d_out, *d_states, *kept, backend)`, where `backend` is any forced one.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        forward: Callable[..., Results],
        backward: Callable[..., Any],
    ) -> None:
        self._signature, self._forward, self._backward = signature, forward, backward
        # Counts of the problem's fields: all, and from the first on.
        self._fields = len(signature.problem._fields)
        self._tensors = signature.schema.count("Tensor")
        self.differentiable = len(signature.gradients._fields)
        self._returned, self.keeps = 1 + len(signature.states), bool(signature.kept)
        later = [f"Tensor? d_{x}" for x in signature.states]
        later += [f"Tensor {x}" for x in signature.kept]
        self.backward_operator = define_operator(
            f"{name}_backward",
            f"({signature.schema}, Tensor d_out, {', '.join(later)}, str? backend) -> Tensor[]",
            *(self._run_backward, self._fake_backward),
        )
        results = ", ".join(["Tensor"] * (1 + len(later)))
        self.forward_operator = define_operator(
            name,
            f"({signature.schema}, bool output_final_state, str? backend) -> ({results})",
            *(self._run_forward, self._fake_forward, self._differentiate, self._save),
        )
        self._shortcut = define_shortcut(
            name.title().replace("_", ""), self._run_forward, self._differentiate, self._save
        )

    def forward(self, p: Any, want_final_state: bool) -> Any:
        """The output and each final state, differentiable."""
        # Before 2.9, torch cannot compile a slice of a named tuple.
        plain = is_plain_eager(tuple(p)[: self._tensors])
        if not plain and has_shards(p):
            return on_local_shards(lambda local: self.forward(local, want_final_state), p)
        operator = self._shortcut if plain else self.forward_operator
        results = operator(*p, want_final_state, forced_backend())
        if want_final_state:
            return results[: self._returned]
        return results[0], *[None] * (self._returned - 1)

    def gradients(self, p: Any, *arguments: Any) -> Any:
        """The backward operator, with the arguments of `backward` and its named results."""
        present = iter(self.backward_operator(*p, *arguments))
        inputs = p[: self.differentiable]
        return self._signature.gradients._make(None if x is None else next(present) for x in inputs)

    def _run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        p = self._signature.problem(*arguments[:-2])
        return _filled(p, self._forward(p, *arguments[-2:]))

    def _fake_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        p = self._signature.problem(*arguments[:-2])
        return _filled(p, p.empty_results(arguments[-2]))

    def _run_backward(self, *arguments: Any) -> list[Tensor]:
        p = self._signature.problem(*arguments[: self._fields])
        return [x for x in self._backward(p, *arguments[self._fields :]) if x is not None]

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments[: self.differentiable] if x is not None]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        kept = output[self._returned :]
        ctx.save_for_backward(*inputs[: self._tensors], *kept)
        ctx.mark_non_differentiable(*kept)
        *ctx.settings, ctx.has_final_state, ctx.forced = inputs[self._tensors :]
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, d_out: Tensor | None, *d_rest: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        p = self._signature.problem(*saved[: self._tensors], *ctx.settings)
        d_out = p.empty_results(False)[0].zero_() if d_out is None else d_out
        d_states = [d if ctx.has_final_state else None for d in d_rest[: self._returned - 1]]
        gradients = self.gradients(p, d_out, *d_states, *saved[self._tensors :], ctx.forced)
        return (*gradients, *[None] * (len(p) + 2 - len(gradients)))


def _filled(p: Any, results: Results) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple([p.v.new_empty(0, dtype=p.state_dtype) if x is None else x for x in results])
