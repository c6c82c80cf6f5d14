"""The Hopper back end: its buffers and launches."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.call import Call, new_like
from fastweight.engines.delta.config import fits_hopper
from fastweight.engines.delta.hopper.config import CHAIN_ROWS, NARROW, WIDE, choose_variants
from fastweight.engines.delta.hopper.kernels.gradients import fused_gradients
from fastweight.engines.delta.hopper.kernels.maps import MAP_ELEMENTS, chain_maps
from fastweight.engines.delta.hopper.kernels.norms import NORM_TOKENS, norm_factors
from fastweight.engines.delta.hopper.kernels.scans import fused_backward, fused_forward
from fastweight.engines.delta.hopper.kernels.segments import count_cuts, slab_of, splitting
from fastweight.engines.delta.hopper.schedule import Load, schedule_scans, size_slabs
from fastweight.engines.delta.kernels.workspace import SUMS
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.device import multiprocessors_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import hide
from fastweight.tiles.strided import STATE_ROWS, strided

_MAP_ELEMENTS, _NORM_TOKENS = MAP_ELEMENTS.value, NORM_TOKENS.value
_YES, _NO = hide(1), hide(0)


class _Call(Call):
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        layer, backward = self.layer, d_out is not None
        if not fits_hopper(layer):
            raise Declined
        self.cut_into_chunks(64)
        self.variants, self.directions = choose_variants(layer, backward), 2 if backward else 1
        self.group = layer.value_heads // layer.key_heads
        chunks = -(-self.mean_tokens // 64)  # rounded up, so that the last one gets no cut
        processors, may_cut = multiprocessors_of(p.v.device), not p.batch_invariant
        load = Load(self.number, chunks, layer.value_heads, backward, processors, may_cut)
        self.errors_in_place = self.group == 2  # those of a key head's value heads, in dq and dk
        self.slab_heads = size_slabs(load, self.group, self.errors_in_place)
        if self.slab_heads < load.heads:
            load = load._replace(heads=self.slab_heads)
        self.schedule = schedule_scans(load, ragged=self.packed and self.number > 1)

        size, limit = 64 * self.schedule.size, 64 * self.schedule.limit
        self.cuts = count_cuts(self.number, self.tokens, self.packed, size)
        self.segments = self.number + self.cuts
        self.chains = count_cuts(self.number, self.tokens, self.packed, limit)
        if self.tokens <= limit:
            self.cuts = self.chains = 0
        maps = p.v.new_empty((self.cuts * self.directions * self.slab_heads * _MAP_ELEMENTS,))
        self.cutting: dict[str, Any] = {
            "sequences": self.sequences,
            "split": splitting(size, limit),
            "maps": maps,
        }
        self.norms = self._find_norms() if p.normalize else None

    def _find_norms(self) -> Tensor:
        rows = self.p.k.shape[0] * self.layer.key_heads
        norms = self.p.k.new_empty((rows, self.tokens, 2), dtype=torch.float32)
        grid = rows * -(-self.tokens // _NORM_TOKENS), 1
        given = {"q": self.q, "k": self.k, "sequences": self.sequences}
        self.plan.launch(norm_factors, self.variants.plain, grid, **given, norms=norms)
        return norms

    def scan(self, kernel: Any, first: int, heads: int, **own: Any) -> None:
        """A slab's three launches. Without cuts, two of the grids are empty."""
        launch, scans, directions = self.plan.launch, self.variants.scans, self.directions
        cutting = self.cutting | {"slab": slab_of(first, heads)}
        given = {"q": self.q, "k": self.k, "v": self.v, "gates": self.gates, "norms": self.norms}
        shared = own, cutting, given, {"scale": self.p.query_scale, "initial": self.initial}
        launch(kernel, scans[NARROW], (2 * self.cuts * heads, directions), *shared, opening=_YES)
        chain_grid = self.chains * heads * 128 // CHAIN_ROWS, directions
        launch(chain_maps, self.variants.plain, chain_grid, cutting)
        for variant, ctas in (NARROW, 2), (WIDE, 1):
            grid, chosen = (ctas * self.segments * heads, directions), self.schedule.variant
            launch(kernel, scans[variant], grid, *shared, when=variant == chosen, opening=_NO)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    out, final = p.empty_results(want_final_state)
    results = {"out": strided(out), "final": strided(final, STATE_ROWS)}
    _Call(plan, p).scan(fused_forward, 0, p.v.shape[2], **results)
    return out, final


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    """A cut sequence's first segment has read its slot a launch before the last one writes it."""
    call = _Call(plan, p._replace(initial_state=r.pool))
    results = call.into_pool(r)
    call.scan(fused_forward, 0, p.v.shape[2], **results)
    return (results["out"].data,)


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients."""
    call, (rows, tokens, heads, _) = _Call(plan, p, d_out), p.v.shape
    variant, size, sums = call.variants.gradients, call.slab_heads, call.new_vectors(SUMS.value)
    dq, dk, dv = map(new_like, (p.q, p.k, p.v))
    d_final, d_initial = strided(d_final_state, STATE_ROWS), new_like(p.initial_state, STATE_ROWS)
    shared = {"d_out": call.d_out, "dv": dv, "factors": call.new_vectors(variant.config.factors)}
    shared |= {name: call.per_chunk(size, 128, 128, p.v.dtype) for name in ("states", "d_states")}
    errors = [strided(p.v.new_empty((rows, tokens, -(-size // 2), 128))) for _ in range(2)]
    for first in range(0, heads, size):
        count = min(size, heads - first)
        if call.errors_in_place:
            errors = [x._replace(data=x.data[:, :, first // 2 :]) for x in (dq, dk)]
        shared["even_errors"], shared["odd_errors"] = errors
        call.scan(fused_backward, first, count, **shared, d_final=d_final, d_initial=d_initial)
        plan.launch(
            fused_gradients,
            variant,
            (min(multiprocessors_of(p.v.device), call.entries * count // call.group), 1),
            **shared,
            q=call.q,
            k=call.k,
            sequences=call.sequences,
            scale=p.query_scale,
            slab=slab_of(first, count),
            sums=sums,
            dq=dq,
            dk=dk,
        )
    return call.finish_gradients(sums, dq=dq, dk=dk, dv=dv, d_initial=d_initial)


def states_at(*_: Any) -> Tensor:
    """The forward scan writes no state for each chunk."""
    raise Declined
