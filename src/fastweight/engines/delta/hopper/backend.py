"""The Hopper back end: its buffers and launches."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.call import Call, new_like
from fastweight.engines.delta.config import fits_hopper
from fastweight.engines.delta.hopper.config import WIDE, choose_variants
from fastweight.engines.delta.hopper.kernels.gradients import fused_gradients
from fastweight.engines.delta.hopper.kernels.maps import chain_maps
from fastweight.engines.delta.hopper.kernels.norms import NORM_TOKENS, norm_factors
from fastweight.engines.delta.hopper.kernels.rosters import (
    FIRST_WORK,
    MOST_CTAS,
    WORK_FIELDS,
    Kept,
    Slab,
)
from fastweight.engines.delta.hopper.kernels.scans import fused_backward, fused_forward
from fastweight.engines.delta.hopper.kernels.scheduler import Limits, schedule_works
from fastweight.engines.delta.hopper.schedule import Load, schedule_scans, size_gang, size_slabs
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import hide
from fastweight.tiles.strided import STATE_ROWS, strided


class _Call(Call):
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        layer, backward = self.layer, d_out is not None
        if not fits_hopper(layer):
            raise Declined
        self.cut_into_chunks(64)
        self.variants, self.directions = choose_variants(layer, backward), 1 + backward
        self.group = layer.value_heads // layer.key_heads
        self.processors = min(multiprocessors_of(p.v.device), MOST_CTAS.value)
        sizes = p.v.shape[0], -(-self.tokens // 64), self.number, layer.value_heads
        load = Load(*sizes, backward, self.processors, not p.batch_invariant)
        self.errors_in_place = self.group == 2  # those of a key head's value heads, in dq and dk
        self.slab_heads = size_slabs(load, self.group, self.errors_in_place)
        self.schedule = schedule_scans(load._replace(heads=self.slab_heads))
        self.given = {"q": self.q, "k": self.k, "gates": self.gates, "sequences": self.sequences}
        self.given |= {"norms": self._find_norms() if p.normalize else None, "scale": p.query_scale}

    def _find_norms(self) -> Tensor:
        rows = self.p.k.shape[0] * self.layer.key_heads
        norms = self.p.k.new_empty((rows, self.tokens, 2), dtype=torch.float32)
        grid = rows * -(-self.tokens // NORM_TOKENS.value), 1
        given = {"q": self.q, "k": self.k, "sequences": self.sequences}
        self.plan.launch(norm_factors, self.variants.norms, grid, **given, norms=norms)
        return norms

    def new_kept(self, has_edges: bool) -> Kept:
        edges = self.p.v.shape[0] * self.tokens // 64 + 1
        rows = edges + has_edges * self.number
        return Kept(self.p.v.new_empty((rows, self.slab_heads, 128, 128)), hide(edges), hide(rows))

    def count_ctas(self, gang: int, each: int = 1) -> int:
        """Whole gangs that fill the GPU, with so many CTAs for each head."""
        return max(self.processors // (gang * each), 1) * gang * each if self.number else 0

    def scan(
        self, kernel: Any, first: int, heads: int, cleared: Any, keeps_empty: bool, **own: Any
    ) -> dict[str, Any]:
        """A slab's launches. It returns the arguments by which a later one finds its roster."""
        launch, variants, directions = self.plan.launch, self.variants, self.directions
        widths, cuts, least_parts = self.schedule
        gang, key_gang = size_gang(heads, self.group), size_gang(heads // self.group)
        jobs, pages = self.number + 2 * cuts, 3 * directions - 1
        gangs = max(self.processors // min(gang, key_gang), 1)
        works = jobs * max(heads // gang, heads // self.group // key_gang) + gangs
        relays = directions * min(max(self.processors, gang), jobs * heads)
        has_states = keeps_empty or self.initial is not None
        numbers = self.processors, sum(widths), least_parts, cuts, relays, works, has_states
        limits = Limits._make(map(hide, (*numbers, keeps_empty)))
        size, new = FIRST_WORK.value + pages * works * WORK_FIELDS.value, self.p.v.new_empty
        listed = {
            "slab": Slab._make(map(hide, (first, heads, gang, key_gang))),
            "table": new((size,), dtype=torch.int32),
        }
        passed = new(
            (max(relays + 2 * cuts * directions * heads, 1), 128, 128), dtype=torch.float32
        )

        grid = pages * gangs * bool(self.number), 1
        given = {"sequences": self.sequences, "limits": limits}
        launch(schedule_works, variants.scheduler, grid, listed, given, cleared)
        shared = own, self.given, listed, {"v": self.v, "initial": self.initial, "passed": passed}
        launch(kernel, variants.maps, (self.count_ctas(gang), directions), *shared, when=cuts > 0)
        grid = bool(cuts) * heads * 128 // variants.chain.config.chain_rows, directions
        launch(chain_maps, variants.chain, grid, listed, limits=limits, passed=passed)
        for width, variant in variants.scans.items():
            grid = self.count_ctas(gang, WIDE // width), directions
            launch(kernel, variant, grid, *shared, when=width in widths)
        return listed


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    out, final = p.empty_results(want_final_state)
    results = {"out": strided(out), "final": strided(final, STATE_ROWS)}
    cleared = {"out": results["out"]}
    _Call(plan, p).scan(fused_forward, 0, p.v.shape[2], cleared, want_final_state, **results)
    return out, final


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    call = _Call(plan, p._replace(initial_state=r.pool))
    results = call.into_pool(r)
    call.scan(fused_forward, 0, p.v.shape[2], {"out": results["out"]}, False, **results)
    return (results["out"].data,)


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients."""
    call, (rows, tokens, heads, _) = _Call(plan, p, d_out), p.v.shape
    size, (dq, dk, dv) = call.slab_heads, map(new_like, (p.q, p.k, p.v))
    results = {"dq": dq, "dk": dk, "dv": dv} | call.new_gate_gradients()
    cleared = {name: x for name, x in results.items() if name != "d_parameters"}
    ends = {"d_final": strided(d_final_state, STATE_ROWS)}
    ends["d_initial"] = d_initial = new_like(p.initial_state, STATE_ROWS)
    shared = {"d_out": call.d_out, "dv": dv, "states": call.new_kept(d_initial is not None)}
    shared["d_states"] = call.new_kept(d_final_state is not None)
    errors = [strided(p.v.new_empty((rows, tokens, -(-size // 2), 128))) for _ in range(2)]
    for first in range(0, heads, size):
        count = min(size, heads - first)
        if call.errors_in_place:
            errors = [x._replace(data=x.data[:, :, first // 2 :]) for x in (dq, dk)]
        shared["even_errors"], shared["odd_errors"] = errors
        keeps_empty = d_initial is not None
        listed = call.scan(fused_backward, first, count, cleared, keeps_empty, **shared, **ends)
        grid = call.count_ctas(size_gang(count // call.group)), 1
        plan.launch(
            fused_gradients, call.variants.gradients, grid, call.given, listed, shared, results
        )
    return call.gradients(results, d_initial)


def states_at(*_: Any) -> Tensor:
    """The forward scan writes no state for each chunk."""
    raise Declined
