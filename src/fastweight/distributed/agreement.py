"""With `FASTWEIGHT_CHECK=1`, ranks compare their calls first, and all raise if one is wrong."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastweight.runtime.checks import check_gates, fail, may_read

_SHARED = "initial_state", "initial_keys", "initial_values", "A_log", "dt_bias", "bonus"
_OWN = "checkpoint_level", "batch_invariant"  # they change no result beyond rounding
_NAMES = {
    "normalize": "use_qk_l2norm_in_kernel",
    "beta_ceiling": "use_beta_sigmoid_in_kernel and allow_neg_eigval",
    "bonus": "u",
    "initial_keys": "initial_state[0]",
    "initial_values": "initial_state[1]",
}


def _described(name: str, x: object) -> object:
    if not isinstance(x, Tensor):
        return x
    if name == "cu_seqlens":
        return x.tolist()
    sizes = [
        str(size) if axis != 1 or name in _SHARED else "T" for axis, size in enumerate(x.shape)
    ]
    return f"{x.dtype} [{', '.join(sizes)}]"


def _gate_error(p: Any, start: int) -> str | None:
    offsets = None if p.cu_seqlens is None else (p.cu_seqlens - start).clamp(0, p.v.shape[1])
    try:
        check_gates(p._replace(cu_seqlens=offsets))
    except ValueError as error:
        return str(error)
    return None


def _gathered(x: Any, p: Any, group: Any) -> list[Any]:
    everyone: list[Any] = [None] * group.size()
    with torch.cuda.device(p.v.device.index if p.v.is_cuda else -1):
        dist.all_gather_object(everyone, x, group=group)
    return everyone


def check_agreement(p: Any, group: Any, lengths: Any, want_final: bool) -> None:
    if torch.compiler.is_compiling() or os.environ.get("FASTWEIGHT_CHECK") != "1":
        return
    if not may_read(p.v):
        return
    facts = {_NAMES.get(n, n): _described(n, x) for n, x in p._asdict().items() if n not in _OWN}
    facts["lengths"] = [*lengths] if isinstance(lengths, (list, tuple)) else lengths
    facts["output_final_state"] = bool(want_final)
    facts["requires_grad"] = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in p
    )
    calls, counts = zip(*_gathered((facts, p.v.shape[1]), p, group), strict=True)
    for rank, call in enumerate(calls):
        for name, expected in calls[0].items():
            if call.get(name) != expected:
                got = f"{call.get(name)} on rank {rank}"
                raise fail(name, f"the same on all ranks ({expected} on rank 0)", got)
    must_fit = lengths is not None or (p.cu_seqlens is not None and len(set(counts)) > 1)
    if must_fit and facts["lengths"] != [*counts]:
        raise fail("lengths", f"the tokens that each rank holds, {[*counts]}", lengths)
    start = sum(counts[: dist.get_rank(group)])
    for rank, error in enumerate(_gathered(_gate_error(p, start), p, group)):
        if error:
            raise ValueError(f"{error}, on rank {rank}")
