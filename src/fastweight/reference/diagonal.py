"""GLA, RWKV-6 and Gated Slot Attention, one token at a time."""

import torch
from torch import Tensor

from fastweight.reference.sequences import States, over_sequences


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `fastweight.fused_recurrent_gla` computes, unchecked."""

    def loop(tokens: list[Tensor], states: States) -> tuple[list[Tensor], States]:
        outputs, (state,) = [], states
        for q_t, k_t, v_t, g_t in _by_token(tokens):
            state = g_t.exp()[..., None] * state + _outer(k_t, v_t)
            outputs.append(_read(state, q_t) * _scale(scale, q))
        return outputs, (state,)

    starts = [(initial_state, k, v)]
    o, (state,) = over_sequences(loop, [q, k, v, g], starts, cu_seqlens, reverse, state_v_first)
    return o, state if output_final_state else None


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `fastweight.fused_recurrent_rwkv6` computes, unchecked."""

    def loop(tokens: list[Tensor], states: States) -> tuple[list[Tensor], States]:
        outputs, (state,) = [], states
        for r_t, k_t, v_t, w_t in _by_token(tokens):
            seen = state + _outer(u.to(v.dtype) * k_t, v_t)
            outputs.append(_read(seen, r_t) * _scale(scale, r))
            state = w_t.exp()[..., None] * state + _outer(k_t, v_t)
        return outputs, (state,)

    starts = [(initial_state, k, v)]
    o, (state,) = over_sequences(loop, [r, k, v, w], starts, cu_seqlens, reverse, state_v_first)
    return o, state if output_final_state else None


def gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: tuple[Tensor | None, Tensor | None] | None = None,
    output_final_state: bool = False,
    *,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
    """What `fastweight.fused_recurrent_gsa` computes, unchecked."""
    group = q.shape[2] // k.shape[2]

    def loop(tokens: list[Tensor], states: States) -> tuple[list[Tensor], States]:
        outputs, (keys, values) = [], states
        if g is None:
            z = tokens[3].logcumsumexp(1)
            tokens = [*tokens[:3], (tokens[3] - z).exp(), torch.cat([z[:, :1], z[:, :-1]], 1) - z]
        for q_t, k_t, v_t, s_t, g_t in _by_token(tokens):
            keys = keys * g_t.exp()[..., None, :] + _outer(k_t, s_t)
            values = g_t.exp()[..., None] * values + _outer(s_t, v_t)
            logits = _read(keys.repeat_interleave(group, 1), q_t) * _scale(scale, q)
            outputs.append(_read(values.repeat_interleave(group, 1), logits.softmax(-1)))
        return outputs, (keys, values)

    given = initial_state or (None, None)
    starts = [(given[0], k, s), (given[1], s, v)]
    tokens = [q, k, v, s] if g is None else [q, k, v, s, g]
    o, (keys, values) = over_sequences(loop, tokens, starts, cu_seqlens, reverse, state_v_first)
    return o, (keys, values) if output_final_state else (None, None)


def _by_token(tokens: list[Tensor]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(x.unbind(1) for x in tokens), strict=True))


def _scale(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return rows[..., None] * columns[..., None, :]


def _read(state: Tensor, query: Tensor) -> Tensor:
    return (query[..., None] * state).sum(-2)
