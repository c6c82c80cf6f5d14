"""The Triton back end: the delta engine's scans, between kernels that work on channels."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.call import new_like
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.triton_backend import ScanCall
from fastweight.engines.kda.config import choose_variant
from fastweight.engines.kda.kernels.channels import channel_gradients
from fastweight.engines.kda.kernels.gradients import (
    finish_gradients,
    pair_gradients,
    state_gradients,
)
from fastweight.engines.kda.kernels.prepare import prepare_channels
from fastweight.engines.kda.kernels.tables import fill_table
from fastweight.engines.kda.kernels.workspace import FEEDS_STATE
from fastweight.runtime.buffer import computed
from fastweight.runtime.device import target_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.scalars import scalars
from fastweight.tiles.strided import STATE_ROWS, strided


class _Call(ScanCall):
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        self.variant = choose_variant(self.config, target_of(p.v.device))
        self.given = {"q": self.q, "k": self.k, "sequences": self.sequences}
        self.gate = {"g": strided(self.p.g), "gates": self.gates}
        self.vectors = self.new_vectors(FEEDS_STATE.value + self.variant.config.slices)
        self.pairs = self.new_squares(torch.float32)

    def new_squares(self, dtype: torch.dtype) -> Tensor:
        return self.per_chunk(self.layer.value_heads, self.chunk, self.chunk, dtype)

    def new_channels(self, dtype: torch.dtype | None = None) -> Any:
        """Like q, for each value head."""
        return strided(self.p.v.new_empty(self.p.g.shape, dtype=dtype))

    def launch(self, kernel: Any, programs: int, *shared: Any, **own: Any) -> None:
        """With so many programs for each entry."""
        self.plan.launch(kernel, self.variant, (self.entries * programs, 1), *shared, **own)

    def prepare(self, factors: Tensor | None = None) -> dict[str, Any]:
        """It replaces q and k by their decayed rows."""
        c, trains = self.config, self.d_out is not None
        bands = self.variant.config.bands
        table = self.p.v.new_empty((bands, self.chunk, self.chunk), dtype=torch.bfloat16)
        self.plan.launch(fill_table, self.variant, (bands, 1), table=table)
        self.q, self.k = self.new_channels(), self.new_channels()
        carries = self.per_chunk(c.value_heads, 1, c.key_block, torch.float32)
        shared = {
            "workspace": self.new_workspace(),
            "writers": self.new_channels(),
            "carries": carries,
        }
        self.launch(
            prepare_channels,
            c.value_heads,
            *(self.given, self.gate, shared),
            table=table,
            query_readers=self.q,
            key_readers=self.k,
            vectors=self.vectors if trains else carries,
            kept_pairs=self.pairs if trains else carries,
            keep_pairs=int(trains),
            scale=self.p.query_scale,
        )
        return shared | {"k": self.k, "v": self.v, "sequences": self.sequences}


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    out, final = p.empty_results(want_final_state)
    _Call(plan, p).scan(out=strided(out), final=strided(final, STATE_ROWS))
    return out, final


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    return _Call(plan, p._replace(initial_state=r.pool)).prefill(r)


def _sum_shares(parameter: Tensor, shares: Tensor, index: int) -> Tensor:
    return shares[:, :, index].sum(1).view(len(parameter), -1).sum(1).to(parameter.dtype)


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    call = _Call(plan, p, d_out)
    c, found = call.variant.config, call.scan_both_ways(call.prepare(), d_final_state)
    wide = torch.bfloat16 if c.pairs == "bf16" else torch.float32  # fp16 lacks the range
    common = {"sequences": call.sequences, "vectors": call.vectors}
    of_values = {"d_out": call.d_out, "errors": found.errors, "dv": found.dv}
    d_pairs = call.new_squares(wide)
    call.launch(pair_gradients, c.value_heads, common, of_values, pairs=call.pairs, d_pairs=d_pairs)

    of_heads = {"query_shares": call.new_channels(wide), "key_shares": call.new_channels(wide)}
    of_states = {"d_writers": call.new_channels(wide)}
    of_states["overlaps"] = call.per_chunk(c.value_heads, 1, c.key_block, torch.float32)
    call.launch(
        state_gradients,
        c.value_heads * c.state_slices,
        *(common, of_values, of_heads, of_states),
        states=found.states,
        d_states=found.d_states,
    )

    dq, dk, dg, d_beta = new_like(p.q), new_like(p.k), new_like(p.g), p.beta.new_empty(p.beta.shape)
    shape = c.value_heads, call.entries, 2, c.key_dim
    shares = None if p.A_log is None else call.vectors.new_full(shape, 0)
    plan.launch(
        channel_gradients,
        call.variant._replace(warps=1),
        (call.entries * c.value_heads * c.slices, 1),
        *(common, call.given, call.gate, of_heads, of_states),
        d_pairs=d_pairs,
        dg=dg,
        d_parameters=shares,
    )
    results = {"dq": dq, "dk": dk, "dv": found.dv, "dg": dg, "d_beta": scalars(d_beta)}
    call.launch(finish_gradients, c.key_heads, call.given, of_heads, results, vectors=call.vectors)
    d_A_log, d_dt_bias = (
        None if x is None else computed(_sum_shares, x, shares, index)
        for index, x in enumerate((p.A_log, p.dt_bias))
    )
    d_state = None if found.d_initial is None else found.d_initial.data
    return Gradients(dq.data, dk.data, found.dv.data, dg.data, d_beta, d_state, d_A_log, d_dt_bias)
