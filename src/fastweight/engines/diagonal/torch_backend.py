"""The PyTorch back end. Any device. States are held as `[..., V, K]`, as the kernels hold them."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fastweight.engines.diagonal import slots
from fastweight.engines.diagonal.problem import Gradients, Problem
from fastweight.engines.diagonal.torch_chunks import Chunks
from fastweight.engines.diagonal.torch_slabs import Slab, number_states, plan_slabs
from fastweight.engines.diagonal.torch_token import is_step, take_slot_step, take_step
from fastweight.runtime.chunks import is_stateless
from fastweight.runtime.decay import Decay
from fastweight.runtime.differentiation import Results
from fastweight.runtime.groups import Group, Groups, has_groups


def _read(p: Problem, slab: Slab, x: Tensor) -> Tensor:
    """The slab's tiles, for each query head."""
    return _for_queries(p, slab.read(x, p.state_dtype))


def _for_queries(p: Problem, tiles: Tensor) -> Tensor:
    shared = tiles.shape[2] < p.q.shape[2]
    return tiles.repeat_interleave(p.group, dim=2) if shared else tiles


def _chunks(p: Problem, slab: Slab) -> Chunks:
    bonus = None if p.bonus is None else p.bonus.to(p.state_dtype)
    return Chunks(_read(p, slab, p.k), _read(p, slab, p.g), bonus)


def _user_layout(p: Problem, states: Tensor) -> Tensor:
    """From the `[V, K]` of the working states to the user's layout, or back."""
    return states if p.state_v_first else states.mT


def _working_states(p: Problem, given: Tensor | None, group: int) -> Tensor:
    """`given` goes to the first head of each group, and the rest are zeros."""
    shape = p.sequences, p.v.shape[2] * group, p.v.shape[3], p.k.shape[3]
    states = p.v.new_zeros(shape, dtype=p.state_dtype)
    if given is not None:
        states[:, ::group] = _user_layout(p, given)
    return states


def _carry(states: Tensor, slab: Slab, total: Tensor, updates: Tensor, backwards: bool) -> Tensor:
    """Move `states` through the slab, and return those entering each chunk."""
    decay = Decay.of(total)
    entering, order = torch.empty_like(updates), range(updates.shape[1])
    for chunk in reversed(order) if backwards else order:
        owners = slab.owners[:, chunk]
        state = entering[:, chunk] = states.index_select(0, owners)
        decay.at(slice(None), chunk).apply(state, out=state)
        states.index_copy_(0, owners, state.add_(updates[:, chunk]))
    return entering


def _scan(
    p: Problem, slabs: list[Slab], states: Tensor | None, kept: Tensor | None
) -> Iterator[tuple[Slab, Chunks, Tensor, Tensor | None]]:
    """Advance any `states`, and yield each slab with its values and those entering its chunks."""
    heads = slice(None), slice(None), slice(None, None, p.group)
    for slab in slabs:
        chunks, v, entering = _chunks(p, slab), _read(p, slab, p.v), None
        if states is not None:
            updates = v[heads].mT @ (chunks.k * chunks.write)[heads]
            entering = _carry(states, slab, chunks.total[heads], updates, False)
            if kept is not None:
                kept[:, slab.kept] = entering.movedim(2, 0).to(kept.dtype)
                if not p.keeps_by_entry:  # empty entries have that number too
                    kept[:, 0] = 0
        yield slab, chunks, v, None if entering is None else _for_queries(p, entering)


def _outputs(
    chunks: Chunks, q: Tensor, scores: Tensor, v: Tensor, entering: Tensor | None
) -> Tensor:
    within = scores @ v
    return within if entering is None else within.add_((q * chunks.read) @ entering.mT)


def _through(states: Tensor | None, x: Tensor, chunks: Chunks) -> Tensor:
    """`x @ states`, which is as wide as k."""
    return torch.zeros_like(chunks.k) if states is None else x @ states


def _forward(p: Problem, want_final_state: bool, kept: Tensor | None) -> Results:
    """`kept` gets the state that enters each chunk, and starts as zeros."""
    if is_step(p) and not p.transposed and p.group == 1:  # a group of one-token sequences
        return take_step(p, want_final_state)
    (out, final), stateless = (
        p.empty_results(want_final_state),
        is_stateless(p, p.chunk, want_final_state),
    )
    states = None if stateless else _working_states(p, p.initial_state, 1)
    out.zero_()
    for slab, chunks, v, entering in _scan(p, plan_slabs(p, stateless), states, kept):
        q = _read(p, slab, p.q) * p.query_scale
        if p.transposed:
            slab.write(out, chunks.query_gradient(_through(entering, q, chunks), q @ v.mT))
        else:
            slab.write(out, _outputs(chunks, q, chunks.scores(q), v, entering))
    out = out.softmax(-1) if p.transposed else out
    return out, None if final is None or states is None else final.copy_(_user_layout(p, states))


