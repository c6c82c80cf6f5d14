"""Gated Slot Attention as two passes of the engine, with a softmax between them.

In both, the slots are the channels that decay: s takes the place of the engine's keys.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal import normalizer
from fastweight.engines.diagonal.problem import Gradients, Problem
from fastweight.runtime.buffer import computed
from fastweight.runtime.differentiation import Results
from fastweight.runtime.unstable import softmax_gradient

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
        shared = "q", "v", "cu_seqlens", "reverse", "state_v_first", "recurrent", "batch_invariant"
        given = {name: getattr(self, name) for name in shared}
        second = Problem(**given, k=s, g=g, initial_state=self.initial_values, scale=1.0)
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
        if self.g is not None:
            return self.s, self.g
        s, dtype = self.s, self.state_dtype

        def like() -> tuple[Tensor, Tensor]:
            return s.new_empty(s.shape, dtype=dtype), s.new_empty(s.shape, dtype=dtype)

        return computed(normalizer.writes, s, self.cu_seqlens, self.reverse, dtype, like=like)

    @property
    def flops(self) -> int:
        return sum(x.flops for x in self.passes(self.s, self.s))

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


def forward(run: Callable[..., Results], p: SlotProblem, want_final_state: bool) -> Results:
    """`run` is a back end's forward pass."""
    first, second = p.passes(*p.writes())
    weights, keys, kept_keys = run(first, want_final_state, p.checkpoint_level <= _KEEPS_KEYS)
    second = second._replace(q=weights)
    out, values, kept_values = run(second, want_final_state, p.checkpoint_level <= _KEEPS_VALUES)
    return out, keys, values, weights, kept_keys, kept_values


def _sum_groups(shares: Tensor, axis: int, group: int) -> Tensor:
    """In an order that does not depend on the batch."""
    first, *others = shares.unflatten(axis, (-1, group)).unbind(axis + 1)
    wide = first.to(torch.promote_types(first.dtype, torch.float32))
    return functools.reduce(torch.add, others, wide).to(shares.dtype).contiguous()


def _summed(shares: Tensor, axis: int, group: int) -> Tensor:
    """Over each group of query heads."""
    if group == 1:
        return shares
    shape = [size // group if n == axis else size for n, size in enumerate(shares.shape)]
    return computed(_sum_groups, shares, axis, group, like=lambda: shares.new_empty(shape))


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
    write, gate = p.writes()
    first, second = p.passes(write, gate)
    kept = kept_values if p.checkpoint_level <= _KEEPS_VALUES else None
    d_weights, ds, dv, dg, d_initial_values, _ = _by_group(
        run(second._replace(q=weights), d_out, d_values, kept), first.group
    )
    d_logits = computed(softmax_gradient, d_weights, weights, -1, weights.dtype)
    del d_weights
    kept = kept_keys if p.checkpoint_level <= _KEEPS_KEYS else None
    d = _by_group(run(first, d_logits, d_keys, kept), first.group)
    ds, dg = computed(Tensor.add_, ds, d.k), computed(Tensor.add_, dg, d.g)
    if p.g is None:
        ds = computed(normalizer.gradient, p.s, p.cu_seqlens, p.reverse, (write, gate), (ds, dg))
    d_gate = None if p.g is None else dg
    return SlotGradients(d.q, d.v, dv, ds, d_gate, d.initial_state, d_initial_values)
