"""States inside sequences, as prefix caches keep them."""

import torch
from torch import Tensor

from fastweight.engines.delta import operator
from fastweight.engines.delta.problem import Problem
from fastweight.runtime.rows import write_rows

CHUNK = operator.STATE_SPACING


def _packed(p: Problem) -> tuple[Problem, Tensor]:
    """The problem with its rows packed, and its offsets."""
    p = p.packed()
    assert p.cu_seqlens is not None
    return p, p.cu_seqlens.long()


def chunk_states(p: Problem, count: int | None = None, firsts: Tensor | None = None) -> Tensor:
    """The `[chunks, Hv, V, K]` states that enter each chunk. Chunks restart in each sequence.

    Without `count`, packed lengths are read on the host. `firsts` has each sequence's first row.
    Rows of no chunk hold anything.
    """
    if p.cu_seqlens is None:
        count = p.v.shape[0] * -(-p.v.shape[1] // CHUNK)
    p, offsets = _packed(p)
    counts = -(-offsets.diff() // CHUNK)
    count = int(counts.sum()) if count is None else count
    if count == 0 or p.v.shape[1] == 0:
        return p.v.new_zeros(count, *p.v.shape[2:], p.k.shape[3])
    firsts = counts.cumsum(0) - counts if firsts is None else firsts[: len(counts)].long()
    rows = torch.arange(count, device=offsets.device)
    owners = (torch.searchsorted(firsts, rows, right=True) - 1).clamp(min=0)
    positions = (offsets[owners] + (rows - firsts[owners]) * CHUNK).clamp(0, p.v.shape[1] - 1)
    return operator.states_at(p, positions, owners, p.v.dtype)


def keep_checkpoints(p: Problem, tokens: Tensor, least: int, buffer: Tensor) -> None:
    """Write to `buffer[n]` the unrounded state after `tokens[n]` tokens of sequence n.

    Only multiples of the chunk are kept, from `least` on and below the sequence's length.
    """
    p, offsets = _packed(p)
    wanted = (tokens >= least) & (tokens % CHUNK == 0) & (tokens < offsets.diff())
    # Each sequence becomes two, and the first of them ends at the checkpoint.
    bounds = torch.stack([offsets[:-1], offsets[:-1] + tokens.where(wanted, 0)], 1).flatten()
    halves = p._replace(
        cu_seqlens=torch.cat([bounds, offsets[-1:]]),
        initial_state=None if p.initial_state is None else p.initial_state.repeat_interleave(2, 0),
    )
    states = operator.CHUNKED.forward(halves, True)[1]
    assert states is not None
    write_rows(buffer, (torch.arange(len(wanted), device=wanted.device),), wanted, states[::2])
