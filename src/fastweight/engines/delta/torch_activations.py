"""The activations of gates, beta and norms in PyTorch, and their gradients."""

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.constants import GATE_FLOOR, NORM_EPSILON
from fastweight.runtime.groups import without_spare_tokens


class Gate:
    """A problem's log gates, in the working dtype. They may be per key channel."""

    def __init__(self, p: Problem) -> None:
        self._p, dtype = p, p.state_dtype
        gate = self._raw = without_spare_tokens(p.g, p.cu_seqlens).to(dtype)
        if p.A_log is not None:
            if p.dt_bias is not None:
                self._raw = gate + p.dt_bias.to(dtype).reshape(gate.shape[2:])
            self._rate = p.A_log.to(dtype).exp().view(-1, *[1] * (gate.ndim - 3))
            if p.lower_bound is None:
                gate = torch.nn.functional.softplus(self._raw, threshold=40).mul_(-self._rate)
            else:
                gate = (self._raw * self._rate).sigmoid_().mul_(p.lower_bound)
        self._floor = GATE_FLOOR * (8 if dtype == torch.float64 else 1)  # where exp gives 0
        self.log = gate.clamp(min=self._floor)

    def gradients(self, dg: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Those of g, `A_log` and `dt_bias`. It overwrites that of the log gates."""
        p, d_A_log, d_dt_bias = self._p, None, None
        dg.masked_fill_(self.log == self._floor, 0)
        if p.A_log is not None:
            if p.lower_bound is None:
                by_rate = dg * self.log
                dg *= self._raw.sigmoid().mul_(-self._rate)
            else:
                dg *= (self._raw * -self._rate).sigmoid_().mul_(self._rate).mul_(self.log)
                by_rate = (dg * self._raw).masked_fill_(self._raw.isinf(), 0)
            d_A_log = by_rate.sum((0, 1, *range(3, dg.ndim))).to(p.A_log.dtype)
            if p.dt_bias is not None:
                d_dt_bias = dg.sum((0, 1)).flatten().to(p.dt_bias.dtype)
        return dg.to(p.g.dtype), d_A_log, d_dt_bias


class Activations:
    """Its log gates and beta."""

    def __init__(self, p: Problem) -> None:
        self._p, self._gate = p, Gate(p)
        self.gate = self._gate.log
        self.beta = self._raw_beta = without_spare_tokens(p.beta, p.cu_seqlens).to(p.state_dtype)
        if p.beta_ceiling is not None:
            self.beta = self.beta.sigmoid() * p.beta_ceiling

    def gradients(
        self, dg: Tensor, d_beta: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Those of g, beta, `A_log` and `dt_bias`. It overwrites those of the activated values."""
        dg, d_A_log, d_dt_bias = self._gate.gradients(dg)
        if self._p.beta_ceiling is not None:
            d_beta *= self.beta * (-self._raw_beta).sigmoid()
        return dg, d_beta.to(self._p.beta.dtype), d_A_log, d_dt_bias


def norm_factor(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def norm_backward(x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of `x` from that of its unit rows."""
    factor = norm_factor(x)
    unit = x * factor
    return (gradient - unit * (unit * gradient).sum(-1, keepdim=True)) * factor
