"""From the arguments that every gated delta rule function shares to a checked problem."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.buffer import is_tensor, wanted_invariance
from fastweight.runtime.checks import (
    autocast_operands,
    check_packing,
    check_scale,
    check_tensor,
    fail,
    is_number,
)
from fastweight.runtime.constants import MAX_ROW_STRIDE, MAX_TOKENS


class Raw(NamedTuple):
    """The arguments by which the gate and beta are raw."""

    use_gate_in_kernel: bool = False
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    lower_bound: float | None = None


class Options(NamedTuple):
    """As the user gave them."""

    scale: float | None = None
    normalize: bool = False
    cu_seqlens: Tensor | None = None
    state_v_first: bool = False
    raw: Raw = Raw()


def has_channels(x: object) -> bool:
    """Whether a gate or beta has one number per channel."""
    return is_tensor(x) and x.ndim == 4


def check_states(name: str, x: object, axes: str, sizes: tuple[Any, ...], p: Problem) -> None:
    """A table of the problem's states. `axes` and `sizes` are those before the heads."""
    dims, (heads, value_dim) = "K, V", p.v.shape[2:]
    shape = p.k.shape[3], value_dim
    if p.state_v_first:
        dims, shape = "V, K", shape[::-1]
    check_tensor(name, x, f"{axes}, Hv, {dims}", (*sizes, heads, *shape), device=p.v.device)


def checked_bound(bound: Any) -> float | None:
    if bound is not None and not (is_number(bound) and -math.inf < bound < 0):
        raise fail("lower_bound", "a negative number or None", repr(bound))
    return None if bound is None else float(bound)


def applied_bound(bound: float | None, safe_gate: bool, is_raw: bool) -> float | None:
    """With `safe_gate`, the bound of a gate that is not raw is only a promise."""
    return None if safe_gate and not is_raw else bound


def checked_problem(
    tokens: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    options: Options,
    initial_state: Tensor | None = None,
    *,
    channel_gate: bool = False,
    recurrent: bool = False,
    first_name: str = "q",
) -> Problem:
    """From q, k, v, g and beta. Raises ValueError for anything wrong that metadata can show.

    The `recurrent` forms take no beta for ones, and one per value channel. A caller without
    q passes k twice, and says so in `first_name`.
    """
    (q, k, v, g, beta), raw = tokens, options.raw
    check_tensor(first_name, q, "B, T, Hk, K", (None, None, None, None))
    q, k, v = autocast_operands(q, k, v)
    batch, length, key_heads, key_dim = q.shape
    device = q.device
    check_tensor("k", k, "B, T, Hk, K", q.shape, (q.dtype,), device)
    check_tensor("v", v, "B, T, Hv, V", (batch, length, None, None), (q.dtype,), device)
    _, _, heads, value_dim = v.shape
    if key_heads == 0 or key_dim == 0:
        raise fail(first_name, "at least one head and one channel", f"shape {list(q.shape)}")
    if heads == 0 or value_dim == 0:
        raise fail("v", "at least one head and one channel", f"shape {list(v.shape)}")
    if heads % key_heads != 0:
        raise fail("v", f"a multiple of the {key_heads} key heads", f"{heads} heads")
    if heads * max(key_dim, value_dim) > MAX_ROW_STRIDE:
        raise fail(
            "v", f"Hv * max(K, V) of at most {MAX_ROW_STRIDE}", heads * max(key_dim, value_dim)
        )
    if batch * length > MAX_TOKENS:
        raise fail(first_name, f"at most {MAX_TOKENS} tokens in all", batch * length)
    if channel_gate:
        check_tensor("g", g, "B, T, Hv, K", (batch, length, heads, key_dim), device=device)
    else:
        check_tensor("g", g, "B, T, Hv", (batch, length, heads), device=device)
    if recurrent and beta is None:
        beta = v.new_full((1, 1, 1), 1).expand(batch, length, heads)
    if recurrent and has_channels(beta):
        check_tensor("beta", beta, "B, T, Hv, V", v.shape, device=device)
    else:
        check_tensor("beta", beta, "B, T, Hv", (batch, length, heads), device=device)
    assert beta is not None
    check_scale(options.scale)
    sequences = check_packing(options.cu_seqlens, batch, device)

    if raw.use_gate_in_kernel:
        check_tensor("A_log", raw.A_log, "Hv", (heads,), device=device)
        if raw.dt_bias is not None:
            axis, size = ("Hv * K", heads * key_dim) if channel_gate else ("Hv", heads)
            check_tensor("dt_bias", raw.dt_bias, axis, (size,), device=device)
    else:
        for name in "A_log", "dt_bias", "lower_bound":
            if getattr(raw, name) is not None:
                raise fail(name, "None unless use_gate_in_kernel=True", "a value")
    if raw.allow_neg_eigval and not raw.use_beta_sigmoid_in_kernel:
        raise fail("allow_neg_eigval", "False unless use_beta_sigmoid_in_kernel=True", True)

    tensors = q, k, v, g, beta, initial_state, raw.A_log, raw.dt_bias, options.cu_seqlens
    ceiling = (2 if raw.allow_neg_eigval else 1) if raw.use_beta_sigmoid_in_kernel else None
    normalize, v_first = bool(options.normalize), bool(options.state_v_first)
    invariant, bound = wanted_invariance(q), checked_bound(raw.lower_bound)
    p = Problem(*tensors, options.scale, normalize, ceiling, v_first, invariant, bound)
    if initial_state is not None:
        check_states("initial_state", initial_state, "N", (sequences,), p)
    return p
