"""The peers' serving kernels. Each takes a task's arguments, and returns a call for given slots."""

from collections.abc import Callable

from torch import Tensor, cat

from fastweight.testing.inputs import Arguments
from fastweight.testing.serving import DECODE, serve

Step = Callable[[Tensor], Tensor]
Server = Callable[[str, Arguments], Step]


def ours(task: str, arguments: Arguments) -> Step:
    return lambda slots: serve(task, arguments | {"initial_state_indices": slots})


def _value_first(arguments: Arguments) -> Tensor:
    """The pool, laid out as the peers need it. The arguments keep a view of it."""
    if arguments.get("state_v_first"):
        return arguments["initial_state_source"]
    pool = arguments["initial_state_source"].mT.contiguous()
    arguments["initial_state_source"] = pool.mT
    return pool


def sglang(task: str, arguments: Arguments) -> Step:
    """The two kernels that its server calls."""
    from sglang.kernels.ops.attention.fla.fused_recurrent import (
        fused_recurrent_gated_delta_rule_packed_decode as decode,
    )
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update as update,
    )

    pool = _value_first(arguments)
    q, k, v, a, b, A_log, dt_bias = (
        arguments[name] for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias")
    )
    if task == DECODE:
        mixed, out = cat([x.flatten(1) for x in (q, k, v)], 1), v.new_empty(v.shape)
        fixed = mixed, a[:, 0], b[:, 0], A_log, dt_bias, k.shape[3] ** -0.5, pool, out
        return lambda slots: decode(*fixed, slots, True)[0]
    names = "intermediate_states_buffer", "intermediate_state_indices", "retrieve_parent_token"
    options = {name: arguments[name] for name in names}
    options |= {"use_qk_l2norm_in_kernel": True, "disable_state_update": True}
    options |= {"cache_steps": v.shape[1]}
    return lambda slots: update(A_log, a, dt_bias, 1.0, 20.0, q, k, v, b, pool, slots, **options)


def flashinfer(task: str, arguments: Arguments) -> Step:
    """Its drafts are chains. It takes raw gates in the dtype of v."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp

    arguments.pop("retrieve_parent_token", None)
    pool, v = _value_first(arguments), arguments["v"]
    arguments |= {name: arguments[name].to(v.dtype) for name in ("g", "beta")}
    fixed = {name: arguments[name] for name in ("q", "k", "v", "A_log", "dt_bias")}
    fixed |= {"a": arguments["g"], "b": arguments["beta"], "initial_state": pool}
    fixed |= {"output": v.new_empty(v.shape)}
    if task == DECODE:
        kernel, fixed["state"] = gated_delta_rule_decode_pretranspose, None
    else:
        kernel, fixed["disable_state_update"] = gated_delta_rule_mtp, True
        fixed["intermediate_states_buffer"] = arguments.get("intermediate_states_buffer")
    return lambda slots: kernel(**fixed, initial_state_indices=slots)[0]
