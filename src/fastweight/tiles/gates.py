"""The gate and beta of a gated delta rule: loading them, their activations and those gradients."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.activations import sigmoid
from fastweight.tiles.decay import exp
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
def _softplus(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """`log(1 + e)` would lose the weak gates, so log1p is a polynomial, within 1.5e-7 of it.

    A `COARSE` one, for bf16 inputs, is within 7e-5 of its value.
    """
    e = exp(-tl.abs(x))
    if COARSE:
        ratio = -0.49777457 + e * (0.30922534 + e * (-0.16136425 + e * 0.04310699))
    else:
        ratio = -0.146362608 + e * (0.0901905844 + e * (-0.0371075738 + e * 0.00718410532))
        ratio = 0.333308605 + e * (-0.249462311 + e * (0.195396289 + e * ratio))
        ratio = -0.499999808 + e * ratio
    return tl.maximum(x, 0.0) + e * (1 + e * ratio)


@triton.jit
def activate_gate(
    gates: Gates,
    stored: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    COARSE: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The log gate, 0 for an absent token, and its derivatives by the stored `g` and `A_log`."""
    gate, slope, by_rate = stored.to(tl.float32), 1.0, 0.0
    if gates.A_log is not None:
        raw = gate
        if gates.dt_bias is not None:
            raw += tl.load(gates.dt_bias + head).to(tl.float32)
        rate = -tl.exp(tl.load(gates.A_log + head).to(tl.float32))
        if gates.lower_bound is None:
            slope = rate * sigmoid(raw)
            gate = tl.where(present, rate * _softplus(raw, COARSE), 0.0)
            by_rate = gate
        else:
            gate = tl.where(present, gates.lower_bound * sigmoid(-rate * raw), 0.0)
            slope = -rate * sigmoid(rate * raw) * gate
            by_rate = tl.where(slope == 0, 0.0, slope * raw)  # raw may be infinite
    return gate, slope, by_rate


@triton.jit
def activate_channel_gates(
    gates: Gates,
    stored: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    present: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The same for a tile of gates per channel."""
    gate, slope, by_rate = stored, 1.0, 0.0
    if gates.A_log is not None:
        raw = stored.to(tl.float32)
        if gates.dt_bias is not None:
            bias = tl.load(gates.dt_bias + head * C.key_dim + channels, channels < C.key_dim, 0.0)
            raw += bias.to(tl.float32)
        unbiased = Gates(gates.g, gates.beta, gates.A_log, None, gates.lower_bound)
        gate, slope, by_rate = activate_gate(unbiased, raw, head, present)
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
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    present = rows < span.length
    return activate_gate(gates, load_scalars(gates.g, span, head, rows, present), head, present)


@triton.jit
def load_beta(
    gates: Gates, span: Span, head: tl.tensor, rows: tl.tensor, CEILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return activate_beta(load_scalars(gates.beta, span, head, rows, rows < span.length), CEILING)
