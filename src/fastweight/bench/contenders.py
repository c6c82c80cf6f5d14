"""fastweight and its peers behind one signature. A peer is imported only in its own process."""

import importlib
import inspect
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.bench import serving_peers
from fastweight.bench.serving_peers import Server
from fastweight.testing.accuracy import Operator
from fastweight.testing.inputs import Arguments
from fastweight.testing.serving import DECODE, SNAPSHOTS, TASKS, VERIFY

OURS = "fastweight"


class Contender(NamedTuple):
    """`convert` turns our arguments into the ones it prefers, outside the timed region."""

    module: str
    distribution: str
    load: Callable[[Any], Operator] | None  # its operator for a case
    convert: Callable[[Arguments], Arguments] = dict
    needs_gpu: bool = True
    has_backward: bool = True
    has_all: bool = False  # every model and form, and fused gates
    server: Server | None = None
    tasks: tuple[str, ...] = ()  # those that its server does


def _fla(case: Any) -> Operator:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it hands its calls to FlashQLA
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


def _flashinfer_arguments(arguments: Arguments) -> Arguments:
    """It has no batch axis, takes the decay rather than its log, and holds states value-first."""
    converted = arguments | {name: arguments[name][0] for name in ("q", "k", "v", "g", "beta")}
    state = arguments["initial_state"].mT.contiguous()
    return converted | {"g": converted["g"].exp(), "initial_state": state}


def _transformers(_: Any) -> Operator:
    from transformers.models.qwen3_next import modeling_qwen3_next

    # Its decorator would hand the call to fla.
    fallback = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)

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
    tensors = {name: arguments[name] for name in ("q", "k", "v", "g", "beta", "initial_state")}
    return tensors | {"offsets": arguments["cu_seqlens"].tolist()}


CONTENDERS = {
    OURS: Contender(
        OURS,
        OURS,
        lambda case: case.operator,
        needs_gpu=False,
        has_all=True,
        server=serving_peers.ours,
        tasks=TASKS,
    ),
    "fla": Contender("fla", "fla-core", _fla, has_all=True),
    "flashqla": Contender("flash_qla", "flash-qla", _flashqla),
    "flashinfer": Contender(
        "flashinfer",
        "flashinfer-python",
        _flashinfer,
        _flashinfer_arguments,
        has_backward=False,
        server=serving_peers.flashinfer,
        tasks=(DECODE, SNAPSHOTS, VERIFY),
    ),
    "sglang": Contender(
        "sglang", "sglang", None, server=serving_peers.sglang, tasks=(DECODE, SNAPSHOTS)
    ),
    "transformers": Contender(
        "transformers", "transformers", _transformers, _transformers_arguments, needs_gpu=False
    ),
}
PEERS = tuple(name for name in CONTENDERS if name != OURS)
