"""Gated Linear Attention, the time mixing of RWKV-6, and Gated Slot Attention."""

from torch import Tensor

from fastweight.engines.diagonal.operator import DIAGONAL, SLOTS
from fastweight.ops.diagonal_arguments import Options, StatePair, checked_problem, checked_slots
from fastweight.runtime.checks import fail
from fastweight.runtime.plan import planned


@planned
def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Gated Linear Attention over whole sequences. For each token and head::

        S ← diag(exp g) S + k vᵀ      o = scale · Sᵀ q

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, H, V]`, in the dtype of q and k.
        g: `[B, T, H, K]`, the natural log of each channel's decay, at most 0.
        scale: `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, zero by default. It is never written to.
        output_final_state: whether to return the state after each sequence's last token.
        cu_seqlens: `[N + 1]` offsets that pack N sequences into B = 1. Without it N = B.
        cu_seqlens_cpu: accepted and not needed.
        state_v_first: states are `[N, H, V, K]`.

    Returns:
        o `[B, T, H, V]` in the dtype of v, and the final state (fp32, or fp64 for fp64 inputs)
        or None. Both are differentiable by every float tensor above.

    Raises:
        ValueError: if an argument's shape, dtype, device or value is wrong.
    """
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_problem({"q": q, "k": k, "v": v, "g": g}, initial_state, options)
    return DIAGONAL.forward(p, bool(output_final_state))


@planned
def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    gk: Tensor | None = None,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `chunk_gla` computes, a token at a time where sequences are short.

    The gate is given as `g` or as `gk`. `reverse` runs each sequence from its last token.
    """
    if g is not None and gk is not None:
        raise fail("gk", "None when g is given", "both")
    name, gate = ("g", g) if gk is None else ("gk", gk)
    options = Options(cu_seqlens, scale, state_v_first, reverse, recurrent=True)
    p = checked_problem({"q": q, "k": k, "v": v, name: gate}, initial_state, options)
    return DIAGONAL.forward(p, bool(output_final_state))


@planned
def chunk_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """RWKV-6 over whole sequences. For each token and head::

        o = scale · (S + diag(u) k vᵀ)ᵀ r      S ← diag(exp w) S + k vᵀ

    r, k and the log decay w are `[B, T, H, K]`, and the bonus u is `[H, K]`. The other arguments
    and the results are those of `chunk_gla`.
    """
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_problem({"r": r, "k": k, "v": v, "w": w, "u": u}, initial_state, options)
    return DIAGONAL.forward(p, bool(output_final_state))


@planned
def fused_recurrent_rwkv6(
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
    """What `chunk_rwkv6` computes, a token at a time where sequences are short.

    `reverse` runs each sequence from its last token.
    """
    options = Options(cu_seqlens, scale, state_v_first, reverse, recurrent=True)
    p = checked_problem({"r": r, "k": k, "v": v, "w": w, "u": u}, initial_state, options)
    return DIAGONAL.forward(p, bool(output_final_state))


@planned
def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: StatePair | None = None,
    output_final_state: bool = False,
    *,
    checkpoint_level: int = 2,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, StatePair]:
    """Gated Slot Attention over whole sequences. For each token and head::

        Sk ← Sk diag(exp g) + k sᵀ      Sv ← diag(exp g) Sv + s vᵀ
        o = Svᵀ softmax(scale · Skᵀ q)

    Args:
        q: `[B, T, HQ, K]`. Query head h reads head `h // (HQ // H)`.
        k, v: `[B, T, H, K]` and `[B, T, H, V]`, in the dtype of q.
        s: `[B, T, H, M]`, how much a token writes to each slot.
        g: `[B, T, H, M]`, the natural log of each slot's decay, at most 0. None is ABC: s goes
            through a running softmax over time, which also gives the gates. Its normaliser is not
            part of the state, so an ABC sequence cannot be continued.
        initial_state: the pair `[N, H, K, M]` and `[N, H, M, V]`. None, for one or both, is zero.
        checkpoint_level: what is kept for the backward pass. 0 keeps both states for every chunk,
            1 keeps Sk, and 2 neither. Results are the same.
        state_v_first: both states are transposed.

    Returns:
        o `[B, T, HQ, V]`, and the final pair or `(None, None)`. The rest is as in `chunk_gla`.
    """
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_slots((q, k, v, s, g), initial_state, options, checkpoint_level)
    o, keys, values = SLOTS.forward(p, bool(output_final_state))
    return o, (keys, values)


@planned
def fused_recurrent_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: StatePair | None = None,
    output_final_state: bool = False,
    *,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, StatePair]:
    """What `chunk_gsa` computes, a token at a time where sequences are short.

    `reverse` runs each sequence from its last token.
    """
    options = Options(cu_seqlens, scale, state_v_first, reverse, recurrent=True)
    p = checked_slots((q, k, v, s, g), initial_state, options)
    o, keys, values = SLOTS.forward(p, bool(output_final_state))
    return o, (keys, values)
