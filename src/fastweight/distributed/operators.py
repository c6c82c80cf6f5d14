"""The public functions: check as their namesakes do, then run across the ranks."""

from collections.abc import Sequence

from torch import Tensor

from fastweight.distributed.differentiation import across_ranks
from fastweight.distributed.linear import DELTA, DIAGONAL, KDA
from fastweight.distributed.shard import Group, Shard
from fastweight.distributed.slots import SLOTS
from fastweight.ops import delta_arguments
from fastweight.ops.delta_arguments import Raw, applied_bound
from fastweight.ops.diagonal_arguments import Options, StatePair, checked_problem, checked_slots
from fastweight.runtime.checks import fail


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
    group: Group = None,
    lengths: Sequence[int] | None = None,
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
    """`fastweight.chunk_gated_delta_rule` on this rank's tokens. See `fastweight.distributed`."""
    raw = Raw(
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
    )
    options = delta_arguments.Options(
        scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw
    )
    p = delta_arguments.checked_problem((q, k, v, g, beta), options, initial_state)
    return across_ranks(DELTA, p, Shard(p, group, lengths, cu_seqlens_cpu, output_final_state))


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
    group: Group = None,
    lengths: Sequence[int] | None = None,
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
    """`fastweight.chunk_kda` on this rank's tokens. See `fastweight.distributed`."""
    bound = applied_bound(lower_bound, safe_gate, use_gate_in_kernel)
    raw = Raw(
        use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, bound
    )
    options = delta_arguments.Options(
        scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw
    )
    p = delta_arguments.checked_problem(
        (q, k, v, g, beta), options, initial_state, channel_gate=True
    )
    return across_ranks(KDA, p, Shard(p, group, lengths, cu_seqlens_cpu, output_final_state))


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    group: Group = None,
    lengths: Sequence[int] | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fastweight.chunk_gla` on this rank's tokens. See `fastweight.distributed`."""
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_problem({"q": q, "k": k, "v": v, "g": g}, initial_state, options)
    return across_ranks(DIAGONAL, p, Shard(p, group, lengths, cu_seqlens_cpu, output_final_state))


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
    group: Group = None,
    lengths: Sequence[int] | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fastweight.chunk_rwkv6` on this rank's tokens. See `fastweight.distributed`."""
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_problem({"r": r, "k": k, "v": v, "w": w, "u": u}, initial_state, options)
    return across_ranks(DIAGONAL, p, Shard(p, group, lengths, cu_seqlens_cpu, output_final_state))


def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: StatePair | None = None,
    output_final_state: bool = False,
    *,
    group: Group = None,
    lengths: Sequence[int] | None = None,
    checkpoint_level: int = 2,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, StatePair]:
    """`fastweight.chunk_gsa` on this rank's tokens, without ABC. See `fastweight.distributed`."""
    if g is None:
        raise fail("g", "a gate, as an ABC sequence cannot be continued on another rank", None)
    options = Options(cu_seqlens, scale, state_v_first)
    p = checked_slots((q, k, v, s, g), initial_state, options, checkpoint_level)
    shard = Shard(p, group, lengths, cu_seqlens_cpu, output_final_state)
    o, keys, values = across_ranks(SLOTS, p, shard)
    return o, (keys, values)
