"""A forward and a backward operator, joined by autograd.

The forward pass saves its inputs and what it asks to keep. The backward pass recomputes the rest.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight.runtime import unstable
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import Buffer, forced_backend
from fastweight.runtime.op import Op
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


def _filled(p: Any, results: Results) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple([p[0].new_empty((0,)) if x is None else x for x in results])


def _present(p: Any, gradients: Results) -> tuple[Tensor, ...]:
    return tuple([x for x in gradients if x is not None])


class Differentiable:
    """The operators `name` and `name_backward`.

    A problem has `empty_results(want_final_state)` and the forward pass's `flops`. `gradients` is a
    named tuple for its first fields. `states` and `kept` name the results after the output.

    The engine's `jobs` are `forward(problem, want_final_state)` and
    `backward(problem, d_out, *d_states, *kept)`. `serve_backward` may plan the second instead.
    """

    def __init__(
        self,
        name: str,
        problem: Any,
        gradients: Any,
        engine: Engine,
        *,
        jobs: tuple[str, str] = ("forward", "backward"),
        states: tuple[str, ...] = ("final_state",),
        kept: tuple[str, ...] = (),
        serve_backward: Callable[..., Any] | None = None,
    ) -> None:
        self._problem, self._gradients = problem, gradients
        self._tensors = sum(x in (Tensor, Tensor | None) for x in problem.__annotations__.values())
        self.differentiable = len(gradients._fields)
        self._returned, self.keeps = 1 + len(states), bool(kept)
        self.forward_op = Op(
            name,
            problem,
            {"output_final_state": bool},
            serve=functools.partial(engine.serve, jobs[0], problem.empty_results),
            outputs=problem.empty_results,
            flops=lambda p, _: p.flops,
            returns=f"({', '.join(['Tensor'] * (self._returned + len(kept)))})",
            pack=_filled,
        )
        cotangents = {"d_out": Tensor} | {f"d_{state}": Tensor | None for state in states}
        self.backward_op = Op(
            f"{name}_backward",
            problem,
            cotangents | dict.fromkeys(kept, Tensor),
            serve=serve_backward or functools.partial(engine.serve, jobs[1], self.empty_gradients),
            outputs=self.empty_gradients,
            flops=lambda p, *_: 2 * p.flops,
            returns="Tensor[]",
            pack=_present,
        )
        self.forward_op.register_autograd(self._differentiate, self._save)
        self.backward_op.register_autograd(_refuse_gradient)
        # The dispatcher would double the host's time for a call.
        self._train = _function(name, forward=self._run_and_save, backward=self._differentiate)
        # `torch.func` takes only functions that save in a method of their own, which is slower.
        self._transformable = _function(
            name,
            forward=lambda *inputs: self.forward_op.dispatch(*inputs),
            setup_context=self._save,
            backward=functools.partial(self._differentiate, transformable=True),
        )
        self._transformable_backward = _function(
            f"{name}_backward",
            forward=lambda *inputs: tuple(self.backward_op.dispatch(*inputs)),
            setup_context=lambda *_: None,
            backward=_refuse_gradient,
        )

    def empty_gradients(self, p: Any, *_: Any) -> Any:
        inputs = p[: self.differentiable]
        return self._gradients(*[None if x is None else x.new_empty(x.shape) for x in inputs])

    def forward(self, p: Any, want_final_state: bool) -> Any:
        """The output and each final state, differentiable."""
        options = want_final_state, forced_backend(p[0])
        if isinstance(p[0], Buffer):
            inputs = [x for x in p[: self.differentiable] if x is not None]
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                like = p.empty_results(want_final_state)
                results = p[0].plan.compute(self._train, *p, *options, like=like)
            else:
                results = self.forward_op(p, *options)
        elif has_shards(p):
            return on_local_shards(lambda local: self.forward(local, want_final_state), p)
        elif not torch.compiler.is_compiling() and unstable.in_func_transform():
            results = self._transformable(*p, *options)
        else:
            results = self.forward_op(p, *options)
        if want_final_state:
            return results[: self._returned]
        return results[0], *[None] * (self._returned - 1)

    def gradients(self, p: Any, *arguments: Any, transformable: bool = False) -> Any:
        """The backward operator on tensors, with named results."""
        run = self._transformable_backward if transformable else self.backward_op.dispatch
        present = iter(run(*p, *arguments))
        inputs = p[: self.differentiable]
        return self._gradients._make(None if x is None else next(present) for x in inputs)

    def _record_training(self, *inputs: Any) -> tuple[Tensor, ...]:
        """The backward pass is compiled beside the forward pass, which shortens a cold start."""
        p, want_final_state, forced = self.forward_op.split(inputs)

        def anticipate() -> None:
            results = p.empty_results(want_final_state)
            cotangents, kept = results[: self._returned], _filled(p, results[self._returned :])
            with contextlib.suppress(ValueError, RuntimeError):  # they are the backward pass's
                self.backward_op.serve(p, *cotangents, *kept, forced)

        p[0].plan.anticipate = anticipate
        return _filled(p, self.forward_op(p, want_final_state, forced))

    def _run_and_save(self, ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = replay_by_name(*look_up(self._record_training, inputs, {}))
        self._save(ctx, inputs, outputs)
        return outputs

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        kept = output[self._returned :]
        ctx.save_for_backward(*inputs[: self._tensors], *kept)
        ctx.mark_non_differentiable(*kept)
        *ctx.options, ctx.has_final_state, ctx.forced = inputs[self._tensors :]
        ctx.set_materialize_grads(False)

    def _differentiate(
        self, ctx: Any, d_out: Tensor | None, *d_rest: Any, transformable: bool = False
    ) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        p = self._problem(*saved[: self._tensors], *ctx.options)
        d_out = p.empty_results(False)[0].zero_() if d_out is None else d_out
        d_states = [d if ctx.has_final_state else None for d in d_rest[: self._returned - 1]]
        later = d_out, *d_states, *saved[self._tensors :], ctx.forced
        gradients = self.gradients(p, *later, transformable=transformable)
        return (*gradients, *[None] * (len(p) + 2 - len(gradients)))
