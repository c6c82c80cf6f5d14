"""fastweight and its peers behind one signature. A peer is imported only in its own process."""

import importlib
import inspect
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight import chunk_gated_delta_rule
from fastweight.bench import serving_peers
from fastweight.bench.accuracy import Operator
from fastweight.bench.cases import Arguments
from fastweight.bench.diagonal import DiagonalCase
from fastweight.bench.serving import DECODE, SNAPSHOTS, TASKS, VERIFY
from fastweight.bench.serving_peers import Server

OURS = "fastweight"


class Contender(NamedTuple):
    """`convert` turns our arguments into the ones it prefers, outside the timed region."""

    module: str
    distribution: str
    load: Callable[[], Operator] | None  # its chunked operator
    convert: Callable[[Arguments], Arguments] = dict
    needs_gpu: bool = True
    has_backward: bool = True
    has_fused: bool = False
    server: Server | None = None
    tasks: tuple[str, ...] = ()  # those that its server does
    diagonal: Callable[[DiagonalCase], Operator] | None = None


def _fla() -> Operator:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it hands its calls to FlashQLA
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule as operator

    return operator


def _fla_diagonal(case: DiagonalCase) -> Operator:
    operator = getattr(importlib.import_module(f"fla.ops.{case.model}"), case.function)
    if case.function == "fused_recurrent_gla":
        return lambda g, **arguments: operator(gk=g, **arguments)
    return operator


def _flashqla() -> Operator:
    from flash_qla import chunk_gated_delta_rule as operator

    return operator


def _flashinfer() -> Operator:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule as prefill

    def operator(**arguments: Any) -> tuple[Tensor, Tensor]:
        o, state = prefill(**arguments)
        return o[None], state.mT

    return operator


def _flashinfer_arguments(arguments: Arguments) -> Arguments:
    """It has no batch axis, takes the decay rather than its log, and holds states value-first."""
    converted = arguments | {name: arguments[name][0] for name in ("q", "k", "v", "g", "beta")}
    state = arguments["initial_state"].mT.contiguous()
    return converted | {"g": converted["g"].exp(), "initial_state": state}


def _transformers() -> Operator:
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
        lambda: chunk_gated_delta_rule,
        needs_gpu=False,
        has_fused=True,
        server=serving_peers.ours,
        tasks=TASKS,
        diagonal=lambda case: case.operator,
    ),
    "fla": Contender("fla", "fla-core", _fla, has_fused=True, diagonal=_fla_diagonal),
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
