"""What the adapters for SGLang and vLLM share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import serve
from fastweight.engines.step.request import Request
from fastweight.ops.delta_arguments import Options, Raw, checked_problem
from fastweight.ops.pool_arguments import (
    bounded_length,
    check_out,
    check_per_sequence,
    check_per_token,
    check_pool,
    refuse_gradients,
)
from fastweight.runtime.buffer import is_tensor
from fastweight.runtime.checks import check_tensor, fail
from fastweight.runtime.plan import planned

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


def _shaped(name: str, x: Tensor | None, axes: str, shape: tuple[int, ...]) -> Tensor:
    """The servers' kernels see only memory, so callers merge axes and add others of size 1."""
    if not is_tensor(x):
        raise fail(name, f"a tensor [{axes}]", type(x).__name__)
    try:
        return x.reshape(shape)
    except RuntimeError:
        raise fail(name, f"the elements of [{axes}] = {list(shape)}", list(x.shape)) from None


def gated_problem(
    tokens: tuple[Tensor, ...], options: Options, raw: Raw, per_channel: bool = False
) -> Problem:
    """From q, k, v and the raw `a` and `b`. States are value-first."""
    q, k, v, a, b = tokens
    check_tensor("k", k, "B, T, Hk, K", (None,) * 4)
    check_tensor("v", v, "B, T, Hv, V", (None,) * 4)
    heads, channels = v.shape[2], k.shape[3] if per_channel else 1
    axes, shape = "B, T, Hv", tuple(v.shape[:3])
    b = _shaped("b", b, axes, shape)
    a = _shaped("a", a, *((axes + ", K", (*shape, channels)) if per_channel else (axes, shape)))
    A_log = _shaped("A_log", raw.A_log, "Hv", (heads,))
    dt_bias = _shaped(
        "dt_bias", raw.dt_bias, "Hv * K" if per_channel else "Hv", (heads * channels,)
    )
    raw = Raw(True, A_log, dt_bias, True, raw.allow_neg_eigval, raw.lower_bound)
    options = Options(options.scale, options.normalize, options.cu_seqlens, True, raw)
    return checked_problem((q, k, v, a, b), options, channel_gate=per_channel)


def split_qkv(mixed_qkv: Tensor, pool: Tensor, packed: bool = False) -> tuple[Tensor, ...]:
    """q, k and v, which lie side by side in each row. Unless packed, a row is a sequence."""
    check_tensor("mixed_qkv", mixed_qkv, "B, channels", (None, None))
    check_tensor("initial_state", pool, "slots, Hv, V, K", (None,) * 4)
    (batch, width), (_, heads, value_dim, key_dim) = mixed_qkv.shape, pool.shape
    keys, odd = divmod(width - heads * value_dim, 2)
    if min(keys, key_dim, value_dim) <= 0 or keys % key_dim or odd:
        raise fail("mixed_qkv", f"2 * Hk * {key_dim} + {heads} * {value_dim} channels", width)
    tokens = (1, batch) if packed else (batch, 1)
    shape = *tokens, keys // key_dim, key_dim
    q, k = mixed_qkv[:, :keys].reshape(shape), mixed_qkv[:, keys : 2 * keys].reshape(shape)
    return q, k, mixed_qkv[:, 2 * keys :].reshape((*tokens, heads, value_dim))


def reading(p: Problem, pool: Any, slots: Any, resume: Tensor | None, first_slot: int) -> Request:
    """Sequences start from their slots or, of `[N, tokens]` slots, from column `resume - 1`."""
    r = Request(pool=pool, slots=slots, first_slot=first_slot, skips_padding=True)
    if is_tensor(slots) and slots.ndim == 2:
        check_per_token("ssm_state_indices", slots, p)
        if resume is None:
            return r._replace(slots=slots[:, 0])
        check_per_sequence("num_accepted_tokens", resume, p)
        return r._replace(resume=resume)
    if resume is not None:
        raise fail("num_accepted_tokens", "None unless ssm_state_indices is [N, tokens]", "a value")
    check_per_sequence("ssm_state_indices", slots, p)
    return r


def step_pool(
    p: Problem, out: Tensor, pool: Any, slots: Any, resume: Tensor | None = None, *, first_slot: int
) -> None:
    """In place. `[N, tokens]` slots get each token's state. Padding gives zeros."""
    refuse_gradients(p, initial_state=pool, out=out)
    check_pool("initial_state", pool, p, written=True)
    r = reading(p, pool, slots, resume, first_slot)._replace(out=out)
    if slots.ndim == 1:
        return serve(p, r._replace(writes_back=True))
    longest = bounded_length("ssm_state_indices", slots.shape[1], p, None)
    serve(p, r._replace(rows=slots, longest=longest))


def packed_decoder(module: str, first_slot: int) -> Callable[..., tuple[Tensor, Tensor]]:
    """The function of that module. The servers differ only in which slots are padding."""

    def fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        initial_state: Tensor,
        out: Tensor,
        ssm_state_indices: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        *,
        lower_bound: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One token for each row of `mixed_qkv`. Returns `out` and the pool `initial_state`."""
        pool, options = initial_state, Options(scale, use_qk_l2norm_in_kernel)
        raw = Raw(A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
        p = gated_problem((*split_qkv(mixed_qkv, pool), a, b), options, raw)
        check_per_sequence("ssm_state_indices", ssm_state_indices, p)
        check_out(out, p)
        step_pool(p, out, pool, ssm_state_indices, first_slot=first_slot)
        return out, pool

    decode = planned(fused_recurrent_gated_delta_rule_packed_decode)
    decode.__module__, decode.__qualname__ = module, decode.__name__  # by which it is pickled
    return decode
