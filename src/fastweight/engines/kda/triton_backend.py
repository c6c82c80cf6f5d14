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


def _sum_shares(parameter: Tensor, shares: Tensor, index: int) -> Tensor:
    return shares[:, index].reshape(len(parameter), -1).sum(1).to(parameter.dtype)


class ChannelCall(ScanCall):
    """The Hopper back end replaces `launch_prepare` and `launch_gradients`."""

    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        super().__init__(plan, p, d_out)
        self.variant = choose_variant(self.config, target_of(p.v.device))
        # Of pairs and gradients between kernels. fp16 lacks the range.
        self.wide = torch.bfloat16 if p.v.dtype == torch.bfloat16 else torch.float32
        self.given = {"q": self.q, "k": self.k}
        self.gate = {"g": strided(self.p.g), "gates": self.gates}
        self.vectors = self.new_rows(FEEDS_STATE.value + self.variant.config.slices, torch.float32)
        self.pairs = self.new_rows(self.chunk, self.wide)

    def new_entries(self) -> Tensor:
        """With a number for each key channel."""
        shape = self.config.value_heads, self.entries or 1, self.config.key_block
        return self.p.v.new_empty(shape, dtype=torch.float32)

    def new_channels(self, dtype: torch.dtype | None = None) -> Any:
        """Like q, for each value head."""
        return strided(self.p.v.new_empty(self.p.g.shape, dtype=dtype))

    def launch(self, kernel: Any, programs: int, *shared: Any, **own: Any) -> None:
        """With so many programs for each place."""
        self.places.launch(self.plan, kernel, self.variant, programs, *shared, **own)

    def launch_prepare(self, *arguments: dict[str, Any]) -> None:
        bands = self.variant.config.bands
        table = self.p.v.new_empty((bands, self.chunk, self.chunk), dtype=torch.bfloat16)
        self.plan.launch(fill_table, self.variant, (bands, 1), table=table)
        self.launch(prepare_channels, self.config.value_heads, *arguments, table=table)

    def launch_gradients(self, of_states: dict[str, Any], *arguments: dict[str, Any]) -> None:
        c, (common, of_heads, *_) = self.variant.config, arguments
        handed = {"d_writers": self.new_channels(self.wide)}
        handed["overlaps"] = self.new_entries()
        programs = c.value_heads * c.state_slices
        self.launch(state_gradients, programs, common, of_heads, of_states, handed)
        variant, programs = self.variant._replace(warps=1), c.value_heads * c.slices
        self.places.launch(self.plan, channel_gradients, variant, programs, *arguments, handed)

    def prepare(self, factors: Tensor | None = None) -> dict[str, Any]:
        """It replaces q and k by their decayed rows."""
        trains = self.d_out is not None
        self.q, self.k = self.new_channels(), self.new_channels()
        carries = self.new_entries()
        shared = {
            "workspace": self.new_workspace(),
            "writers": self.new_channels(),
            "carries": carries,
        }
        own = {
            "query_readers": self.q,
            "key_readers": self.k,
            "vectors": self.vectors if trains else carries,
            "kept_pairs": self.pairs if trains else carries.new_empty((1,), dtype=self.wide),
            "keep_pairs": int(trains),
            "scale": self.p.query_scale,
        }
        self.launch_prepare(self.given, self.gate, shared, own)
        return shared | {"k": self.k, "v": self.v, "sequences": self.sequences}

    def forward(self, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
        out, final = self.p.empty_results(want_final_state)
        self.scan(out=strided(out), final=strided(final, STATE_ROWS))
        return out, final

    def backward(self, d_final_state: Tensor | None) -> Gradients:
        p, c = self.p, self.variant.config
        found = self.scan_both_ways(self.prepare(), d_final_state)
        common = {"vectors": self.vectors}
        of_values = {"d_out": self.d_out, "errors": found.errors, "dv": found.dv}
        of_pairs = {"d_pairs": self.new_rows(self.chunk, self.wide)}
        self.launch(pair_gradients, c.value_heads, common, of_values, of_pairs, pairs=self.pairs)

        of_states = of_values | {"states": found.states, "d_states": found.d_states}
        of_heads = {name: self.new_channels(self.wide) for name in ("query_shares", "key_shares")}
        dq, dk, dg, d_beta = *map(new_like, (p.q, p.k, p.g)), p.beta.new_empty(p.beta.shape)
        shape = self.places.of_chunks, c.value_heads, 2, c.key_dim
        shares = None if p.A_log is None else self.vectors.new_full(shape, 0)
        of_gates = self.gate | {"dg": dg, "d_parameters": shares}
        self.launch_gradients(of_states, common, of_heads, of_pairs, self.given, of_gates)
        results = {"dq": dq, "dk": dk, "dv": found.dv, "dg": dg, "d_beta": scalars(d_beta)}
        self.launch(finish_gradients, c.key_heads, common, self.given, of_heads, results)
        if shares is not None:
            totals = shares.new_empty((c.value_heads, 2, c.key_dim))
            shares = self.plan.compute(Tensor.sum, shares, 0, like=totals)
        d_A_log, d_dt_bias = (
            None if x is None else computed(_sum_shares, x, shares, index)
            for index, x in enumerate((p.A_log, p.dt_bias))
        )
        d_state = None if found.d_initial is None else found.d_initial.data
        of_tokens = dq.data, dk.data, found.dv.data, dg.data, d_beta
        return Gradients(*of_tokens, d_state, d_A_log, d_dt_bias)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    return ChannelCall(plan, p).forward(want_final_state)


def prefill(plan: Plan, p: Problem, r: Prefill) -> tuple[Tensor]:
    return ChannelCall(plan, p._replace(initial_state=r.pool)).prefill(r)


def backward(plan: Plan, p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    return ChannelCall(plan, p, d_out).backward(d_final_state)
