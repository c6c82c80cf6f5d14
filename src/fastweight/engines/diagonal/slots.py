"""Gated Slot Attention as two passes of the engine, with a softmax between them.

In both, the slots are the channels that decay: s takes the place of the engine's keys.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal.normalizer import Normalizer
from fastweight.engines.diagonal.problem import SETTINGS, Gradients, Problem
from fastweight.runtime.differentiation import Results, Signature

# The highest checkpoint levels at which the two passes keep the state that enters each chunk.
_KEEPS_KEYS, _KEEPS_VALUES = 1, 0


class SlotProblem(NamedTuple):
    """Checked arguments. The first seven are differentiable, in the order of `SlotGradients`."""

    q: Tensor  # [B, T, HQ, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, H, V]
    s: Tensor  # [B, T, H, M]
    g: Tensor | None = None
    initial_keys: Tensor | None = None
    initial_values: Tensor | None = None
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    reverse: bool = False
    state_v_first: bool = False
    recurrent: bool = False
    batch_invariant: bool | None = None
    checkpoint_level: int = 2

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.v.dtype, torch.float32)

    def passes(self, s: Tensor, g: Tensor) -> tuple[Problem, Problem]:
        """The second lacks its queries, the softmax's result, and has the first's instead."""
        second = Problem(
            *(self.q, s, self.v, g, self.initial_values, None, self.cu_seqlens, 1.0),
            *(self.reverse, self.state_v_first, self.recurrent, self.batch_invariant),
        )
        first = second._replace(
            v=self.k,
            initial_state=self.initial_keys,
            scale=self.scale,
            state_v_first=not self.state_v_first,
            transposed=True,
        )
        return first, second

    def writes(self) -> tuple[Tensor, Tensor]:
        """s and g, as the passes take them."""
        return self.normalizer().writes() if self.g is None else (self.s, self.g)

    def normalizer(self) -> Normalizer:
        return Normalizer(self.s, self.cu_seqlens, self.reverse, self.state_dtype)

    def empty_results(self, want_final_state: bool) -> Results:
        first, second = self.passes(self.s, self.s)
        (weights, keys), (out, values) = (
            x.empty_results(want_final_state) for x in (first, second)
        )
        kept_keys = first.empty_chunk_states() if self.checkpoint_level <= _KEEPS_KEYS else None
        kept_values = (
            second.empty_chunk_states() if self.checkpoint_level <= _KEEPS_VALUES else None
        )
        return out, keys, values, weights, kept_keys, kept_values


class SlotGradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    s: Tensor
    g: Tensor | None
    initial_keys: Tensor | None
    initial_values: Tensor | None


SIGNATURE = Signature(
    SlotProblem,
    SlotGradients,
    "Tensor q, Tensor k, Tensor v, Tensor s, Tensor? g, Tensor? initial_keys, "
    f"Tensor? initial_values, {SETTINGS}, int checkpoint_level",
    states=("final_keys", "final_values"),
    kept=("weights", "chunk_keys", "chunk_values"),
)


def forward(run: Callable[..., Results], p: SlotProblem, want_final_state: bool) -> Results:
    """`run` is a back end's forward pass."""
    first, second = p.passes(*p.writes())
    weights, keys, kept_keys = run(first, want_final_state, p.checkpoint_level <= _KEEPS_KEYS)
    second = second._replace(q=weights)
    out, values, kept_values = run(second, want_final_state, p.checkpoint_level <= _KEEPS_VALUES)
    return out, keys, values, weights, kept_keys, kept_values


def _summed(shares: Tensor, axis: int, group: int) -> Tensor:
    """Over each group of query heads, in an order that does not depend on the batch."""
    if group == 1:
        return shares
    first, *others = shares.unflatten(axis, (-1, group)).unbind(axis + 1)
    wide = first.to(torch.promote_types(first.dtype, torch.float32))
    return functools.reduce(torch.add, others, wide).to(shares.dtype).contiguous()


def _by_group(d: Gradients, group: int) -> Gradients:
    dk, dv, dg = (_summed(x, 2, group) for x in (d.k, d.v, d.g))
    d_initial = None if d.initial_state is None else _summed(d.initial_state, 1, group)
    return Gradients(d.q, dk, dv, dg, d_initial, None)


def backward(
    run: Callable[..., Gradients],
    p: SlotProblem,
    d_out: Tensor,
    d_keys: Tensor | None,
    d_values: Tensor | None,
    weights: Tensor,
    kept_keys: Tensor,
    kept_values: Tensor,
) -> SlotGradients:
    """`run` is a back end's backward pass."""
    normalizer = p.normalizer() if p.g is None else None
    first, second = p.passes(*(normalizer or p).writes())
    kept = kept_values if p.checkpoint_level <= _KEEPS_VALUES else None
    d_weights, ds, dv, dg, d_initial_values, _ = _by_group(
        run(second._replace(q=weights), d_out, d_values, kept), first.group
    )
    d_logits = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
    del d_weights
    kept = kept_keys if p.checkpoint_level <= _KEEPS_KEYS else None
    d = _by_group(run(first, d_logits, d_keys, kept), first.group)
    ds, dg = ds.add_(d.k), dg.add_(d.g)
    if normalizer:
        ds = normalizer.gradient(ds, dg)
    d_gate = None if normalizer else dg
    return SlotGradients(d.q, d.v, dv, ds, d_gate, d.initial_state, d_initial_values)
