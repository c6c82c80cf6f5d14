"""The state that enters each chunk, which SGLang's prefill returns."""

import torch
from torch import Tensor

from fastweight.engines.delta import operator
from fastweight.engines.delta.problem import Problem
from fastweight.runtime.constants import CHECKPOINT_SPACING as CHUNK


def chunk_states(p: Problem, count: int | None = None, firsts: Tensor | None = None) -> Tensor:
    """The `[chunks, Hv, V, K]` states that enter each chunk. Chunks restart in each sequence.

    Without `count`, packed lengths are read on the host. `firsts` has each sequence's first row.
    Rows of no chunk hold anything.
    """
    if p.cu_seqlens is None:
        count = p.v.shape[0] * -(-p.v.shape[1] // CHUNK)
    p, offsets = p.packed(), p.offsets()
    counts = -(-offsets.diff() // CHUNK)
    count = int(counts.sum()) if count is None else count
    if count == 0 or p.v.shape[1] == 0:
        return p.v.new_zeros(count, *p.v.shape[2:], p.k.shape[3])
    firsts = counts.cumsum(0) - counts if firsts is None else firsts[: len(counts)].long()
    rows = torch.arange(count, device=offsets.device)
    owners = (torch.searchsorted(firsts, rows, right=True) - 1).clamp(min=0)
    positions = (offsets[owners] + (rows - firsts[owners]) * CHUNK).clamp(0, p.v.shape[1] - 1)
    return operator.states_at(p, positions, owners, p.v.dtype)
