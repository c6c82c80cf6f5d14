"""The PyTorch back end: a loop over chunks that keeps one chunk's tiles in cache. Any device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.torch_activations import Activations, norm_backward, norm_factor
from fastweight.engines.delta.torch_chunk import Chunk
from fastweight.runtime.chunks import Visit, is_stateless, new_result, plan_visits
from fastweight.runtime.constants import CPU_CACHE_ELEMENTS
from fastweight.runtime.groups import Groups, has_groups

# Tokens in a visit. Fewer mean less arithmetic, and more calls, which a GPU pays more for.
_CPU_CHUNK, _DEVICE_CHUNK = 32, 64


class _Walk:
    """A problem cut into visits, with its gates activated, in the working dtype."""

    def __init__(self, p: Problem, has_final: bool, kind: Any = Chunk) -> None:
        """`kind` is a class with the methods of `Chunk`."""
        self.p, self.dtype, self.kind = p, p.state_dtype, kind
        batch, tokens, self.heads, value_dim = p.v.shape
        self.group = self.heads // p.k.shape[2]
        lanes, self.length = batch, _DEVICE_CHUNK
        if p.v.device.type == "cpu":
            self.length = _CPU_CHUNK
            lanes = CPU_CACHE_ELEMENTS // (self.heads * p.k.shape[3] * value_dim)
        self.is_stateless = is_stateless(p, self.length, has_final)
        if self.is_stateless and p.v.device.type == "cpu":
            lanes = CPU_CACHE_ELEMENTS // (self.heads * tokens * max(p.k.shape[3], value_dim))
        self.visits = plan_visits(batch, tokens, p.cu_seqlens, self.length, max(lanes, 1))
        self.activations = Activations(p)
        self.gate, self.beta = self.activations.gate, self.activations.beta

    def read(self, visit: Visit, x: Tensor) -> Tensor:
        """The visit's part of `[B, T, heads, ...]`, as `[sequences * heads, tokens, ...]`."""
        return visit.read(x).transpose(1, 2).to(self.dtype).flatten(0, 1)

    def write(self, visit: Visit, x: Tensor, values: Tensor) -> None:
        visit.write(x, values.unflatten(0, (-1, x.shape[2])).transpose(1, 2))

    def chunk(self, visit: Visit) -> Chunk:
        q, k = self.read(visit, self.p.q), self.read(visit, self.p.k)
        if self.p.normalize:
            q, k = q * norm_factor(q), k * norm_factor(k)
        if self.group > 1:
            q, k = (x[:, None].expand(-1, self.group, -1, -1).flatten(0, 1) for x in (q, k))
        gate, beta = self.read(visit, self.gate), self.read(visit, self.beta)
        if k.device.type == "cpu":  # four products read it, and strided rows collide in the cache
            k = k.contiguous()
        return self.kind(q, k, gate.contiguous(), beta.contiguous(), self.p.query_scale)

    def write_key_gradient(self, visit: Visit, x: Tensor, dx: Tensor, gradient: Tensor) -> None:
        """Undo what `chunk` did to q or k."""
        if self.group > 1:
            gradient = gradient.unflatten(0, (-1, self.group)).sum(1)
        if self.p.normalize:
            gradient = norm_backward(self.read(visit, x), gradient)
        self.write(visit, dx, gradient)

    def working_states(self, given: Tensor | None) -> Any:
        """A `[N, heads, K, V]` copy of a user's states, or zeros. None if it is stateless."""
        if self.is_stateless:
            return None
        shape = self.p.sequences, self.heads, self.p.k.shape[3], self.p.v.shape[3]
        states = self.p.v.new_zeros(shape, dtype=self.dtype)
        return states if given is None else states.copy_(self.user_layout(given))

    def user_layout(self, states: Tensor) -> Tensor:
        return states.mT if self.p.state_v_first else states

    def run(self, states: Tensor | None) -> Iterator[tuple[Visit, Chunk, Tensor, Any]]:
        """Yield each visit with its errors and incoming state, then advance `states` in place."""
        for visit in self.visits:
            chunk, v = self.chunk(visit), self.read(visit, self.p.v)
            if states is None:
                yield visit, chunk, chunk.errors(v, None), None
                continue
            state = visit.read_state(states)
            merged = state.flatten(0, 1)
            errors = chunk.errors(v, merged)
            yield visit, chunk, errors, merged
            chunk.advance(errors, merged)
            visit.write_state(states, state)


