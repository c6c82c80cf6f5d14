"""The Triton back end: a method for each launch, and then which of them run."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.diagonal import config, slots
from fastweight.engines.diagonal.kernels.gradients import decay_gradients
from fastweight.engines.diagonal.kernels.prepare import prepare_decays
from fastweight.engines.diagonal.kernels.scans import scan_decays, scan_maps
from fastweight.engines.diagonal.kernels.transposed import read_transposed
from fastweight.engines.diagonal.kernels.walk import walk_decays
from fastweight.engines.diagonal.kernels.workspace import Prepared
from fastweight.engines.diagonal.problem import MAX_KEY_DIM, Gradients, Problem
from fastweight.engines.diagonal.slots import SlotGradients, SlotProblem
from fastweight.runtime.backends import Declined, require_width
from fastweight.runtime.buffer import computed
from fastweight.runtime.chunks import averages_at_most, count_chunk_states
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.differentiation import Results
from fastweight.runtime.plan import Plan
from fastweight.tiles.laps import Places
from fastweight.tiles.posts import Batch, new_posts, posts_at_cuts
from fastweight.tiles.strided import STATE_ROWS, Strided, strided
from fastweight.tiles.workspaces import ChunkStates, chunk_states

_MOST_WALKED = 8  # tokens in an average sequence
_MOST_DESCRIBED = 2**23  # programs with 256 bytes of descriptors, which Triton addresses in 32 bits


def _sum_shares(bonus: Tensor, shares: Tensor) -> Tensor:
    return shares[..., : bonus.shape[1]].sum(0).to(bonus.dtype)


def _ends(initial: Tensor | None, final: Tensor | None) -> dict[str, Any]:
    return {"initial": strided(initial, STATE_ROWS), "final": strided(final, STATE_ROWS)}


class Call:
    """The Hopper back end replaces `fuse`, `launch_prepare` and `launch_gradients`."""

    def __init__(self, plan: Plan, p: Problem, slotted: bool = False) -> None:
        self.plan, self.p, self._heads = plan, p, p.q.shape[2]
        self.q, self.v = strided(p.q), strided(p.v)
        self._bonus = None if p.bonus is None else p.bonus.contiguous()
        self._batch = Batch(p.sequences, p.v.shape[0], p.v.shape[1], p.chunk)
        self.places = Places(p, p.chunk, self._heads)
        self.is_fused: Tensor | None = None  # on the device: whether `fuse` took the batch
        # What every kernel but the scans takes.
        self.shared = {"k": strided(p.k), "g": strided(p.g), "sequences": self.places.sequences}
        self.shared["scale"] = p.query_scale
        self.layer = layer = config.Layer(
            query_heads=self._heads,
            group=p.group,
            key_dim=p.k.shape[3],
            value_dim=p.v.shape[3],
            exclusive=p.bonus is not None,
            reverse=p.reverse,
            state_v_first=p.state_v_first,
        )
        self._variants = config.choose_variants(layer, p.v.dtype, slotted, target_of(p.v.device))

    def _new_rows(self, width: int) -> Tensor:
        """For each query head and token."""
        return self.p.v.new_empty((self._heads, self._batch.rows * self._batch.tokens or 1, width))

    def _value_blocks(self, variant: Variant) -> int:
        return -(-self.p.v.shape[3] // variant.config.value_block)

    def _slices(self) -> int:
        """The programs of a chunk, in kernels that take some of its key channels."""
        c = self._variants.mild_gradients.config
        return int(self._heads * -(-c.key_dim // c.key_slice))

    def new_chunk_states(self, heads: int, has_ends: bool) -> ChunkStates:
        p, is_by_entry = self.p, has_ends or self.p.cu_seqlens is None
        number = count_chunk_states(p.entries, p.v.shape[1], p.chunk, is_by_entry)
        data = p.v.new_empty((heads, number or 1, p.v.shape[3], p.k.shape[3]))
        return chunk_states(data, is_by_entry)

    def entering_states(self, kept: Tensor | None) -> ChunkStates:
        if kept is None:
            return self.new_chunk_states(self.p.v.shape[2], self.p.initial_state is not None)
        return chunk_states(kept, self.p.keeps_by_entry)

    def prepare(self, readers: Strided | None, backward: bool = False) -> Prepared:
        variant, heads = self._variants.prepare, self._heads
        chunk, width = variant.config.chunk, variant.config.key_block
        splits = backward and self.p.v.dtype == torch.bfloat16
        prepared = Prepared(
            queries=self._new_rows(width) if readers else None,
            keys=self._new_rows(width),
            scores=self._new_rows(chunk) if readers else None,
            residuals=self._new_rows(chunk) if splits else None,
            carries=self.p.v.new_empty((heads, self.p.entries or 1, width), dtype=torch.float32),
        )
        own = {"q": readers, "bonus": self._bonus, "prepared": prepared}
        self.launch_prepare(heads, self.shared | own)
        return prepared

    def launch_prepare(self, programs: int, arguments: dict[str, Any]) -> None:
        self.places.launch(self.plan, prepare_decays, self._variants.prepare, programs, arguments)

    def scan(
        self,
        prepared: Prepared,
        *,
        initial: Tensor | None,
        final: Tensor | None = None,
        out: Tensor | None = None,
        states: ChunkStates | None = None,
        cotangent: Strided | None = None,
    ) -> None:
        """With a `cotangent`, of the state's gradient."""
        p, variant = self.p, self._variants.cotangent_scan if cotangent else self._variants.scan
        c, programs = variant.config, self._heads * self._value_blocks(variant)
        may_cut, multiprocessors = not p.batch_invariant, multiprocessors_of(p.v.device)
        spacing = config.space_scan(c, self._batch, programs, may_cut, multiprocessors)
        posts, cuts = posts_at_cuts(self._batch, spacing)
        shape = cuts, programs, c.value_block + 1, c.key_block
        shared: dict[str, Any] = {
            "v": cotangent or self.v,
            "sequences": self.places.sequences,
            "prepared": prepared if cotangent else prepared._replace(residuals=None),
            "maps": p.v.new_empty(shape, dtype=torch.float32),
        }
        self.plan.launch(scan_maps, variant, (cuts * programs, 1), shared, posts=posts)
        posts, number = new_posts(self._batch, spacing)
        results = _ends(initial, final) | {"out": strided(out), "states": states}
        grid = (number + self.places.of_sequences) * programs, 1
        if c.tma and grid[0] > _MOST_DESCRIBED:
            expected = f"at most {_MOST_DESCRIBED} blocks of states, got {grid[0]}"
            raise Declined(f"v: on the {{}} back end, expected {expected}")
        results |= {"posts": posts, "is_fused": self.is_fused}
        self.plan.launch(scan_decays, variant, grid, shared, results)

    def whole_pass(self, out: Tensor | None, final: Tensor | None) -> dict[str, Any]:
        own = {"q": self.q, "v": self.v, "bonus": self._bonus, "out": strided(out)}
        return self.shared | own | _ends(self.p.initial_state, final)

    def fuse(self, out: Tensor, final: Tensor | None, allowed: bool) -> bool:
        """Whether one kernel is sure to have taken the whole forward pass."""
        return False

    def read_transposed(self, carries: Tensor, states: ChunkStates, out: Tensor) -> Tensor:
        """The softmax's result, which may be `out`."""
        variant, c = self._variants.transposed, self._variants.transposed.config
        own = {"q": self.q, "v": self.v, "carries": carries, "states": states, "out": strided(out)}
        self.places.launch(self.plan, read_transposed, variant, self._slices(), self.shared, own)
        return out if c.key_dim <= c.key_slice else computed(Tensor.softmax, out, -1)

    def gradients(self, **own: Any) -> Tensor | None:
        """Launch `decay_gradients` with these arguments too. Returns the gradient of the bonus."""
        own |= self.shared | {"v": self.v, "bonus": self._bonus}
        if self._bonus is not None:
            width = self._variants.mild_gradients.config.key_block
            shape = self.places.of_chunks, self._heads, width
            own["bonus_shares"] = self._bonus.new_full(shape, 0, dtype=torch.float32)
        self.launch_gradients(self._slices(), own)
        if self._bonus is None:
            return None
        return computed(_sum_shares, self._bonus, own["bonus_shares"])

    def launch_gradients(self, programs: int, arguments: dict[str, Any]) -> None:
        for variant in self._variants.mild_gradients, self._variants.hard_gradients:
            self.places.launch(self.plan, decay_gradients, variant, programs, arguments)

    def new_logits(self) -> Tensor:
        """Room for a transposed walk's result, in a part for each block of value channels."""
        walk = self._variants.walk
        shape = *self.p.q.shape[:3], self._value_blocks(walk), walk.config.key_block
        return self.p.v.new_empty(shape, dtype=torch.float32)

    def walk(self, out: Tensor | None, final: Tensor | None, logits: Tensor | None = None) -> None:
        variant = config.with_parts(self._variants.walk, 1 if logits is None else logits.shape[3])
        grid = self.p.sequences * self._heads * self._value_blocks(variant), 1
        self.plan.launch(walk_decays, variant, grid, self.whole_pass(out, final), logits=logits)


