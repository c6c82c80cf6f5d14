"""fastweight and its peers behind one signature. A peer is imported only in its own process.

A `Server` takes a serving task's arguments, and returns a call for given slots.
"""

import importlib
import inspect
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, cat

from fastweight.bench import layer_peers, pool_peers
from fastweight.bench.pool_peers import Pooled, SlotCall
from fastweight.testing.accuracy import Operator, Results
from fastweight.testing.inputs import Arguments
from fastweight.testing.layer import LayerCase
from fastweight.testing.serving import DECODE, SNAPSHOTS, TASKS, VERIFY, serve

Server = Callable[[str, Arguments], SlotCall]


def _serve_ours(task: str, arguments: Arguments) -> SlotCall:
    return lambda slots: serve(task, arguments | {"initial_state_indices": slots})


def _value_first(arguments: Arguments) -> Tensor:
    """The pool, laid out as the peers need it. The arguments keep a view of it."""
    if arguments.get("state_v_first"):
        return arguments["initial_state_source"]
    pool = arguments["initial_state_source"].mT.contiguous()
    arguments["initial_state_source"] = pool.mT
    return pool


def _serve_sglang(task: str, arguments: Arguments) -> SlotCall:
    """The two kernels that its server calls."""
    from sglang.kernels.ops.attention.fla.fused_recurrent import (
        fused_recurrent_gated_delta_rule_packed_decode as decode,
    )

    pool = _value_first(arguments)
    q, k, v, a, b, A_log, dt_bias = (
        arguments[name] for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias")
    )
    if task == DECODE:
        mixed, out = cat([x.flatten(1) for x in (q, k, v)], 1), v.new_empty(v.shape)
        fixed = mixed, a[:, 0], b[:, 0], A_log, dt_bias, k.shape[3] ** -0.5, pool, out
        return lambda slots: decode(*fixed, slots, True)[0]
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update as update,
    )

    names = "intermediate_states_buffer", "intermediate_state_indices", "retrieve_parent_token"
    options = {name: arguments[name] for name in names}
    options |= {"use_qk_l2norm_in_kernel": True, "disable_state_update": True}
    options |= {"cache_steps": v.shape[1]}
    return lambda slots: update(A_log, a, dt_bias, 1.0, 20.0, q, k, v, b, pool, slots, **options)


def _serve_flashinfer(task: str, arguments: Arguments) -> SlotCall:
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


OURS, LOOP = "fastweight", "loop"  # the second is the token loop of `reference`


class Contender(NamedTuple):
    """`convert` turns our arguments into the ones it prefers, outside the timed region."""

    module: str
    distribution: str
    load: Callable[[Any], Operator] | None  # its operator for a case
    convert: Callable[[Arguments], Arguments] = dict
    needs_gpu: bool = True
    has_backward: bool = True
    has_all: bool = False  # every model and form, and fused gates
    forms: tuple[str, ...] = ("chunk_gated_delta_rule",)  # or else these, with plain gates
    fuses_bounded: bool = False  # and in its forward, with fused gates that have a lower bound
    server: Server | None = None
    tasks: tuple[str, ...] = ()  # those that its server does
    pooled: Pooled | None = None  # its whole mixer, from a pool
    restore: Callable[[Results], Results] = dict  # undoes `convert` on the gradients


def _fla(case: Any) -> Operator:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it hands its calls to FlashQLA
    if isinstance(case, LayerCase):
        return layer_peers.of_fla()[case.function]
    model = case.function.removeprefix("chunk_").removeprefix("fused_recurrent_")
    operator = getattr(importlib.import_module(f"fla.ops.{model}"), case.function)
    if case.function == "fused_recurrent_gla":
        return lambda g, **arguments: operator(gk=g, **arguments)
    return operator


def _flashqla(_: Any) -> Operator:
    from flash_qla import chunk_gated_delta_rule as operator

    return operator


def _flashinfer(_: Any) -> Operator:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule as prefill

    def operator(**arguments: Any) -> tuple[Tensor, Tensor]:
        o, state = prefill(**arguments)
        return o[None], state.mT

    operator.bare = prefill  # type: ignore[attr-defined]
    return operator


def _unbatched(arguments: Arguments) -> Arguments:
    """With no batch axis, and states value-first."""
    tokens = {name: arguments[name][0] for name in ("q", "k", "v", "g", "beta")}
    return arguments | tokens | {"initial_state": arguments["initial_state"].mT.contiguous()}


def _batched(results: Results) -> Results:
    gradients = {name: x for name, x in results.items() if name.startswith("d")}
    return results | {n: x.mT if n.endswith("state") else x[None] for n, x in gradients.items()}


def _flashinfer_arguments(arguments: Arguments) -> Arguments:
    """It takes the decay rather than its log."""
    return _unbatched(arguments | {"g": arguments["g"].exp()})


