"""Decay between the tokens of a chunk, from the running sum G of their log gates, in base 2.

`G_i - G_j` cancels when a strong gate comes before mild ones. With `SPLIT`, G is two floats:
a coarse part on a grid of 1/16, whose sums are exact, and the small remainder.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.runtime.constants import GATE_FLOOR

_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(GATE_FLOOR)


class RunningSum(NamedTuple):
    """G is `coarse + fine`. Without `SPLIT`, `fine` is ignored."""

    coarse: tl.tensor
    fine: tl.tensor


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` takes three more instructions, to keep results below 1e-38."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def is_reset(gate: tl.tensor) -> tl.tensor:
    return gate < _FLOOR


@triton.jit
def floored(gate: tl.tensor) -> tl.tensor:
    return tl.where(is_reset(gate), _FLOOR, gate)  # `maximum` would hide a NaN


@triton.jit
def base_2_gate(gate: tl.tensor) -> tl.tensor:
    return floored(gate) * _LOG2_E


@triton.jit
def running_sum(gate: tl.tensor, SPLIT: tl.constexpr) -> RunningSum:
    gate = base_2_gate(gate)
    if SPLIT:
        coarse = tl.floor(gate * 16 + 0.5) / 16
        total = RunningSum(tl.cumsum(coarse, 0), tl.cumsum(gate - coarse, 0))
    else:
        total = RunningSum(tl.cumsum(gate, 0), tl.zeros_like(gate))
    return total


@triton.jit
def last_of(total: RunningSum) -> RunningSum:
    is_last = tl.arange(0, total.coarse.shape[0]) == total.coarse.shape[0] - 1
    coarse = tl.sum(tl.where(is_last, total.coarse, 0.0))
    return RunningSum(coarse, tl.sum(tl.where(is_last, total.fine, 0.0)))


@triton.jit
def decay_between(later: RunningSum, earlier: RunningSum, SPLIT: tl.constexpr) -> tl.tensor:
    exponent = later.coarse - earlier.coarse
    if SPLIT:
        exponent += later.fine - earlier.fine
    return tl.exp2(exponent)


@triton.jit
def decay_from_start(total: RunningSum, SPLIT: tl.constexpr) -> tl.tensor:
    return decay_between(total, RunningSum(0.0, 0.0), SPLIT)


@triton.jit
def pairwise_decay(total: RunningSum, SPLIT: tl.constexpr) -> tl.tensor:
    """`exp(G_i - G_j)` where j <= i, and 0 elsewhere."""
    index = tl.arange(0, total.coarse.shape[0])
    later = RunningSum(total.coarse[:, None], total.fine[:, None])
    earlier = RunningSum(total.coarse[None, :], total.fine[None, :])
    return tl.where(index[:, None] >= index[None, :], decay_between(later, earlier, SPLIT), 0.0)


@triton.jit
def path_sum(gate: tl.tensor, related: tl.tensor) -> RunningSum:
    """`running_sum` with `SPLIT`, over the tokens that each row of `related` marks."""
    gate = base_2_gate(gate)[None, :]
    coarse = tl.floor(gate * 16 + 0.5) / 16
    fine = tl.sum(tl.where(related, gate - coarse, 0.0), 1)
    return RunningSum(tl.sum(tl.where(related, coarse, 0.0), 1), fine)


@triton.jit
def decayed(state: tl.tensor, gate: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """`state * exp(gate)`. With `SPLIT`, a weak decay is not rounded alike at every token."""
    decay = tl.exp(gate)
    if SPLIT:
        weak, series = gate > -0.25, 1.0
        for term in tl.static_range(7, 1, -1):
            series = series * gate * (1.0 / term) + 1.0
        state = state * tl.where(weak, 1.0, decay) + state * tl.where(weak, series * gate, 0.0)
    else:
        state *= decay
    return state
