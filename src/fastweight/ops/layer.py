"""The operators on either side of a rule: the short convolution and the gated norm."""

import math
from typing import Any

from torch import Tensor

from fastweight.engines.conv import problem as conv
from fastweight.engines.conv.operator import CONVOLUTION
from fastweight.engines.norm import problem as norm
from fastweight.engines.norm.operator import GATED_NORM
from fastweight.runtime.buffer import is_tensor, wanted_invariance
from fastweight.runtime.checks import (
    autocast_operands,
    check_choice,
    check_packing,
    check_tensor,
    fail,
    is_number,
)
from fastweight.runtime.constants import MAX_ROW_STRIDE, MAX_TOKENS
from fastweight.runtime.plan import planned

CONV_ACTIVATIONS = None, "silu"


def checked_conv_input(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    names: tuple[str, str, str, str] = ("x", "weight", "bias", "initial_state"),
) -> Tensor:
    """x, as autocast has it. `names` are the caller's for the first four arguments."""
    check_tensor(names[0], x, "B, T, D", (None, None, None))
    (x,) = autocast_operands(x)
    (batch, tokens, channels), device = x.shape, x.device
    if not 0 < channels <= MAX_ROW_STRIDE:
        raise fail(names[0], f"1 to {MAX_ROW_STRIDE} channels", channels)
    if batch * tokens > MAX_TOKENS:
        raise fail(names[0], f"at most {MAX_TOKENS} tokens in all", batch * tokens)
    check_tensor(names[1], weight, "D, W", (channels, None), device=device)
    if weight.shape[1] == 0:
        raise fail(names[1], "a width W of at least 1", 0)
    if bias is not None:
        check_tensor(names[2], bias, "D", (channels,), device=device)
    sizes = check_packing(cu_seqlens, batch, device), channels, weight.shape[1] - 1
    if initial_state is not None:
        check_tensor(names[3], initial_state, "N, D, W-1", sizes, device=device)
    return x


def check_norm_options(eps: Any, activation: object) -> None:
    if not is_number(eps) or not 0 <= eps < math.inf:
        raise fail("eps", "a finite number of at least 0", repr(eps))
    check_choice("activation", activation, ("silu", "sigmoid"))


@planned
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A short convolution in time, of each channel alone::

        y[t] = activation(bias + Σ_i weight[:, i] · x[t − W + 1 + i])

    Args:
        x: `[B, T, D]`.
        weight: `[D, W]`.
        bias: `[D]`.
        activation: None or "silu".
        initial_state: `[N, D, W − 1]`, each sequence's last inputs, oldest first. Zero by default.
        output_final_state: whether to return those after each sequence's last token.
        cu_seqlens: `[N + 1]` offsets that pack N sequences into B = 1. Without it N = B.

    Returns:
        y `[B, T, D]`, and the final state or None. Both have the dtype of x, and are
        differentiable by every float tensor above.

    Raises:
        ValueError: if an argument's shape, dtype, device or value is wrong.
    """
    x = checked_conv_input(x, weight, bias, initial_state, cu_seqlens)
    check_choice("activation", activation, CONV_ACTIVATIONS)
    tensors = x, weight, bias, initial_state, cu_seqlens
    p = conv.Problem(*tensors, silu=activation == "silu", batch_invariant=wanted_invariance(x))
    return CONVOLUTION.forward(p, bool(output_final_state))


@planned
def rms_norm_gated(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) · weight · activation(gate)` over the last axis, in fp32 at least.

    Args:
        x, gate: `[..., D]`.
        weight: `[D]`, ones by default.
        activation: "silu" or "sigmoid".

    Returns:
        A tensor with the shape and dtype of x, differentiable by all three.

    Raises:
        ValueError: if an argument's shape, dtype, device or value is wrong.
    """
    if not is_tensor(x) or x.ndim == 0 or x.shape[-1] == 0:
        got = f"shape {list(x.shape)}" if is_tensor(x) else type(x).__name__
        raise fail("x", "a tensor [..., D] with at least one channel", got)
    axes = ", ".join(["*"] * (x.ndim - 1) + ["D"])
    check_tensor("x", x, axes, x.shape)
    (x,) = autocast_operands(x)
    check_tensor("gate", gate, axes, x.shape, device=x.device)
    if weight is not None:
        check_tensor("weight", weight, "D", (x.shape[-1],), device=x.device)
    check_norm_options(eps, activation)
    p = norm.Problem(x, gate, weight, None, float(eps), activation == "silu", wanted_invariance(x))
    return GATED_NORM.forward(p, False)[0]
