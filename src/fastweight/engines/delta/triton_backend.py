"""The Triton back end: its buffers and launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.engines.delta.call import Call, new_like
from fastweight.engines.delta.config import MAX_KEY_DIM, choose_configs
from fastweight.engines.delta.kernels.gate_gradients import gate_gradients, gate_variant
from fastweight.engines.delta.kernels.gradients import chunk_gradients
from fastweight.engines.delta.kernels.prepare import prepare_chunks
from fastweight.engines.delta.kernels.scans import scan_backward, scan_forward, scan_maps
from fastweight.engines.delta.kernels.workspace import FACTORS, SUMS, prepared_width
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.schedule import ScanSchedule, schedule_scan
from fastweight.runtime.backends import require_width
from fastweight.runtime.chunks import count_chunk_states
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.posts import Batch, new_posts, posts_at_cuts
from fastweight.tiles.strided import STATE_ROWS, Strided, strided
from fastweight.tiles.workspaces import ChunkStates, chunk_states

_MOST_GATHERED = 256  # states that a prefill copies, so that it may cut


class Scanned(NamedTuple):
    """The results of the backward pass's scans."""

    errors: Strided
    dv: Strided
    d_initial: Strided | None
    states: ChunkStates  # that enter each chunk
    d_states: ChunkStates  # of those that leave it


