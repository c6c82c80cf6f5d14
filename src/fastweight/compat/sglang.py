"""The Gated DeltaNet functions that SGLang 1.0 calls. States are value-first, and slot -1 pads."""

from typing import Any

from torch import Tensor

from fastweight.compat._servers import check_softplus, gated_problem, packed_decoder, refuse_options
from fastweight.compat._states import chunk_states
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import RECURRENT, serve
from fastweight.engines.step.prefill import check_slots, prefill
from fastweight.engines.step.request import Request, check_distinct, check_range
from fastweight.ops.delta_arguments import Options, Raw, checked_problem
from fastweight.ops.pool_arguments import (
    bounded_length,
    check_checkpoints,
    check_per_sequence,
    check_pool,
    refuse_gradients,
    row_count,
)
from fastweight.ops.serving import checked_update
from fastweight.runtime.buffer import computed
from fastweight.runtime.checks import INDICES, check_tensor, check_writable, fail, may_read
from fastweight.runtime.constants import CHECKPOINT_SPACING
from fastweight.runtime.plan import planned
from fastweight.runtime.rows import first_rows, write_rows

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]
Pair = tuple[Any, Any]  # of optional tensors


def _prefill(p: Problem, r: Prefill, chunks: Pair, tracked: Tensor | None, mapped: Pair) -> Tensor:
    """It returns h, whose shape depends on the lengths. So it is one action of a plan."""
    out, rows = mapped
    check_slots(p, r)
    if out is not None and may_read(p.v):
        check_range("output_indices", rows, out.shape[1])
        check_distinct("output_indices", rows.tolist(), 0)
    count = None if chunks[0] is None else len(chunks[0])
    h = chunk_states(p._replace(initial_state=r.first_states()), count, firsts=chunks[1])
    prefill(
        p,
        r._replace(
            checkpoint_tokens=None if tracked is None else tracked.long() * CHECKPOINT_SPACING
        ),
    )
    if out is not None:
        write_rows(out[0], (rows,), (rows >= 0) & (rows < out.shape[1]), r.out.flatten(0, 1))
    return h.unflatten(0, (len(r.out), len(h) // max(len(r.out), 1)))


@planned
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Prefill from and into the pool `initial_state`. Returns `(o, None, h)`.

    `h` `[B, chunks, Hv, V, K]`, in the dtype of k, holds the state that enters each chunk of 64
    tokens. Packed lengths are read on the host, unless `chunk_indices` gives the number of chunks.
    `track_state[n]` gets the one that enters chunk `track_chunk_idx[n]`, unrounded.
    """
    refuse_options(head_first=head_first)
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first=True)
    p, pool = checked_problem((q, k, v, g, beta), options), initial_state
    batch, tokens, *head = v.shape
    refuse_gradients(p, initial_state=pool, out=out, track_state=track_state)
    if pool is not None:
        check_pool("initial_state", pool, p, inplace_update)
        check_per_sequence("initial_state_indices", initial_state_indices, p)
    if out is not None or output_indices is not None:
        check_tensor("out", out, "B, tokens, Hv, V", (1, None, *head), (p.v.dtype,), v.device)
        check_writable("out", out)
        check_tensor(
            "output_indices", output_indices, "B * T", (batch * tokens,), INDICES, v.device
        )
    if track_state is not None or track_chunk_idx is not None:
        check_checkpoints(("track_state", "track_chunk_idx"), track_state, track_chunk_idx, p)
    if chunk_indices is not None:
        check_tensor("chunk_indices", chunk_indices, "chunks, 2", (None, 2), INDICES, v.device)
    if chunk_offsets is not None:
        rows = row_count(chunk_offsets, p.sequences + 1)
        check_tensor("chunk_offsets", chunk_offsets, "N+1", (rows,), INDICES, v.device)

    o, slots = p.v.new_empty(p.v.shape), None if pool is None else initial_state_indices
    r = Prefill(o, pool, first_rows(slots, p.sequences), checkpoints=track_state)
    r = r._replace(writes_back=bool(inplace_update))
    tables = (chunk_indices, chunk_offsets), track_chunk_idx, (out, output_indices)
    h = computed(_prefill, p, r, *tables, like=lambda: o.new_empty(()))  # it is only returned
    return o if out is None else out, None, h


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
) -> tuple[Tensor, Tensor | None]:
    """`fastweight.fused_recurrent_gated_delta_rule` with states `[N, Hv, V, K]`."""
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first=True)
    p = checked_problem((q, k, v, g, beta), options, initial_state, recurrent=True)
    return RECURRENT.forward(p, bool(output_final_state))


def _keeping_updates(p: Problem, r: Request, u: Any, k: Any, g: Any) -> Request:
    """The server replays the accepted tokens of a chain from these."""
    (heads, value_dim), device = p.v.shape[2:], p.v.device
    if r.parents is not None or p.g.ndim == 4:
        raise fail("u_states_buffer", "None for a tree, and with is_kda", "a tensor")
    shape = None, None, heads, value_dim
    check_tensor("u_states_buffer", u, "rows, steps, Hv, V", shape, device=device)
    sizes = *u.shape[:3], p.k.shape[3]
    check_tensor("k_states_buffer", k, "rows, steps, Hv, K", sizes, device=device)
    check_tensor("g_states_buffer", g, "rows, steps, Hv", u.shape[:3], device=device)
    for name, x in {"u_states_buffer": u, "k_states_buffer": k, "g_states_buffer": g}.items():
        check_writable(name, x)
        refuse_gradients(p, **{name: x})
    check_per_sequence("intermediate_state_indices", r.rows, p)
    longest = bounded_length("u_states_buffer", u.shape[1], p, r.longest)
    return r._replace(updates=u, keys=k, log_gates=g, longest=longest)


@planned
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> Tensor:
    """`fastweight.fused_recurrent_gated_delta_rule_update` from the raw gate `a` and beta `b`."""
    check_softplus("softplus_beta", softplus_beta, "softplus_threshold", softplus_threshold)
    refuse_options(
        cache_ring=cache_ring,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
        ring_indices=ring_indices,
        match_cutedsl_decode=match_cutedsl_decode,
    )
    options = Options(scale, use_qk_l2norm_in_kernel, cu_seqlens)
    raw = Raw(A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    p = gated_problem((q, k, v, a, b), options, raw, is_kda)
    if round_beta_to_input_dtype:
        p = p._replace(beta=computed(Tensor.sigmoid, p.beta), beta_ceiling=None)
    out = p.v.new_empty(p.v.shape)
    r = Request(out, pool=initial_state_source, slots=initial_state_indices)
    r = r._replace(snapshots=intermediate_states_buffer, rows=intermediate_state_indices)
    r = r._replace(parents=retrieve_parent_token, writes_back=not disable_state_update)
    r = checked_update(p, r, cache_steps)
    buffers = u_states_buffer, k_states_buffer, g_states_buffer
    if any(x is not None for x in buffers):
        r = _keeping_updates(p, r._replace(rows=intermediate_state_indices), *buffers)
    serve(p, r)
    return out


fused_recurrent_gated_delta_rule_packed_decode = packed_decoder(__name__, first_slot=0)
