"""All that lies between the projections of a Gated DeltaNet or KDA layer, as one operator."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.engines.delta.operator import keeps_states
from fastweight.engines.mixer.operator import MIXER
from fastweight.engines.mixer.problem import Problem
from fastweight.ops.delta_arguments import checked_bound
from fastweight.ops.layer import check_norm_options, checked_conv_input
from fastweight.runtime.buffer import wanted_invariance
from fastweight.runtime.checks import (
    check_count,
    check_packing,
    check_scale,
    check_tensor,
    fail,
)
from fastweight.runtime.constants import MAX_ROW_STRIDE
from fastweight.runtime.plan import planned

MixerState = tuple[Tensor | None, Tensor | None]  # the convolution's, and the rule's
_CONV_NAMES = "qkv", "conv_weight", "conv_bias", "initial_state[0]"


class Options(NamedTuple):
    """As the user gave them."""

    key_dim: int | None = None
    eps: float = 1e-6
    activation: str = "silu"
    allow_neg_eigval: bool = False
    scale: float | None = None
    lower_bound: float | None = None
    state_v_first: bool = False
    raw_gate: bool = True  # a host's layer may have activated it, and then has no `A_log`
    is_differentiable: bool = True


def state_pair(state: Any, name: str = "initial_state") -> MixerState:
    if state is None:
        return None, None
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        got = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        raise fail(name, "a pair (convolution state, recurrent state)", got)
    return state[0], state[1]


def _count_key_heads(channels: int, heads: int, value_dim: int, key_dim: int) -> int:
    keys = channels - heads * value_dim
    key_heads = keys // (2 * key_dim)
    if keys % (2 * key_dim) or key_heads < 1 or heads % key_heads:
        sizes = f"K={key_dim}, Hv={heads}, V={value_dim} and an Hk that divides Hv"
        raise fail("qkv", f"2 * Hk * K + Hv * V channels, for {sizes}", channels)
    if heads * key_dim > MAX_ROW_STRIDE:
        raise fail("z", f"Hv * K of at most {MAX_ROW_STRIDE}", heads * key_dim)
    return key_heads


def checked_mixer(
    tokens: tuple[Tensor, Tensor, Tensor, Tensor],
    weights: tuple[Any, ...],
    options: Options,
    initial_state: MixerState | None,
    cu_seqlens: Tensor | None,
    ages: Tensor | None = None,
) -> Problem:
    """From qkv, z, a and b, and from the weights in the order of `Problem`."""
    (qkv, z, a, b), (conv_weight, conv_bias, A_log, dt_bias, norm_weight) = tokens, weights
    conv_state, state = state_pair(initial_state)
    qkv = checked_conv_input(qkv, conv_weight, conv_bias, conv_state, cu_seqlens, _CONV_NAMES)
    (batch, length, channels), device = qkv.shape, qkv.device
    check_tensor("z", z, "B, T, Hv, V", (batch, length, None, None), device=device)
    _, _, heads, value_dim = z.shape
    if heads == 0 or value_dim == 0:
        raise fail("z", "at least one head and one channel", f"shape {list(z.shape)}")
    per_channel = getattr(a, "ndim", None) == 4
    key_dim = options.key_dim
    if key_dim is None:
        key_dim = (a.shape[3] if per_channel else 0) or value_dim
    check_count("key_dim", key_dim)
    key_heads = _count_key_heads(channels, heads, value_dim, key_dim)
    axes, gates = (("Hv", "K"), (heads, key_dim)) if per_channel else (("Hv",), (heads,))
    check_tensor("a", a, f"B, T, {', '.join(axes)}", (batch, length, *gates), device=device)
    check_tensor("b", b, "B, T, Hv", (batch, length, heads), device=device)
    if options.raw_gate:
        check_tensor("A_log", A_log, "Hv", (heads,), device=device)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, " * ".join(axes), (math.prod(gates),), device=device)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, "V", (value_dim,), device=device)
    if state is not None:
        v_first = options.state_v_first
        order, dims = ("V, K", (value_dim, key_dim)) if v_first else ("K, V", (key_dim, value_dim))
        sizes = check_packing(cu_seqlens, batch, device), heads, *dims
        check_tensor("initial_state[1]", state, f"N, Hv, {order}", sizes, device=device)
    check_scale(options.scale)
    check_norm_options(options.eps, options.activation)
    learned = qkv, a, b, conv_weight, A_log, state
    return Problem(
        *(qkv, z, a, b, conv_weight, conv_bias, A_log, dt_bias, norm_weight),
        *(conv_state, state, cu_seqlens, ages),
        key_heads=key_heads,
        key_dim=key_dim,
        scale=options.scale,
        beta_ceiling=2 if options.allow_neg_eigval else 1,
        eps=float(options.eps),
        silu=options.activation == "silu",
        state_v_first=bool(options.state_v_first),
        batch_invariant=wanted_invariance(qkv),
        lower_bound=checked_bound(options.lower_bound),
        keeps_states=options.is_differentiable and keeps_states(learned, key_dim, z, a),
    )


@planned
def gated_delta_mixer(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    norm_weight: Tensor | None,
    *,
    conv_bias: Tensor | None = None,
    key_dim: int | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
    activation: str = "silu",
    eps: float = 1e-6,
    initial_state: MixerState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, MixerState]:
    """`causal_conv1d` with SiLU, the gated delta rule on unit q and k, and `rms_norm_gated`.

    Args:
        qkv: `[B, T, 2·Hk·K + Hv·V]`, before the convolution: q, k and v, in that order.
        z: `[B, T, Hv, V]`, the gate of the norm, which takes each head alone.
        a: `[B, T, Hv]`, or `[B, T, Hv, K]` for KDA. The log decay is
            `-exp(A_log) * softplus(a + dt_bias)`.
        b: `[B, T, Hv]`. beta is its sigmoid.
        conv_weight, conv_bias: `[D, W]` and `[D]`, for the D channels of qkv.
        A_log, dt_bias: `[Hv]`, but `dt_bias` is `[Hv * K]` for KDA. No `dt_bias` means zero.
        norm_weight: `[V]`, or None for ones.
        key_dim: K. By default it is the last size of a for KDA, and otherwise V.
        scale: `K ** -0.5` by default.
        lower_bound: the log decay is `lower_bound * sigmoid(exp(A_log) * (a + dt_bias))` instead.
        allow_neg_eigval: double beta.
        activation, eps: those of the norm.
        initial_state: the convolution's `[N, D, W − 1]` and the rule's `[N, Hv, K, V]`. Either may
            be None, for zeros.
        output_final_state: whether to return that pair after each sequence's last token.
        cu_seqlens: `[N + 1]` offsets that pack N sequences into B = 1. Without it N = B.
        state_v_first: the rule's states are `[N, Hv, V, K]`.

    Returns:
        y `[B, T, Hv, V]` in the dtype of qkv, and the final pair or `(None, None)`. All are
        differentiable by every float tensor above.

    Raises:
        ValueError: if an argument's shape, dtype, device or value is wrong.
    """
    weights = conv_weight, conv_bias, A_log, dt_bias, norm_weight
    options = Options(key_dim, eps, activation, allow_neg_eigval, scale, lower_bound, state_v_first)
    p = checked_mixer((qkv, z, a, b), weights, options, initial_state, cu_seqlens)
    y, conv_state, recurrent_state = MIXER.forward(p, bool(output_final_state))
    return y, (conv_state, recurrent_state)
