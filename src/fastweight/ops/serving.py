"""Serving from a pool of states: decoding, and speculative decoding over draft trees."""

from typing import Any

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.operator import serve
from fastweight.engines.step.request import Request
from fastweight.ops.delta_arguments import Options, Raw, checked_problem, has_channels
from fastweight.ops.pool_arguments import (
    bounded_length,
    check_out,
    check_per_sequence,
    check_pool,
    checked_snapshots,
    refuse_gradients,
    tree_length,
)
from fastweight.runtime.checks import fail
from fastweight.runtime.plan import planned


def _checked(tokens: Any, options: Options, first_name: str = "q") -> Problem:
    per_channel = has_channels(tokens[3])
    return checked_problem(
        tokens, options, channel_gate=per_channel, recurrent=True, first_name=first_name
    )


def _check_source(p: Problem, pool: Tensor | None, slots: Tensor | None, written: bool) -> None:
    check_pool("initial_state_source", pool, p, written)
    check_per_sequence("initial_state_indices", slots, p)


def checked_update(p: Problem, r: Request, cache_steps: int | None) -> Request:
    """Indices into a table that is not given are ignored."""
    refuse_gradients(
        p, initial_state_source=r.pool, intermediate_states_buffer=r.snapshots, out=r.out
    )
    longest = tree_length(r.parents, p)
    if r.pool is None:
        r = r._replace(slots=None, writes_back=False)
    else:
        _check_source(p, r.pool, r.slots, r.writes_back)
    if r.snapshots is None:
        return r._replace(rows=None, longest=longest)
    snapshots = checked_snapshots(r.snapshots, r.rows, cache_steps, p)
    longest = bounded_length("cache_steps", snapshots.shape[1], p, longest)
    return r._replace(snapshots=snapshots, longest=longest)


@planned
def fused_recurrent_gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    disable_state_update: bool = False,
    disable_output_calculation: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    *,
    out: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> Tensor:
    """Step sequences from their slots of a pool, in place. Inference only.

    Other arguments are those of `fused_recurrent_gated_delta_rule`, or of `fused_recurrent_kda`.

    Args:
        initial_state_source: the pool, `[slots, Hv, K, V]`. Without one, states start from zero.
        initial_state_indices: `[N]` slots. A negative one is padding: it starts from zero, and
            leaves the pool alone.
        disable_state_update: do not write the last token's state back.
        disable_output_calculation: skip o, and return an empty tensor.
        intermediate_states_buffer: `[rows, steps, Hv, K, V]`, for the state after each token.
        intermediate_state_indices: `[N]` rows of that buffer. A negative one is skipped.
        cache_steps: the steps that may be used, by default all.
        retrieve_parent_token: `[N, at least the longest sequence]`. Token t continues from the
            state of this earlier token of its sequence. Token 0, and -1, start from the pool.
        out: where to write o.

    Returns:
        o `[B, T, Hv, V]` in the dtype of v.

    Raises:
        ValueError: if an argument is wrong or requires grad. Nothing has then been written.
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
    p = _checked((q, k, v, g, beta), options)
    if out is None:
        out = None if disable_output_calculation else p.v.new_empty(p.v.shape)
    elif disable_output_calculation:
        raise fail("out", "None with disable_output_calculation=True", "a value")
    else:
        check_out(out, p)
    r = Request(out, pool=initial_state_source, slots=initial_state_indices)
    r = r._replace(snapshots=intermediate_states_buffer, rows=intermediate_state_indices)
    r = r._replace(parents=retrieve_parent_token, writes_back=not disable_state_update)
    serve(p, checked_update(p, r, cache_steps))
    return p.v.new_empty((0,)) if out is None else out


@planned
def verify_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    retrieve_parent_token: Tensor | None = None,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> Tensor:
    """The outputs of draft tokens, from one read of each state. It writes no state.

    Arguments are those of `fused_recurrent_gated_delta_rule_update`. No parents mean a chain, and
    a packed chain needs `max_seqlen`, a bound on its lengths.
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
    p = _checked((q, k, v, g, beta), options)
    pool, slots, parents = initial_state_source, initial_state_indices, retrieve_parent_token
    refuse_gradients(p, initial_state_source=pool)
    _check_source(p, pool, slots, False)
    longest = tree_length(parents, p, max_seqlen)
    if longest is None and cu_seqlens is not None:
        raise fail("max_seqlen", "a bound on the lengths of a packed chain", None)
    out = p.v.new_empty(p.v.shape)
    serve(p, Request(out, pool=pool, slots=slots, parents=parents, longest=longest))
    return out


@planned
def commit_gated_delta_rule(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    accepted_token: Tensor,
    retrieve_parent_token: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> None:
    """Advance each slot in place, along the path from the root to token `accepted_token[n]`.

    -1 leaves a slot as it is. The other arguments are those of `verify_gated_delta_rule`.
    """
    raw = Raw(
        use_gate_in_kernel,
        A_log,
        dt_bias,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        lower_bound,
    )
    options = Options(None, use_qk_l2norm_in_kernel, cu_seqlens, state_v_first, raw)
    p = _checked((k, k, v, g, beta), options, first_name="k")
    pool, slots, parents = initial_state_source, initial_state_indices, retrieve_parent_token
    refuse_gradients(p, q=None, initial_state_source=pool)
    _check_source(p, pool, slots, True)
    check_per_sequence("accepted_token", accepted_token, p)
    request = Request(pool=pool, slots=slots, parents=parents, accepted=accepted_token)
    serve(p, request._replace(longest=tree_length(parents, p, max_seqlen), writes_back=True))
