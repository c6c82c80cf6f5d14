"""The Gated DeltaNet functions that vLLM 0.35 calls. States are value-first, and slots ≤ 0 pad."""

from typing import Any

import torch
from torch import Tensor

from fastweight.compat._servers import (
    check_softplus,
    gated_problem,
    packed_decoder,
    reading,
    step_pool,
)
from fastweight.engines.delta.operator import by_chunks
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import serve
from fastweight.engines.step.prefill import keep_checkpoints
from fastweight.ops.delta_arguments import Options, Raw, checked_problem
from fastweight.ops.pool_arguments import (
    check_checkpoints,
    check_pool,
    refuse_gradients,
)
from fastweight.runtime.buffer import computed, nothing
from fastweight.runtime.checks import check_tensor, check_writable, fail
from fastweight.runtime.plan import planned
from fastweight.runtime.rows import overwrite

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]


def _output_view(buffer: Tensor, v: Tensor) -> Tensor:
    check_tensor("core_attn_out", buffer, "elements", (None,), (v.dtype,), v.device)
    check_writable("core_attn_out", buffer)
    if buffer.numel() < v.numel():
        raise fail("core_attn_out", f"at least {v.numel()} elements", buffer.numel())
    return buffer[: v.numel()].reshape(v.shape)


def _token_rows(v: Tensor, offsets: Tensor | None) -> Tensor:
    """For each sequence, T + 1 indices from that of its first token on."""
    batch, tokens = v.shape[:2]
    starts = torch.arange(batch, device=v.device) * tokens if offsets is None else offsets[:-1]
    return starts[:, None] + torch.arange(tokens + 1, device=v.device)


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
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. `chunk_indices` and `chunk_offsets` are not needed.

    o is written to the start of a flat `core_attn_out`. `checkpoint_state[n]` gets the state after
    `checkpoint_offsets[n]` tokens, if that is a positive multiple of 64 below the length.
    """
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first=True)
    p = checked_problem((q, k, v, g, beta), options, initial_state)
    if checkpoint_state is not None or checkpoint_offsets is not None:
        names = "checkpoint_state", "checkpoint_offsets"
        check_checkpoints(names, checkpoint_state, checkpoint_offsets, p)
    out = None if core_attn_out is None else _output_view(core_attn_out, p.v)
    o, final_state = by_chunks(p, bool(output_final_state))
    if checkpoint_state is not None and checkpoint_offsets is not None:
        computed(keep_checkpoints, p, checkpoint_offsets, 1, checkpoint_state, like=nothing)
    if out is not None:
        computed(overwrite, out, o, like=nothing)
    return o if out is None else out, final_state


def _step(
    p: Problem, pool: Any, in_place: bool, slots: Tensor | None, resume: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, and the pool or else a new `[B * T, Hv, V, K]` of each token's state."""
    (batch, tokens), out = p.v.shape[:2], p.v.new_empty(p.v.shape)
    if in_place:
        step_pool(p, out, pool, slots, resume, first_slot=1)
        return out, pool

    refuse_gradients(p, initial_state=pool)
    check_pool("initial_state", pool, p, written=False)
    shape = p.sequences, tokens + 1
    rows = computed(
        _token_rows, p.v, p.cu_seqlens, like=lambda: out.new_empty(shape, dtype=torch.long)
    )
    # Without slots, a sequence's state is the one at the index of its first token.
    r = reading(p, pool, rows[:, 0] if slots is None else slots, resume, int(slots is not None))
    states = pool.new_full((batch * tokens, *pool.shape[1:]), 0)
    serve(p, r._replace(out=out, snapshots=states[:, None], rows=rows[:, :tokens]))
    return out, states


@planned
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode from the pool `initial_state`. Padding gives zeros.

    `ssm_state_indices` is `[N]`, or `[N, tokens]` with a slot for each draft token's state. A
    sequence then resumes from column `num_accepted_tokens[n] - 1`. Returns o and the pool or,
    without `inplace_final_state`, o and each token's state.
    """
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first=True)
    p = checked_problem((q, k, v, g, beta), options, recurrent=True)
    return _step(p, initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens)


@planned
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_recurrent_gated_delta_rule` from the raw gate `a` and beta `b`."""
    check_softplus("beta", beta, "threshold", threshold)
    if beta_scale not in (1, 2):
        raise fail("beta_scale", "1 or 2, as fastweight supports no other", beta_scale)
    raw = Raw(
        A_log=A_log, dt_bias=dt_bias, allow_neg_eigval=beta_scale == 2, lower_bound=lower_bound
    )
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens)
    p = gated_problem((q, k, v, a, b), options, raw, per_channel=is_kda)
    return _step(p, initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens)


fused_recurrent_gated_delta_rule_packed_decode = packed_decoder(__name__, first_slot=1)
