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
    Leaving,
)
from fastweight.engines.delta.hopper.kernels.scans import fused_backward, fused_forward
from fastweight.engines.delta.hopper.kernels.scheduler import Limits, schedule_works
from fastweight.engines.delta.hopper.schedule import Load, schedule_scans
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.buffer import computed
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import hide
from fastweight.tiles.strided import STATE_ROWS, strided


class _Call(Call):
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        if not fits_hopper(self.layer):
            raise Declined
        self.cut_into_chunks(64)
        self.processors = min(multiprocessors_of(p.v.device), MOST_CTAS.value)
        self.given = {"q": self.q, "k": self.k, "gates": self.gates, "sequences": self.sequences}
        self.given |= {"norms": self._find_norms() if p.normalize else None, "scale": p.query_scale}

    def _find_norms(self) -> Tensor:
        rows = self.p.k.shape[0] * self.layer.key_heads
        norms = self.p.k.new_empty((rows, self.tokens, 2), dtype=torch.float32)
        grid = rows * -(-self.tokens // NORM_TOKENS.value), 1
        given = {"q": self.q, "k": self.k, "sequences": self.sequences}
        variant = choose_variants(self.layer, False, False).norms
        self.plan.launch(norm_factors, variant, grid, **given, norms=norms)
        return norms

    def new_leaving(self, has_edges: bool) -> Leaving:
        edges = self.p.v.shape[0] * self.tokens // 64 + 1
        rows = edges + has_edges * self.number
        data = self.p.v.new_empty((rows, self.layer.value_heads, 128, 128))
        return Leaving(data, hide(edges), hide(rows))

    def count_ctas(self, gang: int, each: int = 1) -> int:
        """Whole gangs that fill the GPU, with so many CTAs for each head."""
        return max(self.processors // (gang * each), 1) * gang * each if self.number else 0

    def scan(
        self, kernel: Any, cleared: Any, keeps_empty: bool, kept: Tensor | None, **own: Any
    ) -> Tensor:
        """A pass's launches. It returns the table of rosters.

        `cleared` are the results with spare tokens. A forward pass writes `kept`, and a backward
        pass schedules its gradients by it.
        """
        launch, backward, heads = self.plan.launch, kernel is fused_backward, self.layer.value_heads
        variants = choose_variants(self.layer, backward, kept is not None and not backward)
        sizes = self.p.v.shape[0], -(-self.tokens // 64), self.number, heads
        load = Load(*sizes, backward, self.processors, not self.p.batch_invariant)
        widths, cuts, least_parts = schedule_scans(load)
        gang, jobs, pages = variants.scheduler.config.gang, self.number + 2 * cuts, 2 + backward
        ctas = self.count_ctas(gang)
        relays, works = min(ctas, jobs * heads), (jobs * heads + ctas) // gang
        limits = Limits(
            multiprocessors=self.processors,
            widths=sum(widths),
            least_parts=least_parts,
            cuts=cuts,
            relays=relays,
            kept=0 if kept is None else kept.shape[0],
            works=works,
            overhead=keeps_empty or self.initial is not None,
            keeps_empty=keeps_empty,
        )
        size, new = FIRST_WORK.value + pages * works * WORK_FIELDS.value, self.p.v.new_empty
        table = new((size,), dtype=torch.int32)
        passed = new((max(relays + 2 * cuts * heads, 1), 128, 128), dtype=torch.float32)

        listed = {"table": table, "limits": Limits._make(map(hide, limits))}
        known, grid = {"sequences": self.sequences, "kept": kept}, (pages * ctas // gang, 1)
        launch(schedule_works, variants.scheduler, grid, listed, known, cleared)
        shared = self.given | own | {"table": table, "passed": passed}
        launch(kernel, variants.maps, (ctas, 1), shared, when=cuts > 0)
        grid = bool(cuts) * heads * 128 // variants.chain.config.chain_rows, 1
        launch(chain_maps, variants.chain, grid, listed, passed=passed)
        keeping = {} if backward else {"kept": kept}
        for width, variant in variants.scans.items():
            grid = self.count_ctas(gang, WIDE // width), 1
            launch(kernel, variant, grid, shared, keeping, when=width in widths)
        return table

    def scan_forward(self, keeps_empty: bool, kept: Tensor | None, results: dict[str, Any]) -> None:
        cleared, own = {"out": results["out"]}, {"v": self.v, "initial": self.initial}
        self.scan(fused_forward, cleared, keeps_empty, kept, **own, **results)

    def forward(self, want_final_state: bool, kept: Tensor | None) -> tuple[Tensor, Tensor | None]:
        out, final = self.p.empty_results(want_final_state)
        results = {"out": strided(out), "final": strided(final, STATE_ROWS)}
        self.scan_forward(want_final_state, kept, results)
        return out, final

    def backward(self, d_final_state: Tensor | None, kept: Tensor) -> Gradients:
        p, variant = self.p, choose_variants(self.layer, True, False).gradients
        c, (rows, tokens, heads, _) = variant.config, p.v.shape
        dq, dk = (strided(p.q.new_empty((rows, tokens, heads // c.summed, 128))) for _ in range(2))
        results = {"dq": dq, "dk": dk, "dv": new_like(p.v)} | self.new_gate_gradients()
        d_initial, inverses = new_like(p.initial_state, STATE_ROWS), (rows, heads, tokens, 64)
        shared = {
            "d_out": self.d_out,
            "dv": results["dv"],
            "leaving": self.new_leaving(d_final_state is not None),
            "inverses": strided(p.v.new_empty(inverses, dtype=torch.float16), STATE_ROWS),
        }
        ends = {"d_final": strided(d_final_state, STATE_ROWS), "d_initial": d_initial}
        cleared = {name: x for name, x in results.items() if name != "d_parameters"}
        table = self.scan(fused_backward, cleared, d_initial is not None, kept, **shared, **ends)
        own = {"v": self.v, "initial": self.initial, "kept": kept, "table": table}
        grid = self.count_ctas(c.gang), 1
        self.plan.launch(fused_gradients, variant, grid, self.given, shared, own, results)
        gradients = self.gradients(results, d_initial)
        if c.summed == c.group:
            return gradients
        return gradients._replace(
            q=computed(_sum_group, p.q, dq.data), k=computed(_sum_group, p.k, dk.data)
        )


def _sum_group(x: Tensor, shares: Tensor) -> Tensor:
    return shares.unflatten(2, (x.shape[2], -1)).sum(3)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    return _Call(plan, p).forward(want_final_state, None)


def training_forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor | None, ...]:
    """Those, and the kept states."""
    kept = p.empty_kept_states()
    return *_Call(plan, p).forward(want_final_state, kept), kept


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    call = _Call(plan, p._replace(initial_state=r.pool))
    results = call.into_pool(r)
    call.scan_forward(False, None, results)
    return (results["out"].data,)


def training_backward(
    plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None, kept: Tensor
) -> Gradients:
    """All gradients."""
    return _Call(plan, p, d_out).backward(d_final_state, kept.contiguous())


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """With nothing kept, the forward pass runs again."""
    call, kept = _Call(plan, p, d_out), p.empty_kept_states()
    call.forward(False, kept)
    return call.backward(d_final_state, kept)


def states_at(*_: Any) -> Tensor:
    """The forward scan writes no state for each chunk."""
    raise Declined