def _walks(p: Problem) -> bool:
    return p.recurrent and not p.batch_invariant and averages_at_most(p, _MOST_WALKED)


def forward(plan: Plan, p: Problem, want_final_state: bool, kind: type[Call] = Call) -> Results:
    """The outputs, and the final state if it is wanted."""
    require_width(p.q, MAX_KEY_DIM)
    call, (out, final), walks = kind(plan, p), p.empty_results(want_final_state), _walks(p)
    fuses = call.fuse(out, final, allowed=not (walks or p.batch_invariant))

    def by_chunks() -> None:
        call.scan(call.prepare(call.q), initial=p.initial_state, final=final, out=out)

    plan.record(by_chunks, when=not (walks or fuses))
    plan.record(call.walk, out, final, when=walks)
    return out, final


def backward(
    plan: Plan,
    p: Problem,
    d_out: Tensor,
    d_final: Tensor | None,
    kept: Tensor | None = None,
    slotted: bool = False,
    kind: type[Call] = Call,
) -> Gradients:
    """All gradients. `kept` are the states that enter each chunk, if the forward pass kept them."""
    require_width(p.k, MAX_KEY_DIM)
    call, heads = kind(plan, p, slotted), p.q.shape[2]
    dq, dk, dv, dg, d_initial, _ = p.empty_gradients()
    # In a transposed problem q and the cotangent trade places, and dq is a scan's output.
    readers, results = (strided(d_out), call.q) if p.transposed else (call.q, strided(d_out))
    prepared, scanned = call.prepare(readers, backward=True), dq if p.transposed else None
    states = call.entering_states(kept)
    if kept is None:
        call.scan(prepared, initial=p.initial_state, out=scanned, states=states)
    elif p.transposed:
        call.scan(prepared, initial=p.initial_state, out=scanned)
    d_states = call.new_chunk_states(heads, d_final is not None)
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


