"""Gated Slot Attention."""

from torch import Tensor

from fastweight.engines.diagonal.operator import SLOTS
from fastweight.ops.diagonal_arguments import Options, StatePair, checked_slot_problem
from fastweight.runtime.plan import planned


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
    options = Options(cu_seqlens, scale, False, state_v_first, recurrent=False)
    problem = checked_slot_problem(q, k, v, s, g, initial_state, options, checkpoint_level)
    o, keys, values = SLOTS.forward(problem, bool(output_final_state))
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
    options = Options(cu_seqlens, scale, reverse, state_v_first, recurrent=True)
    problem = checked_slot_problem(q, k, v, s, g, initial_state, options)
    o, keys, values = SLOTS.forward(problem, bool(output_final_state))
    return o, (keys, values)
