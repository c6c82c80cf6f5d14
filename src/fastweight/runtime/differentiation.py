"""A forward and a backward operator, joined by autograd.

The forward pass saves its inputs and what it asks to keep. The backward pass recomputes the rest.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastweight.runtime import unstable
from fastweight.runtime.buffer import Buffer, forced_backend, nothing
from fastweight.runtime.op import LIBRARY, Op, Server
from fastweight.runtime.plan import look_up, replay_by_name
from fastweight.runtime.sharding import has_shards, on_local_shards

Results = tuple[Any, ...]  # the output, the final states, and what is kept. An absent one is None


def _refuse_gradient(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("fastweight operators have no second derivatives")


def _function(name: str, **methods: Any) -> Any:
    """The `apply` of an `autograd.Function`."""
    fields: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    fields["generate_vmap_rule"] = "setup_context" in methods
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), fields)
    return function.apply


def _transformable(op: Op, save: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """`torch.func` takes only functions that save in a method of their own, which is slower."""

    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(op(*op.split(inputs)))

    return _function(op.name, forward=forward, setup_context=save, backward=backward)


@dataclass(eq=False)
class Differentiable:
    """The operators `name` and `name_backward`.

    A problem has `empty_results(want_final_state)`, and the forward pass's `flops`. The engine's
    jobs are `forward(problem, want_final_state)` and `backward(problem, d_out, *d_states, *kept)`.
    """

    name: str
    problem: Any
    gradient_fields: Any  # a named tuple for the problem's first fields
    engine: Server
    prefix: str = ""  # of the jobs' names
    states: tuple[str, ...] = ("final_state",)  # the results after the output
    kept: tuple[str, ...] = ()  # and after those
    empty_results: Any = None  # in place of the problem's

    def __post_init__(self) -> None:
        kinds, self._returned = self.problem.__annotations__.values(), 1 + len(self.states)
        self._tensors = sum(kind in (Tensor, Tensor | None) for kind in kinds)
        self.differentiable = len(self.gradient_fields._fields)
        self.empty_results = self.empty_results or self.problem.empty_results
        op = functools.partial(Op, problem=self.problem, engine=self.engine)
        self.forward_op = op(
            self.name,
            others={"output_final_state": bool},
            job=f"{self.prefix}forward",
            flops=lambda p, _: p.flops,
            outputs=self.empty_results,
            returns=f"({', '.join(['Tensor'] * (self._returned + len(self.kept)))})",
        )
        cotangents = {"d_out": Tensor} | {f"d_{state}": Tensor | None for state in self.states}
        self.backward_op = op(
            f"{self.name}_backward",
            others=cotangents | dict.fromkeys(self.kept, Tensor),
            job=f"{self.prefix}backward",
            flops=lambda p, *_: 2 * p.flops,
            outputs=self.empty_gradients,
            returns="Tensor[]",
        )
        register = functools.partial(torch.library.register_autograd, lib=LIBRARY)
        register(self.forward_op.operator, self._differentiate, setup_context=self._save_dispatched)
        register(self.backward_op.operator, _refuse_gradient)
        # The dispatcher would double the host's time for a call.
        self._train = _function(self.name, forward=self._run_and_save, backward=self._differentiate)
        backward = _transformable(self.backward_op, nothing, _refuse_gradient)
        differentiate = functools.partial(self._differentiate, run=backward)
        self._transformed = _transformable(self.forward_op, self._save, differentiate)

    def empty_gradients(self, p: Any, *_: Any) -> Any:
        inputs = p[: self.differentiable]
        return self.gradient_fields(*[None if x is None else x.new_empty(x.shape) for x in inputs])

    def forward(self, p: Any, want_final_state: bool) -> Any:
        """The output and each final state, differentiable."""
        options = want_final_state, forced_backend(p[0])
        if isinstance(p[0], Buffer):
            inputs = [x for x in p[: self.differentiable] if x is not None]
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                like = self.empty_results(p, want_final_state)
                results = p[0].plan.compute(self._train, *p, *options, like=like)
            else:
                results = self.forward_op(p, *options)
        elif has_shards(p):
            return on_local_shards(lambda local: self.forward(local, want_final_state), p)
        elif not torch.compiler.is_compiling() and unstable.in_func_transform():
            results = self._transformed(*p, *options)
        else:
            results = self.forward_op(p, *options)
        if want_final_state:
            return results[: self._returned]
        return results[0], *[None] * (self._returned - 1)

    def gradients(self, p: Any, *arguments: Any, run: Any = None) -> Any:
        """The backward operator on tensors, or `run` in its stead, with named results."""
        present = iter(run(*p, *arguments) if run else self.backward_op(p, *arguments))
        inputs = p[: self.differentiable]
        return self.gradient_fields._make(None if x is None else next(present) for x in inputs)

    def _record_training(self, *inputs: Any) -> tuple[Tensor, ...]:
        """The backward pass is compiled beside the forward pass, which shortens a cold start."""
        p, want_final_state, forced = self.forward_op.split(inputs)

        def anticipate() -> None:
            results = self.empty_results(p, want_final_state)
            kept = self.forward_op.packed(p[0], results[self._returned :])
            with contextlib.suppress(ValueError, RuntimeError):  # they are the backward pass's
                self.backward_op.serve(p, *results[: self._returned], *kept, forced)

        p[0].plan.anticipate = anticipate
        return self.forward_op.packed(p[0], self.forward_op(p, want_final_state, forced))

    def _run_and_save(self, ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = replay_by_name(*look_up(self._record_training, inputs, {}))
        self._save(ctx, inputs, outputs)
        return outputs

    def _save_dispatched(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        self._save(ctx, self.forward_op.from_schema(inputs), output)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = output[self._returned :] if self.kept else ()
        ctx.save_for_backward(*inputs[: self._tensors], *kept)
        ctx.mark_non_differentiable(*kept)
        *ctx.options, ctx.has_final_state, ctx.forced = inputs[self._tensors :]
        ctx.set_materialize_grads(False)

    def saved(self, ctx: Any) -> tuple[Any, tuple[Tensor, ...]]:
        """The problem of an autograd node, and what it has kept."""
        tensors = ctx.saved_tensors
        return self.problem(*tensors[: self._tensors], *ctx.options), tensors[self._tensors :]

    def _differentiate(self, ctx: Any, d_out: Any, *d_rest: Any, run: Any = None) -> Results:
        p, kept = self.saved(ctx)
        d_out = p.empty_results(False)[0].zero_() if d_out is None else d_out
        d_states = [d if ctx.has_final_state else None for d in d_rest[: self._returned - 1]]
        gradients = self.gradients(p, d_out, *d_states, *kept, ctx.forced, run=run)
        return (*gradients, *[None] * (len(p) + 2 - len(gradients)))
