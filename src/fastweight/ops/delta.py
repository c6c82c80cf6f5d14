"""The delta rules that take and return states: by chunks, and a token at a time."""

from torch import Tensor

from fastweight.engines.delta.operator import by_chunks
from fastweight.engines.kda.operator import KDA
from fastweight.engines.step.operator import RECURRENT
from fastweight.ops.delta_arguments import Options, Raw, applied_bound, checked_problem
from fastweight.runtime.plan import planned


@planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences. For each token and value head::

        S ← exp(g) S      u = beta (v − Sᵀ k)      S ← S + k uᵀ      o = scale · Sᵀ q

    Args:
        q, k: `[B, T, Hk, K]`.
        v: `[B, T, Hv, V]`, in the dtype of q and k. Value head h reads key head `h // (Hv // Hk)`.
        g: `[B, T, Hv]`, the natural log of the decay, at most 0. `-inf` resets the state.
        beta: `[B, T, Hv]`, the strength of each write.
        scale: `K ** -0.5` by default.
        initial_state: `[N, Hv, K, V]`, zero by default. It is never written to.
        output_final_state: whether to return the state after each sequence's last token.
        use_qk_l2norm_in_kernel: replace q and k by `x / sqrt(sum(x²) + 1e-6)`.
        cu_seqlens: `[N + 1]` offsets that pack N sequences into B = 1. Without it N = B.
        cu_seqlens_cpu: accepted and not needed.
        state_v_first: states are `[N, Hv, V, K]`.
        use_gate_in_kernel: g is raw, and the gate is `-exp(A_log) * softplus(g + dt_bias)`.
        A_log, dt_bias: `[Hv]`. No `dt_bias` means zero.
        use_beta_sigmoid_in_kernel: beta is raw, and its sigmoid is used.
        allow_neg_eigval: double that sigmoid.
        lower_bound: a raw gate is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.

    Returns:
        o `[B, T, Hv, V]` in the dtype of v, and the final state (fp32, or fp64 for fp64 inputs)
        or None. Both are differentiable by every float tensor above.

    Raises:
        ValueError: if an argument's shape, dtype, device or value is wrong.
    """
    raw = Raw(
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
    )
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = checked_problem((q, k, v, g, beta), options, initial_state)
    return by_chunks(p, bool(output_final_state))


@planned
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    safe_gate: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention: `chunk_gated_delta_rule` with a gate per key channel.

    g is `[B, T, Hv, K]`, and row c of the state decays by `exp(g[c])`. `dt_bias` is `[Hv * K]`.
    `safe_gate` is fla's promise that gates are above `lower_bound`. Any gate is exact without it.
    """
    bound = applied_bound(lower_bound, safe_gate, use_gate_in_kernel)
    raw = Raw(
        use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, bound
    )
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = checked_problem((q, k, v, g, beta), options, initial_state, channel_gate=True)
    return KDA.forward(p, bool(output_final_state))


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
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `chunk_gated_delta_rule` computes, a token at a time where sequences are short.

    No `beta` means ones, and it may also be `[B, T, Hv, V]`, one per value channel.
    """
    raw = Raw(
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
    )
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
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with a gate per key channel, as `chunk_kda` has it."""
    raw = Raw(
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
    )
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = checked_problem(
        (q, k, v, g, beta), options, initial_state, channel_gate=True, recurrent=True
    )
    return RECURRENT.forward(p, bool(output_final_state))