def _kept_by(p: Problem, group: Group) -> Tensor:
    """The chunk states of the batch that a group's own stand for."""
    starts, sequences = torch.tensor(group.starts), torch.tensor(group.sequences)
    chunks = -(-group.length // p.chunk)
    firsts = sequences * chunks if p.cu_seqlens is None else starts // p.chunk + sequences
    return number_states(p, firsts[:, None] + torch.arange(chunks), sequences[:, None]).flatten()


def _forward_keeping(p: Problem, want_final_state: bool, keep: bool) -> Results:
    """The outputs, the final state if it is wanted, and with `keep` that entering each chunk."""
    kept = p.empty_chunk_states().zero_() if keep else None
    if not has_groups(p):
        return *_forward(p, want_final_state, kept), kept

    def job(group: Group, dense: Problem) -> Results:
        own = None if kept is None else dense.empty_chunk_states().zero_()
        results = _forward(dense, want_final_state, own)
        if kept is not None and own is not None:
            kept[:, _kept_by(p, group)] = own
        return results

    return *Groups(p).forward(job, want_final_state), kept


def forward(p: Problem, want_final_state: bool) -> Results:
    if is_step(p):
        return take_step(p, want_final_state)
    return _forward_keeping(p, want_final_state, keep=False)[:2]


def _backward(p: Problem, d_out: Tensor, d_final: Tensor | None, kept: Tensor | None) -> Gradients:
    """In a transposed problem, q and the cotangent trade places."""
    stateless, heads = is_stateless(p, p.chunk, d_final is not None), p.q.shape[2]
    slabs = plan_slabs(p, stateless)
    overflows = p.v.dtype == torch.float16  # a state sums many tokens
    if not stateless and (kept is None or overflows):
        kept = p.empty_chunk_states(p.state_dtype if overflows else None)
        for _ in _scan(p, slabs, _working_states(p, p.initial_state, 1), kept):
            pass
    readers, results = (d_out, p.q) if p.transposed else (p.q, d_out)
    d = [x.new_zeros(*x.shape[:2], heads, x.shape[3]) for x in (p.q, p.k, p.v, p.g)]
    d_states = None if stateless else _working_states(p, d_final, p.group)
    d_bonus = p.v.new_zeros(heads, p.k.shape[3], dtype=p.state_dtype)
    for slab in reversed(slabs):
        chunks, v, d_result = _chunks(p, slab), _read(p, slab, p.v), _read(p, slab, results)
        q = _read(p, slab, readers) * p.query_scale
        scores, d_scores = chunks.scores(q), d_result @ v.mT
        dv, dg, entering, d_leaving = scores.mT @ d_result, torch.zeros_like(q), None, None
        if kept is not None and d_states is not None:
            entering = _for_queries(p, kept[:, slab.kept].movedim(0, 2).to(q.dtype))
            d_leaving = _carry(d_states, slab, chunks.total, d_result.mT @ (q * chunks.read), True)
            dv += (chunks.k * chunks.write) @ d_leaving.mT
            dg += (entering * d_leaving).sum(-2, keepdim=True) * chunks.total.exp()

        d_read = _through(entering, d_result, chunks)
        dq = chunks.query_gradient(d_read, d_scores, q, dg).mul_(p.query_scale)
        dk = chunks.key_gradient(_through(d_leaving, v, chunks), d_scores, q, dg)
        d_own_key = d_scores.diagonal(dim1=-2, dim2=-1)[..., None] * q
        if p.bonus is not None:
            d_bonus += (d_own_key * chunks.k).sum((0, 1, 3))
            d_own_key *= p.bonus[:, None].to(q.dtype)
        if p.transposed:
            dq = _outputs(chunks, q, scores, v, entering)
        for whole, part in zip(d, (dq, dk.add_(d_own_key), dv, dg), strict=True):
            slab.write(whole, part)

    d_initial = None
    if p.initial_state is not None and d_states is not None:
        d_initial = p.empty_states(heads, p.initial_state.dtype).copy_(_user_layout(p, d_states))
    return Gradients._make([*d, d_initial, None if p.bonus is None else d_bonus.to(p.bonus.dtype)])


def backward(
    p: Problem, d_out: Tensor, d_final: Tensor | None, kept: Tensor | None = None
) -> Gradients:
    if not has_groups(p):
        return _backward(p, d_out, d_final, kept)

    def job(group: Group, dense: Problem, d_rows: Tensor, d_states: Tensor | None) -> Gradients:
        own = None if kept is None else kept[:, _kept_by(p, group)]
        return _backward(dense, d_rows, d_states, own)

    return Groups(p).backward(job, d_out, d_final)


def slots_forward(p: slots.SlotProblem, want_final_state: bool) -> Results:
    if is_step(p):
        return take_slot_step(p, want_final_state)
    return slots.forward(_forward_keeping, p, want_final_state)


slots_backward = functools.partial(slots.backward, backward)
