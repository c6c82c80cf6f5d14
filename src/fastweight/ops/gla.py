"""Gated Linear Attention."""

from torch import Tensor

from fastweight.engines.diagonal.operator import DIAGONAL
from fastweight.ops.diagonal_arguments import Options, checked_problem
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
    options = Options(cu_seqlens, scale, False, state_v_first, recurrent=False)
    problem = checked_problem(("q", "g"), q, k, v, g, initial_state, options)
    return DIAGONAL.forward(problem, bool(output_final_state))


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
    options = Options(cu_seqlens, scale, reverse, state_v_first, recurrent=True)
    problem = checked_problem(("q", name), q, k, v, gate, initial_state, options)
    return DIAGONAL.forward(problem, bool(output_final_state))