def _cudnn_arguments(arguments: Arguments) -> Arguments:
    """It has other names for the gate's options."""
    given = arguments | {"cu_seqlens": arguments["cu_seqlens"].int()}
    if given.pop("use_gate_in_kernel", False):
        given |= {"a_log": given.pop("A_log"), "gate_lower_bound": given.pop("lower_bound")}
        given["safe_gate"] = True
    return _unbatched(given)


def _cudnn(_: Any) -> Operator:
    from cudnn.linear_attention import kimi_delta_attention

    def operator(**arguments: Any) -> tuple[Tensor, Tensor]:
        o, state = kimi_delta_attention(**arguments, plan_name="kda_hopper_cuda")
        return o[None], state.mT

    return operator


def _fallback(form: str, model: str = "gdn") -> Operator:
    """The PyTorch function of transformers. Its decorator would hand the call to fla."""
    folder, name = {
        "gdn": ("qwen3_next", f"torch_{form}_gated_delta_rule"),
        "kda": ("kimi_linear", f"{form}_kimi_delta_attention"),
    }[model]
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    return inspect.unwrap(getattr(module, name))


def _serve_transformers(task: str, arguments: Arguments) -> SlotCall:
    """It has no pool, so the states are gathered and put back."""
    step, pool = _fallback("recurrent"), arguments["initial_state_source"]
    tokens = [arguments[name] for name in ("q", "k", "v", "g", "beta")]

    def call(slots: Tensor) -> Tensor:
        o, pool[slots] = step(*tokens, initial_state=pool[slots], output_final_state=True)
        return o

    return call


def _transformers(case: Any) -> Operator:
    if isinstance(case, LayerCase):
        return layer_peers.of_transformers()[case.function]
    fallback = _fallback("recurrent" if case.recurrent else "chunk", case.model)
    if not case.packed:
        return lambda q, k, v, **others: fallback(q, k, v, **others)

    def operator(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor,
        offsets: list[int],
    ) -> tuple[Tensor, Tensor]:
        if (group := v.shape[2] // q.shape[2]) > 1:
            q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        lengths = [end - start for start, end in pairwise(offsets)]
        if len(set(lengths)) == 1:
            dense = (x.view(len(lengths), -1, *x.shape[2:]) for x in (q, k, v, g, beta))
            o, state = fallback(*dense, initial_state=initial_state, output_final_state=True)
            return o.view(v.shape), state
        pieces = [torch.split(x, lengths, dim=1) for x in (q, k, v, g, beta)]
        runs = [
            fallback(*tokens, initial_state=state, output_final_state=True)
            for *tokens, state in zip(*pieces, torch.split(initial_state, 1), strict=True)
        ]
        return torch.cat([o for o, _ in runs], dim=1), torch.cat([state for _, state in runs])

    return operator


def _transformers_arguments(arguments: Arguments) -> Arguments:
    if "cu_seqlens" not in arguments:
        return arguments
    tensors = {name: arguments[name] for name in ("q", "k", "v", "g", "beta", "initial_state")}
    return tensors | {"offsets": arguments["cu_seqlens"].tolist()}


CONTENDERS = {
    OURS: Contender(
        OURS,
        OURS,
        lambda case: case.operator,
        needs_gpu=False,
        has_all=True,
        server=_serve_ours,
        tasks=TASKS,
        pooled=pool_peers.OF_OURS,
    ),
    "fla": Contender("fla", "fla-core", _fla, has_all=True),
    "flashqla": Contender("flash_qla", "flash-qla", _flashqla),
    "flashinfer": Contender(
        "flashinfer",
        "flashinfer-python",
        _flashinfer,
        _flashinfer_arguments,
        has_backward=False,
        server=_serve_flashinfer,
        tasks=(DECODE, SNAPSHOTS, VERIFY),
        pooled=pool_peers.OF_FLASHINFER,
    ),
    "cudnn": Contender(
        "cudnn",
        "nvidia-cudnn-frontend",
        _cudnn,
        _cudnn_arguments,
        forms=("chunk_kda",),
        fuses_bounded=True,
        restore=_batched,
    ),
    "sglang": Contender(
        "sglang",
        "sglang",
        None,
        server=_serve_sglang,
        tasks=(DECODE, SNAPSHOTS),
        pooled=pool_peers.OF_SGLANG,
    ),
    "transformers": Contender(
        "transformers",
        "transformers",
        _transformers,
        _transformers_arguments,
        needs_gpu=False,
        forms=("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda"),
        server=_serve_transformers,
        tasks=(DECODE,),
    ),
    LOOP: Contender(OURS, OURS, lambda case: case.reference, needs_gpu=False, has_all=True),
}
PEERS = tuple(name for name in CONTENDERS if name != OURS)
