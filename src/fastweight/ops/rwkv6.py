"""The time mixing of RWKV-6."""

from torch import Tensor

from fastweight.engines.diagonal.operator import DIAGONAL
from fastweight.ops.diagonal_arguments import Options, checked_problem, with_bonus
from fastweight.runtime.plan import planned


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
    options = Options(cu_seqlens, scale, False, state_v_first, recurrent=False)
    problem = checked_problem(("r", "w"), r, k, v, w, initial_state, options)
    return DIAGONAL.forward(with_bonus(problem, u), bool(output_final_state))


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
    options = Options(cu_seqlens, scale, reverse, state_v_first, recurrent=True)
    problem = checked_problem(("r", "w"), r, k, v, w, initial_state, options)
    return DIAGONAL.forward(with_bonus(problem, u), bool(output_final_state))
