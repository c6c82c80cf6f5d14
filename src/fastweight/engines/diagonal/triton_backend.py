"""The Triton back end: which kernels run, in which order, and when their buffers live."""

import functools

from torch import Tensor

from fastweight.engines.diagonal import config, slots
from fastweight.engines.diagonal.call import Call
from fastweight.engines.diagonal.problem import Gradients, Problem
from fastweight.engines.diagonal.slots import SlotGradients, SlotProblem
from fastweight.runtime.differentiation import Results
from fastweight.runtime.rehearsal import Stage, rehearsed
from fastweight.tiles.strided import as_strided

_WALK, _FUSED = 1, 2  # schedules of a forward pass. The first is by chunks, in several kernels


def _walks(stage: Stage, p: Problem) -> bool:
    if stage.schedule is not None:
        return stage.schedule == _WALK
    tokens = p.v.shape[0] * p.v.shape[1]
    return p.recurrent and not p.batch_invariant and config.is_short(tokens, p.sequences)


def _fuses(stage: Stage, p: Problem, call: Call) -> bool:
    if stage.schedule is not None:
        return call.can_fuse and stage.schedule == _FUSED
    return call.can_fuse and not p.batch_invariant and call.fills_the_gpu


def _slot_pass(stage: Stage, p: Problem, want_final_state: bool, keep: bool) -> Results:
    call, (out, final), kept = Call(stage, p, slotted=True), p.empty_results(want_final_state), None
    if keep:  # a packed batch has empty slots, and results must not vary
        kept = p.empty_chunk_states() if p.cu_seqlens is None else p.empty_chunk_states().zero_()
    if p.transposed:
        states = call.new_chunk_states(p.v.shape[2]) if kept is None else kept
        prepared = call.prepare(None)
        call.scan(prepared, p.initial_state, final, None, states)
        out = call.read_transposed(prepared.carries, states, out)
    else:
        call.scan(call.prepare(call.q), p.initial_state, final, out, kept)
    return out, final, kept


def _backward(
    stage: Stage,
    p: Problem,
    d_out: Tensor,
    d_final: Tensor | None,
    states: Tensor | None = None,
    slotted: bool = False,
) -> Gradients:
    """Buffers are made late and dropped early: that order sets the peak memory."""
    call, heads = Call(stage, p, slotted), p.q.shape[2]

    def new_gradient(x: Tensor) -> Tensor:
        return x.new_empty((*p.q.shape[:3], x.shape[3]))

    # In a transposed problem q and the cotangent trade places, and dq is a scan's output.
    readers, results = call.q, as_strided(d_out)
    if p.transposed:
        readers, results = results, readers
    prepared = call.prepare(readers, backward=True)
    dq = new_gradient(p.q) if p.transposed else None
    if states is None:
        states = call.new_chunk_states(p.v.shape[2])
        call.scan(prepared, p.initial_state, None, dq, states)
    elif dq is not None:
        call.scan(prepared, p.initial_state, None, dq, None)
    dv, d_states, d_initial = new_gradient(p.v), call.new_chunk_states(heads), None
    if p.initial_state is not None:
        d_initial = p.empty_states(heads, p.initial_state.dtype)
    call.scan(prepared, d_final, d_initial, dv, d_states, cotangent=results)
    carries = prepared.carries
    del prepared

    dq, dk, dg = new_gradient(p.q) if dq is None else dq, new_gradient(p.k), new_gradient(p.g)
    d_bonus = call.gradients(
        readers, results, carries, states, d_states, None if p.transposed else dq, dk, dg
    )
    return Gradients(dq, dk, dv, dg, d_initial, d_bonus)


backward = rehearsed(schedules=1)(_backward)


@rehearsed(schedules=3)
def forward(stage: Stage, p: Problem, want_final_state: bool) -> Results:
    """The outputs, and the final state if it is wanted."""
    call, (out, final) = Call(stage, p), p.empty_results(want_final_state)
    if _walks(stage, p):
        call.walk(out, final)
    elif _fuses(stage, p, call):
        call.fused(out, final)
    else:
        call.scan(call.prepare(call.q), p.initial_state, final, out, None)
    return out, final


@rehearsed(schedules=2)
def slots_forward(stage: Stage, p: SlotProblem, want_final_state: bool) -> Results:
    """A walk has the softmax inside its second pass, and keeps no states."""
    if not _walks(stage, p.passes(p.s, p.s)[0]):
        return slots.forward(functools.partial(_slot_pass, stage), p, want_final_state)
    first, second = p.passes(*p.writes())
    (weights, keys), (out, values) = (x.empty_results(want_final_state) for x in (first, second))
    call = Call(stage, first)
    logits = call.new_logits()
    call.walk(None, keys, *logits)
    Call(stage, second._replace(q=weights)).walk(out, values, *logits)
    return out, keys, values, weights, None, None


@rehearsed(schedules=1)
def slots_backward(stage: Stage, p: SlotProblem, *arguments: Tensor) -> SlotGradients:
    return slots.backward(functools.partial(_backward, stage, slotted=True), p, *arguments)
