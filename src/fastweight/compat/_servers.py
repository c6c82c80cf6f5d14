"""What the adapters for SGLang and vLLM share."""

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import serve
from fastweight.engines.step.request import Request
from fastweight.ops.delta_arguments import checked_problem
from fastweight.ops.pool_arguments import (
    check_out,
    check_per_sequence,
    check_pool,
    refuse_gradients,
)
from fastweight.runtime.buffer import is_tensor
from fastweight.runtime.checks import check_tensor, fail

_LEAST_THRESHOLD = 20  # from here on, softplus and the identity are equal in fp32


def refuse_options(**options: object) -> None:
    """Each of these is unsupported unless it is None or False."""
    for name, value in options.items():
        if value is not None and value is not False:
            got = "a tensor" if is_tensor(value) else repr(value)
            raise fail(name, "its default, as fastweight does not support this option", got)


def check_softplus(beta_name: str, beta: float, threshold_name: str, threshold: float) -> None:
    if beta != 1:
        raise fail(beta_name, "1, as fastweight supports no other", beta)
    if threshold < _LEAST_THRESHOLD:
        raise fail(threshold_name, "at least 20, as fastweight's softplus is exact", threshold)


def _shaped(name: str, x: Tensor, axes: str, shape: tuple[int, ...]) -> Tensor:
    """The servers' kernels see only memory, so callers merge axes and add others of size 1."""
    if not is_tensor(x):
        raise fail(name, f"a tensor [{axes}]", type(x).__name__)
    try:
        return x.reshape(shape)
    except RuntimeError:
        raise fail(name, f"the elements of [{axes}] = {list(shape)}", list(x.shape)) from None


def gated_problem(
    tokens: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None = None,
    per_channel: bool = False,
    doubled: bool = False,
) -> Problem:
    """From q, k and v, and the raw `a` and `b` with `A_log` and `dt_bias`."""
    (q, k, v), (a, b, A_log, dt_bias) = tokens, gates
    check_tensor("k", k, "B, T, Hk, K", (None,) * 4)
    check_tensor("v", v, "B, T, Hv, V", (None,) * 4)
    heads, channels = v.shape[2], k.shape[3] if per_channel else 1
    axes, shape = "B, T, Hv", tuple(v.shape[:3])
    b = _shaped("b", b, axes, shape)
    a = _shaped("a", a, *((axes + ", K", (*shape, channels)) if per_channel else (axes, shape)))
    return checked_problem(
        *(q, k, v, a, b, scale, None, normalize),
        cu_seqlens=cu_seqlens,
        state_v_first=True,
        use_gate_in_kernel=True,
        A_log=_shaped("A_log", A_log, "Hv", (heads,)),
        dt_bias=_shaped("dt_bias", dt_bias, "Hv * K" if per_channel else "Hv", (heads * channels,)),
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=doubled,
        channel_gate=per_channel,
    )


def packed_decode(
    mixed_qkv: Tensor,
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    pool: Tensor,
    out: Tensor,
    slots: Tensor,
    normalize: bool,
    first_slot: int,
) -> tuple[Tensor, Tensor]:
    """One token for each row of q, k and v side by side. Padding gives zeros."""
    check_tensor("mixed_qkv", mixed_qkv, "B, channels", (None, None))
    check_tensor("initial_state", pool, "slots, Hv, V, K", (None,) * 4)
    _, heads, value_dim, key_dim = pool.shape
    keys = (mixed_qkv.shape[1] - heads * value_dim) // 2
    if (
        min(keys, key_dim, value_dim) <= 0
        or keys % key_dim
        or (mixed_qkv.shape[1] - heads * value_dim) % 2
    ):
        expected = f"2 * Hk * {key_dim} + {heads} * {value_dim} channels"
        raise fail("mixed_qkv", expected, mixed_qkv.shape[1])
    batch, key_heads = mixed_qkv.shape[0], keys // key_dim
    tokens = (
        mixed_qkv[:, :keys].reshape((batch, 1, key_heads, key_dim)),
        mixed_qkv[:, keys : 2 * keys].reshape((batch, 1, key_heads, key_dim)),
        mixed_qkv[:, 2 * keys :].reshape((batch, 1, heads, value_dim)),
    )
    p = gated_problem(tokens, gates, scale, normalize)
    refuse_gradients(p, initial_state=pool, out=out)
    check_pool("initial_state", pool, p, True)
    check_per_sequence("ssm_state_indices", slots, p)
    check_out(out, p)
    request = Request(out, pool=pool, slots=slots, writes_back=True)
    serve(p, request._replace(first_slot=first_slot, skips_padding=True))
    return out, pool
