"""The Triton back end: its buffers and launches."""

import math
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.norm.config import MAX_ROWS, MAX_WIDTH, choose_variant
from fastweight.engines.norm.kernels.rows import Shape, gated_norm, gated_norm_backward
from fastweight.engines.norm.problem import Gradients, Problem
from fastweight.runtime.backends import Declined
from fastweight.runtime.buffer import computed
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import hide
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import strided


class _Call:
    def __init__(self, p: Problem) -> None:
        *leading, width = p.x.shape
        if width > MAX_WIDTH or (rows := math.prod(leading)) > MAX_ROWS:
            expected = f"at most {MAX_ROWS} rows of {MAX_WIDTH}, got shape {list(p.x.shape)}"
            raise Declined(f"x: on the {{}} back end, expected {expected}")
        *outer, tokens, heads = [1, 1, *leading]
        self._shape = math.prod(outer), tokens, heads, width
        self.variant = choose_variant(width, p.silu)
        self.tiles = -(-rows // self.variant.config.rows)
        offsets = None if p.cu_seqlens is None else p.cu_seqlens.contiguous()
        number = 0 if offsets is None else offsets.shape[0] - 1
        sequences = Sequences(offsets, hide(number), hide(tokens), hide(0), None)
        self.shared = {
            "x": self.rows(p.x),
            "gate": self.rows(p.gate),
            "weight": None if p.weight is None else p.weight.contiguous(),
            "shape": Shape(hide(rows), hide(heads), sequences),
            "eps": max(p.eps, torch.finfo(torch.float32).tiny),  # rows of zeros must stay so
        }

    def rows(self, x: Tensor) -> Any:
        return strided(x.reshape(self._shape))


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor]:
    call, (out,) = _Call(p), p.empty_results()
    plan.launch(gated_norm, call.variant, (call.tiles, 1), call.shared, out=call.rows(out))
    return (out,)


def _sum_shares(weight: Tensor, shares: Tensor) -> Tensor:
    return shares.sum(1).to(weight.dtype)


def backward(plan: Plan, p: Problem, d_out: Tensor) -> Gradients:
    call, dx, d_gate = _Call(p), p.x.new_empty(p.x.shape), p.gate.new_empty(p.x.shape)
    programs = -(-call.tiles // call.variant.config.tiles)
    shares = p.x.new_empty((p.x.shape[-1], programs), dtype=torch.float32)
    plan.launch(
        gated_norm_backward,
        call.variant,
        (programs, 1),
        call.shared,
        d_out=call.rows(d_out),
        dx=call.rows(dx),
        d_gate=call.rows(d_gate),
        shares=None if p.weight is None else shares,
    )
    d_weight = None if p.weight is None else computed(_sum_shares, p.weight, shares)
    return Gradients(dx, d_gate, d_weight)
