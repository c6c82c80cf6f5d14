"""The mixer: the convolution's, the rule's and the norm's launches in one plan.

The backward pass keeps the rule's output, and convolves again.
"""

import functools
from typing import Any

from torch import Tensor

from fastweight.engines.conv.operator import CONVOLUTION
from fastweight.engines.delta.operator import TRAINING
from fastweight.engines.mixer.problem import Gradients, Problem
from fastweight.engines.norm.operator import GATED_NORM
from fastweight.engines.step.operator import chunked_form, walk_or_chunk
from fastweight.runtime.differentiation import Differentiable


def _forward(p: Any, want_final_state: bool, forced: str | None) -> tuple[Any, ...]:
    convolved, conv_state = CONVOLUTION.forward_op.serve(p.convolution(), want_final_state, forced)
    rule, settings = p.rule(convolved), p.qkv.plan.settings
    # The recurrent form takes long sequences by chunks itself, but not under batch invariance.
    invariant = settings.default_invariance() if p.batch_invariant is None else p.batch_invariant
    requested = forced or settings.default_backend()
    has_no_kernels = p.qkv.device.type == "cpu" and requested in ("auto", "torch")
    is_slow_walk = has_no_kernels and p.z.shape[0] * p.z.shape[1] > rule.sequences
    by_chunks = (TRAINING if p.keeps_states else chunked_form(rule)).forward_op.serve
    if invariant or is_slow_walk:
        o, recurrent_state, *kept = by_chunks(rule, want_final_state, forced)
    else:
        o, recurrent_state, *kept = walk_or_chunk(rule, want_final_state, forced, by_chunks)
    (y,) = GATED_NORM.forward_op.serve(p.norm(o), False, forced)
    if not kept:
        kept = [rule.empty_kept_states(0.0) if p.keeps_states else None]
    return y, conv_state, recurrent_state, o, *kept


def _backward(
    p: Problem,
    d_out: Tensor,
    d_conv_state: Tensor | None,
    d_recurrent_state: Tensor | None,
    o: Tensor,
    kept_states: Tensor,
    forced: str | None,
) -> Gradients:
    d_norm = GATED_NORM.backward_op.serve(p.norm(o), d_out, forced)
    convolved, _ = CONVOLUTION.forward_op.serve(p.convolution(), False, forced)
    rule = p.rule(convolved)
    form, kept = (TRAINING, [kept_states]) if p.keeps_states else (chunked_form(rule), [])
    d_rule = form.backward_op.serve(rule, d_norm.x, d_recurrent_state, *kept, forced)
    runs = tuple(d.reshape((*d.shape[:2], d.shape[2] * d.shape[3])) for d in d_rule[:3])
    d_conv = CONVOLUTION.backward_op.serve(p.convolution(), runs, d_conv_state, forced)
    return Gradients(
        qkv=d_conv.x,
        z=d_norm.gate,
        a=d_rule.g,
        b=d_rule.beta,
        conv_weight=d_conv.weight,
        conv_bias=d_conv.bias,
        A_log=d_rule.A_log,
        dt_bias=d_rule.dt_bias,
        norm_weight=d_norm.weight,
        conv_state=d_conv.initial_state,
        recurrent_state=d_rule.initial_state,
    )


class _Composed:
    def serve(self, job: str, outputs: Any, p: Any, *others: Any, forced: str | None) -> Any:
        """The first operator that has to compile does so for all three, side by side."""
        jobs: dict[str, Any] = {"forward": _forward, "backward": _backward}
        plan, record = p.qkv.plan, functools.partial(jobs[job], p, *others, forced)
        if not plan.skips:
            following = [record, plan.anticipate] if plan.anticipate else [record]
            plan.anticipate = lambda: [call() for call in following]
        return record()


MIXER = Differentiable(
    "gated_delta_mixer",
    Problem,
    Gradients,
    _Composed(),
    states=("final_conv_state", "final_recurrent_state"),
    kept=("o", "kept_states"),
)
