"""The Gated DeltaNet functions that SGLang 1.0 calls. States are value-first, and slot -1 pads."""

from torch import Tensor

from fastweight.compat._servers import check_softplus, gated_problem, packed_decode, refuse_options
from fastweight.compat._states import CHUNK, chunk_states, keep_checkpoints
from fastweight.engines.delta.operator import CHUNKED
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.indices import check_indices, check_places
from fastweight.engines.step.operator import serve
from fastweight.engines.step.request import Request
from fastweight.ops import recurrent
from fastweight.ops.delta_arguments import check_states, checked_problem
from fastweight.ops.pool_arguments import check_per_sequence, check_pool, refuse_gradients
from fastweight.ops.serving import update_request
from fastweight.runtime.buffer import computed
from fastweight.runtime.checks import INDICES, check_tensor, check_writable, may_read
from fastweight.runtime.places import read_rows, write_rows
from fastweight.runtime.plan import planned

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]


@planned
def _checked_prefill(
    tokens: tuple[Tensor, ...],
    *,
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None,
    pool: Tensor | None,
    slots: Tensor | None,
    writes_back: bool,
    **optional: Tensor | None,
) -> Problem:
    """What metadata can show. The rest of a prefill depends on the lengths' values."""
    q, k, v, g, beta = tokens
    p = checked_problem(
        q, k, v, g, beta, scale, None, normalize, cu_seqlens=cu_seqlens, state_v_first=True
    )
    out, track_state, (batch, length, *head), device = (
        optional["out"],
        optional["track_state"],
        v.shape,
        v.device,
    )
    refuse_gradients(p, initial_state=pool, out=out, track_state=track_state)
    if pool is not None:
        check_pool("initial_state", pool, p, writes_back)
        check_per_sequence("initial_state_indices", slots, p)
    if out is not None or optional["output_indices"] is not None:
        check_tensor("out", out, "B, tokens, Hv, V", (1, None, *head), (p.v.dtype,), device)
        check_writable("out", out)
        check_tensor(
            "output_indices",
            optional["output_indices"],
            "B * T",
            (batch * length,),
            INDICES,
            device,
        )
    if track_state is not None or optional["track_chunk_idx"] is not None:
        check_states("track_state", track_state, "N", (p.sequences,), p.k, p.v, True)
        check_writable("track_state", track_state)
        check_per_sequence("track_chunk_idx", optional["track_chunk_idx"], p)
    for name, axes, sizes in (
        ("chunk_indices", "chunks, 2", (None, 2)),
        ("chunk_offsets", "N+1", (p.sequences + 1,)),
    ):
        if optional[name] is not None:
            check_tensor(name, optional[name], axes, sizes, INDICES, device)
    return p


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
    pool, slots = initial_state, initial_state_indices
    p = _checked_prefill(
        (q, k, v, g, beta),
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        pool=pool,
        slots=slots,
        writes_back=inplace_update,
        out=out,
        output_indices=output_indices,
        track_state=track_state,
        track_chunk_idx=track_chunk_idx,
        chunk_indices=chunk_indices,
        chunk_offsets=chunk_offsets,
    )
    check_indices(p, Request(pool=pool, slots=slots, writes_back=bool(inplace_update)))
    if out is not None and output_indices is not None and may_read(p.v):
        check_places("output_indices", output_indices.cpu(), 0, out.shape[1], True)

    if pool is not None and slots is not None:
        real = (slots >= 0) & (slots < len(pool))
        p = p._replace(initial_state=read_rows(pool, slots, real))
    o, final = CHUNKED.forward(p, True)
    h = chunk_states(p, None if chunk_indices is None else len(chunk_indices), chunk_offsets)
    if track_state is not None and track_chunk_idx is not None:
        keep_checkpoints(p, track_chunk_idx.long() * CHUNK, 0, track_state)
    if inplace_update and pool is not None and slots is not None and final is not None:
        if cu_seqlens is not None:
            real &= cu_seqlens.diff() > 0
        write_rows(pool, (slots,), real, final)
    if out is not None and output_indices is not None:
        inside = (output_indices >= 0) & (output_indices < out.shape[1])
        write_rows(out[0], (output_indices,), inside, o.flatten(0, 1))
    return o if out is None else out, None, h.unflatten(0, (len(o), len(h) // max(len(o), 1)))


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
    return recurrent.fused_recurrent_gated_delta_rule(
        *(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        use_qk_l2norm_in_kernel,
        state_v_first=True,
    )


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
    """`fastweight.fused_recurrent_gated_delta_rule_update` from the raw gate `a` and beta `b`.

    Tokens after the last packed sequence, which pad a CUDA graph, give zeros.
    """
    check_softplus("softplus_beta", softplus_beta, "softplus_threshold", softplus_threshold)
    refuse_options(
        lower_bound=lower_bound,
        cache_ring=cache_ring,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
        ring_indices=ring_indices,
        match_cutedsl_decode=match_cutedsl_decode,
        u_states_buffer=u_states_buffer,
        k_states_buffer=k_states_buffer,
        g_states_buffer=g_states_buffer,
    )
    gates = a, b, A_log, dt_bias
    p = gated_problem((q, k, v), gates, scale, use_qk_l2norm_in_kernel, cu_seqlens, is_kda)
    if round_beta_to_input_dtype:
        p = p._replace(beta=computed(Tensor.sigmoid, p.beta), beta_ceiling=None)
    out = p.v.new_empty(p.v.shape)
    request = update_request(
        *(p, initial_state_source, initial_state_indices, not disable_state_update),
        *(intermediate_states_buffer, intermediate_state_indices, cache_steps),
        *(retrieve_parent_token, out),
    )
    serve(p, request._replace(spare_tokens=cu_seqlens is not None))
    return out


@planned
def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode one token for each row of `mixed_qkv`. Returns `out` and the pool `initial_state`."""
    return packed_decode(
        *(mixed_qkv, (a, b, A_log, dt_bias), scale, initial_state, out, ssm_state_indices),
        use_qk_l2norm_in_kernel,
        first_slot=0,
    )
