"""The gate and beta of a gated delta rule: loading them, their activations and those gradients."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.activations import sigmoid
from fastweight.tiles.scalars import Scalars, load_scalars, scalars
from fastweight.tiles.sequences import Span


class Gates(NamedTuple):
    """A kernel argument. With `A_log`, `g` is raw."""

    g: Scalars
    beta: Scalars
    A_log: torch.Tensor | None
    dt_bias: torch.Tensor | None
    lower_bound: float | None


def gates_of(p: Any) -> Gates:
    """Those of a delta rule's problem."""
    A_log = None if p.A_log is None else p.A_log.contiguous()
    dt_bias = None if p.dt_bias is None else p.dt_bias.contiguous()
    return Gates(scalars(p.g), scalars(p.beta), A_log, dt_bias, p.lower_bound)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log1p(e) = 2 atanh(e / (2 + e)), as a series: `log(1 + e)` would lose the weak gates.
    e = tl.exp(-tl.abs(x))
    s = e / (2 + e)
    series = 1.0 / 13
    for term in tl.static_range(1, 7):
        series = series * s * s + 1.0 / (13 - 2 * term)
    return tl.maximum(x, 0.0) + 2 * s * series


@triton.jit
def activate_gate(
    gates: Gates, stored: tl.tensor, head: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The log gate, 0 for an absent token, and its derivative by the stored `g`."""
    gate, slope = stored.to(tl.float32), 1.0
    if gates.A_log is not None:
        if gates.dt_bias is not None:
            gate += tl.load(gates.dt_bias + head).to(tl.float32)
        rate = -tl.exp(tl.load(gates.A_log + head).to(tl.float32))
        if gates.lower_bound is None:
            slope = rate * tl.sigmoid(gate)
            gate = tl.where(present, rate * _softplus(gate), 0.0)
        else:
            slope = -rate * sigmoid(rate * gate)
            gate = tl.where(present, gates.lower_bound * sigmoid(-rate * gate), 0.0)
            slope *= gate
    return gate, slope


@triton.jit
def activate_channel_gates(
    gates: Gates,
    stored: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    present: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The same for a tile of gates per channel, and also the derivative by `A_log`."""
    gate, slope, by_rate = stored, 1.0, 0.0
    if gates.A_log is not None:
        raw = stored.to(tl.float32)
        if gates.dt_bias is not None:
            bias = tl.load(gates.dt_bias + head * C.key_dim + channels, channels < C.key_dim, 0.0)
            raw += bias.to(tl.float32)
        unbiased = Gates(gates.g, gates.beta, gates.A_log, None, gates.lower_bound)
        gate, slope = activate_gate(unbiased, raw, head, present)
        by_rate = gate
        if gates.lower_bound is not None:
            by_rate = tl.where(slope == 0, 0.0, slope * raw)  # raw may be infinite
    return gate, slope, by_rate


@triton.jit
def activate_beta(stored: tl.tensor, CEILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Beta and its derivative by the stored value. With a ceiling it is `CEILING * sigmoid`."""
    beta, slope = stored.to(tl.float32), 1.0
    if CEILING is not None:
        slope = tl.sigmoid(beta) * tl.sigmoid(-beta) * CEILING
        beta = tl.sigmoid(beta) * CEILING
    return beta, slope


@triton.jit
def load_gate(
    gates: Gates, span: Span, head: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    present = rows < span.length
    return activate_gate(gates, load_scalars(gates.g, span, head, rows, present), head, present)


@triton.jit
def load_beta(
    gates: Gates, span: Span, head: tl.tensor, rows: tl.tensor, CEILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return activate_beta(load_scalars(gates.beta, span, head, rows, rows < span.length), CEILING)