def _slot_pass(
    plan: Plan, kind: type[Call], p: Problem, want_final_state: bool, keep: bool
) -> Results:
    call, (out, final) = kind(plan, p, slotted=True), p.empty_results(want_final_state)
    kept = p.empty_chunk_states() if keep else None
    if kept is not None and p.cu_seqlens is not None:  # some chunks are empty, and must not vary
        kept = computed(Tensor.zero_, kept)
    if p.transposed:
        states, prepared = call.entering_states(kept), call.prepare(None)
        call.scan(prepared, initial=p.initial_state, final=final, states=states)
        out = call.read_transposed(prepared.carries, states, out)
    else:
        prepared, each = call.prepare(call.q), None if kept is None else call.entering_states(kept)
        call.scan(prepared, initial=p.initial_state, final=final, out=out, states=each)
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


def slots_forward(
    plan: Plan, p: SlotProblem, want_final_state: bool, kind: type[Call] = Call
) -> Results:
    _require_slots(p)
    walks, one_pass = _walks(p.passes(p.s, p.s)[0]), functools.partial(_slot_pass, plan, kind)
    by_chunks = plan.record(slots.forward, one_pass, p, want_final_state, when=not walks)
    walked = plan.record(_walk_slots, plan, p, want_final_state, when=walks)
    return walked if walks else by_chunks


def slots_backward(
    plan: Plan, p: SlotProblem, *arguments: Tensor, kind: type[Call] = Call
) -> SlotGradients:
    _require_slots(p)
    return slots.backward(functools.partial(backward, plan, slotted=True, kind=kind), p, *arguments)