def _forward(p: Problem, want_final_state: bool, kind: Any) -> tuple[Tensor, Tensor | None]:
    walk = _Walk(p, want_final_state, kind)
    out, states = new_result(p.v, walk.visits), walk.working_states(p.initial_state)
    for visit, chunk, errors, state in walk.run(states):
        walk.write(visit, out, chunk.outputs(errors, state))
    return out, walk.user_layout(states).contiguous() if want_final_state else None


def forward(p: Problem, want_final_state: bool, kind: Any = Chunk) -> tuple[Tensor, Tensor | None]:
    """For batch invariance, a device takes a packed batch, in which all visits have one shape."""
    if has_groups(p):
        return Groups(p).forward(lambda _, x: _forward(x, want_final_state, kind), want_final_state)
    out, final = _forward(p.packed() if p.batch_invariant else p, want_final_state, kind)
    return out.view(p.v.shape), final


def states_at(p: Problem, positions: Tensor, owners: Tensor, dtype: torch.dtype) -> Tensor:
    """See `operator.states_at`."""
    walk = _Walk(p, has_final=True)
    incoming = [state.clone() for *_, state in walk.run(walk.working_states(p.initial_state))]
    visits = positions // walk.length + owners  # on a device, visits are entries
    if positions.is_cpu and p.cu_seqlens is not None:
        counts = -(-p.cu_seqlens.diff() // walk.length)
        within = (positions - p.cu_seqlens[owners]) // walk.length
        visits = (counts.cumsum(0) - counts)[owners] + within
    return torch.stack(incoming)[visits.clamp(max=len(incoming) - 1)].mT.to(dtype)


def _backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None, kind: Any) -> Gradients:
    """The forward pass is run again, keeping what is costly of each chunk."""
    walk = _Walk(p, d_final_state is not None, kind)
    replay = walk.run(walk.working_states(p.initial_state))
    kept = [
        (visit, chunk.kept, errors, None if state is None else state.clone())
        for visit, chunk, errors, state in replay
    ]
    dq, dk, dv = (new_result(x, walk.visits) for x in (p.q, p.k, p.v))
    dg, d_beta = (x.new_zeros(x.shape) for x in (walk.gate, walk.beta))
    d_states = walk.working_states(d_final_state)
    while kept:
        visit, tiles, errors, state = kept.pop()
        d_state: Any = None if state is None else visit.read_state(d_states)
        merged = None if state is None else d_state.flatten(0, 1)
        d = walk.chunk(visit).backward(tiles, errors, state, walk.read(visit, d_out), merged)
        if state is not None:
            visit.write_state(d_states, d_state)
        walk.write_key_gradient(visit, p.q, dq, d.q)
        walk.write_key_gradient(visit, p.k, dk, d.k)
        for whole, part in (dv, d.v), (dg, d.g), (d_beta, d.beta):
            walk.write(visit, whole, part)

    dg, d_beta, d_A_log, d_dt_bias = walk.activations.gradients(dg, d_beta)
    d_initial = None
    if p.initial_state is not None:
        d_initial = walk.user_layout(d_states).contiguous().to(p.initial_state.dtype)
    return Gradients(dq, dk, dv, dg, d_beta, d_initial, d_A_log, d_dt_bias)


def backward(
    p: Problem, d_out: Tensor, d_final_state: Tensor | None, kind: Any = Chunk
) -> Gradients:
    if has_groups(p):
        return Groups(p).backward(
            lambda _, x, do, ds: _backward(x, do, ds, kind), d_out, d_final_state
        )
    if not p.batch_invariant:
        return _backward(p, d_out, d_final_state, kind)
    d = _backward(p.packed(), d_out.flatten(0, 1)[None], d_final_state, kind)
    return Gradients._make([*(dx.view_as(x) for dx, x in zip(d[:5], p[:5], strict=True)), *d[5:]])
