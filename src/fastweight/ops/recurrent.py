"""The gated delta rule a token at a time, for short sequences."""

from torch import Tensor

from fastweight.engines.step.operator import RECURRENT
from fastweight.ops.delta_arguments import Options, Raw, checked_problem
from fastweight.runtime.plan import planned


@planned
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `chunk_gated_delta_rule` computes, by a token loop in fp32. It is differentiable.

    No `beta` means ones, and it may also be `[B, T, Hv, V]`, one per value channel.
    """
    raw = Raw(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = checked_problem((q, k, v, g, beta), options, initial_state, recurrent=True)
    return RECURRENT.forward(p, bool(output_final_state))


@planned
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with a gate per key channel.

    g is `[B, T, Hv, K]`, and row c of the state decays by `exp(g[c])`. `dt_bias` is `[Hv * K]`.
    """
    raw = Raw(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = checked_problem(
        (q, k, v, g, beta), options, initial_state, channel_gate=True, recurrent=True
    )
    return RECURRENT.forward(p, bool(output_final_state))
