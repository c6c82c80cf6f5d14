"""The Triton back end: which kernels run, and in which order."""

import functools

from torch import Tensor

from fastweight.engines.diagonal import config, slots
from fastweight.engines.diagonal.call import Call
from fastweight.engines.diagonal.problem import MAX_KEY_DIM, Gradients, Problem
from fastweight.engines.diagonal.slots import SlotGradients, SlotProblem
from fastweight.runtime.backends import Declined, require_width
from fastweight.runtime.buffer import computed
from fastweight.runtime.differentiation import Results
from fastweight.runtime.plan import Plan
from fastweight.tiles.strided import strided


def _walks(p: Problem) -> bool:
    tokens = p.v.shape[0] * p.v.shape[1]
    return p.recurrent and not p.batch_invariant and config.is_short(tokens, p.sequences)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> Results:
    """The outputs, and the final state if it is wanted."""
    require_width(p.q, MAX_KEY_DIM)
    call, (out, final), walks = Call(plan, p), p.empty_results(want_final_state), _walks(p)
    fuses = call.can_fuse and not (walks or p.batch_invariant) and call.fills_the_gpu

    def by_chunks() -> None:
        call.scan(call.prepare(call.q), initial=p.initial_state, final=final, out=out)

    plan.record(by_chunks, when=not (walks or fuses))
    plan.record(call.walk, out, final, when=walks)
    if call.can_fuse:
        plan.record(call.fused, out, final, when=fuses)
    return out, final


def backward(
    plan: Plan,
    p: Problem,
    d_out: Tensor,
    d_final: Tensor | None,
    states: Tensor | None = None,
    slotted: bool = False,
) -> Gradients:
    """All gradients. `states` are those that enter each chunk, if the forward pass kept them."""
    require_width(p.k, MAX_KEY_DIM)
    call, heads = Call(plan, p, slotted), p.q.shape[2]
    dq, dk, dv, dg = (x.new_empty((*p.q.shape[:3], x.shape[3])) for x in (p.q, p.k, p.v, p.g))
    # In a transposed problem q and the cotangent trade places, and dq is a scan's output.
    readers, results = (strided(d_out), call.q) if p.transposed else (call.q, strided(d_out))
    prepared, scanned = call.prepare(readers, backward=True), dq if p.transposed else None
    if states is None:
        states = call.new_chunk_states(p.v.shape[2])
        call.scan(prepared, initial=p.initial_state, out=scanned, states=states)
    elif p.transposed:
        call.scan(prepared, initial=p.initial_state, out=scanned)
    d_states, d_initial = call.new_chunk_states(heads), None
    if p.initial_state is not None:
        d_initial = p.empty_states(heads, p.initial_state.dtype)
    call.scan(
        prepared, initial=d_final, final=d_initial, out=dv, states=d_states, cotangent=results
    )
    d_bonus = call.gradients(
        q=readers,
        d_out=results,
        carries=prepared.carries,
        states=states,
        d_states=d_states,
        dq=None if p.transposed else strided(dq),
        dk=strided(dk),
        dg=strided(dg),
    )
    return Gradients(dq, dk, dv, dg, d_initial, d_bonus)


def _require_slots(p: SlotProblem) -> None:
    if (count := p.s.shape[3]) > MAX_KEY_DIM:
        raise Declined(f"s: expected at most {MAX_KEY_DIM} slots on the {{}} back end, got {count}")


def _slot_pass(plan: Plan, p: Problem, want_final_state: bool, keep: bool) -> Results:
    call, (out, final) = Call(plan, p, slotted=True), p.empty_results(want_final_state)
    kept = p.empty_chunk_states() if keep else None
    if kept is not None and p.cu_seqlens is not None:  # some chunks are empty, and must not vary
        kept = computed(Tensor.zero_, kept)
    if p.transposed:
        states = call.new_chunk_states(p.v.shape[2]) if kept is None else kept
        prepared = call.prepare(None)
        call.scan(prepared, initial=p.initial_state, final=final, states=states)
        out = call.read_transposed(prepared.carries, states, out)
    else:
        call.scan(call.prepare(call.q), initial=p.initial_state, final=final, out=out, states=kept)
    return out, final, kept


def _walk_slots(plan: Plan, p: SlotProblem, want_final_state: bool) -> Results:
    """The softmax is inside the second pass, and no states are kept."""
    first, second = p.passes(*p.writes())
    (weights, keys), (out, values) = (x.empty_results(want_final_state) for x in (first, second))
    call = Call(plan, first)
    logits = call.new_logits()
    call.walk(None, keys, logits)
    Call(plan, second._replace(q=weights)).walk(out, values, logits)
    return out, keys, values, weights, None, None


def slots_forward(plan: Plan, p: SlotProblem, want_final_state: bool) -> Results:
    _require_slots(p)
    walks, one_pass = _walks(p.passes(p.s, p.s)[0]), functools.partial(_slot_pass, plan)
    by_chunks = plan.record(slots.forward, one_pass, p, want_final_state, when=not walks)
    walked = plan.record(_walk_slots, plan, p, want_final_state, when=walks)
    return walked if walks else by_chunks


def slots_backward(plan: Plan, p: SlotProblem, *arguments: Tensor) -> SlotGradients:
    _require_slots(p)
    return slots.backward(functools.partial(backward, plan, slotted=True), p, *arguments)