class ScanCall(Call):
    """KDA replaces `prepare`, and shares the rest."""

    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        require_width(p.q, MAX_KEY_DIM)
        super().__init__(plan, p, d_out)
        self.configs = choose_configs(self.layer, target_of(p.v.device))
        self.config = self.configs[0]
        self.cut_into_chunks(self.config.chunk)
        self.batch = Batch(self.number, p.v.shape[0], self.tokens, self.chunk)
        self.directions = 1 + (d_out is not None)
        self.schedule = self.choose_schedule(not p.batch_invariant)

    def choose_schedule(self, may_cut: bool) -> ScanSchedule:
        multiprocessors = multiprocessors_of(self.p.v.device)
        return schedule_scan(self.configs, self.batch, self.directions, may_cut, multiprocessors)

    def new_rows(self, width: int, dtype: torch.dtype) -> Tensor:
        """For each value head and token."""
        shape = self.layer.value_heads, self.batch.rows * self.tokens or 1, width
        return self.p.v.new_empty(shape, dtype=dtype)

    def new_states(self, has_ends: bool) -> ChunkStates:
        c, is_by_entry = self.config, has_ends or not self.packed
        number = count_chunk_states(self.entries, self.tokens, self.chunk, is_by_entry)
        shape = c.value_heads, number or 1, c.state_rows, c.state_width
        return chunk_states(self.p.v.new_empty(shape), is_by_entry)

    def new_workspace(self) -> Tensor:
        dtype = self.layer.dtype
        return self.new_rows(prepared_width(self.chunk, dtype.itemsize), dtype)

    def prepare(self, factors: Tensor | None = None) -> dict[str, Any]:
        """The arguments that all scans share. It may replace q and k by their unit rows."""
        c, dtype, q, k = self.config, self.layer.dtype, self.q, self.k
        workspace = self.new_workspace()
        if c.stores_unit_rows:
            self.q, self.k = new_like(q.data), new_like(k.data)
        self.places.launch(
            self.plan,
            prepare_chunks,
            Variant(c, c.prepare_warps, c.prepare_registers),
            c.value_heads // c.prepare_heads,
            q=q,
            k=k,
            unit_q=self.q if c.stores_unit_rows else None,
            unit_k=self.k if c.stores_unit_rows else None,
            gates=self.gates,
            workspace=workspace,
            factors=workspace if factors is None else factors.view(dtype),
            keep_factors=int(factors is not None),
            scale=self.p.query_scale,
        )
        return {"k": self.k, "v": self.v, "sequences": self.sequences, "workspace": workspace}

    def launch_scan(self, kernel: Any, shared: dict[str, Any], **own: Any) -> None:
        """After the maps, if there may be cuts."""
        c, scans = self.config, self.directions * self.config.value_heads
        posts, cuts = posts_at_cuts(self.batch, self.schedule.spacing)
        rows = cuts * scans * (c.state_rows + c.key_block)
        maps = self.p.v.new_empty((2 * rows * c.key_block,)) if cuts else shared["workspace"]
        if c.splits:
            variant, grid = Variant(c, c.scan_warps), (rows // c.value_block, 1)
            self.plan.launch(scan_maps, variant, grid, shared, posts=posts, maps=maps)
        posts, number = new_posts(self.batch, self.schedule.spacing)
        own |= {"posts": posts, "maps": maps, "initial": self.initial}
        for index, c in enumerate(self.configs):
            variant, chosen = Variant(c, c.scan_warps), index == self.schedule.variant
            grid = (number + self.places.of_sequences) * scans * c.state_rows // c.value_block, 1
            self.plan.launch(kernel, variant, grid, shared, own, when=chosen)

    def scan(self, **results: Any) -> None:
        shared = self.prepare()
        self.launch_scan(scan_forward, shared, q=self.q if "out" in results else None, **results)

    def prefill(self, r: Prefill) -> tuple[Tensor]:
        """Every segment reads the initial state, which the last one would replace."""
        if r.writes_back and self.number * self.layer.value_heads > _MOST_GATHERED:
            self.schedule = self.choose_schedule(may_cut=False)
        results = self.into_pool(r, is_gathered=self.schedule.spacing.size > 0 and r.writes_back)
        self.scan(**results)
        return (results["out"].data,)

    def scan_both_ways(self, shared: dict[str, Any], d_final_state: Tensor | None) -> Scanned:
        p = self.p
        states, d_states = (self.new_states(x is not None) for x in (self.initial, d_final_state))
        found = Scanned(
            new_like(p.v), new_like(p.v), new_like(p.initial_state, STATE_ROWS), states, d_states
        )
        shared = shared | {"q": self.q, "d_out": self.d_out}
        d_final = strided(d_final_state, STATE_ROWS)
        self.launch_scan(scan_backward, shared, **found._asdict(), d_final=d_final)
        return found


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    out, final = p.empty_results(want_final_state)
    ScanCall(plan, p).scan(out=strided(out), final=strided(final, STATE_ROWS))
    return out, final


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    return ScanCall(plan, p._replace(initial_state=r.pool)).prefill(r)


def states_at(plan: Plan, p: Problem, positions: Tensor, owners: Tensor, dtype: Any) -> Tensor:
    """See `operator.states_at`."""
    call = ScanCall(plan, p)
    c, states = call.config, call.new_states(has_ends=True)
    call.scan(states=states)

    def pick(states: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
        by_chunk = states.transpose(0, 1)[:, :, : c.value_dim, : c.key_dim]
        return by_chunk[positions // c.chunk + owners].to(dtype)

    return plan.compute(
        pick, states.data, positions, owners, like=p.empty_states_at(positions, owners, dtype)
    )


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients."""
    call = ScanCall(plan, p, d_out)
    c = call.config
    factors, sums = (call.new_rows(count.value, torch.float32) for count in (FACTORS, SUMS))
    errors, dv, d_initial, states, d_states = call.scan_both_ways(
        call.prepare(factors), d_final_state
    )
    dq, dk = new_like(p.q), new_like(p.k)
    call.places.launch(
        plan,
        chunk_gradients,
        Variant(c, c.gradient_warps),
        c.key_heads,
        q=call.q,
        k=call.k,
        d_out=call.d_out,
        errors=errors,
        dv=dv,
        factors=factors,
        states=states,
        d_states=d_states,
        sums=sums,
        dq=dq,
        dk=dk,
        scale=p.query_scale,
    )
    results = {"dq": dq, "dk": dk, "dv": dv} | call.new_gate_gradients()
    variant = gate_variant(call.layer, call.chunk)
    programs, given = c.value_heads // variant.config.heads, {"gates": call.gates, "sums": sums}
    call.places.launch(plan, gate_gradients, variant, programs, given, results)
    return call.gradients(results, d_initial)
