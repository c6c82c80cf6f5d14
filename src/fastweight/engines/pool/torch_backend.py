"""The PyTorch back end: which sequences are stepped, and which go through the chunked mixer.

On a device all go both ways, and those that the other way serves count as padding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastweight.engines.mixer.operator import MIXER
from fastweight.engines.mixer.problem import Problem
from fastweight.engines.pool import torch_steps
from fastweight.engines.pool.request import Request, unpacked
from fastweight.engines.pool.storage import Storage
from fastweight.engines.pool.torch_slots import commit, or_spare, read, write
from fastweight.runtime.groups import sequence_offsets
from fastweight.runtime.rows import write_rows

__all__ = ["commit", "read", "serve", "write"]


def _spans(p: Problem) -> tuple[Tensor, Tensor]:
    """Each sequence's first token among those of all rows, and its length."""
    offsets = sequence_offsets(p.qkv, p.cu_seqlens)
    return offsets[:-1], offsets.diff()


def _gathered(p: Problem, tokens: Tensor, cu_seqlens: Tensor | None = None) -> Problem:
    """With those tokens, which are counted over all rows."""
    index = tokens // p.qkv.shape[1], tokens % p.qkv.shape[1]
    return Problem._make([*(x[index] for x in p[:4]), *p[4:]])._replace(cu_seqlens=cu_seqlens)


def _scatter(out: Tensor, tokens: Tensor, wanted: Tensor, y: Tensor) -> None:
    index = tokens.flatten() // out.shape[1], tokens.flatten() % out.shape[1]
    write_rows(out, index, wanted.flatten(), y.flatten(0, 1))


def _mix(p: Problem, pool: Storage, slots: Tensor) -> Tensor:
    conv_states, states = read(pool, slots, p.batch_invariant)
    p = p._replace(
        conv_state=conv_states.contiguous(), recurrent_state=states.mT, state_v_first=True
    )
    y, conv_states, states = MIXER.forward(p, True)
    write(pool, slots, conv_states, states.mT)
    return y


@torch.inference_mode()
def prefill(p: Problem, pool: Storage, r: Request) -> None:
    """The sequences of more than one token. All other outputs become zeros."""
    starts, lengths = _spans(p)
    tokens = torch.arange(r.out.shape[:2].numel(), device=r.out.device)
    slots = or_spare(pool, r.slots, lengths > 1)
    served = slots < pool.spare_slot
    owners = torch.searchsorted(starts + lengths, tokens, right=True)
    wanted = pad(served, (0, 1))[owners]
    if not slots.is_cpu or (served.all() and len(slots)):
        y = _mix(p, pool, slots)
        torch.where(wanted.view(*y.shape[:2], 1, 1), y, y.new_zeros(()), out=r.out)
        return
    r.out.zero_()
    if served.any():
        tokens, offsets = tokens[None, wanted], pad(lengths[served].cumsum(0), (1, 0))
        y = _mix(_gathered(p, tokens, offsets), pool, slots[served])
        _scatter(r.out, tokens, tokens >= 0, y)


def _step(p: Problem, pool: Storage, r: Request, width: int) -> None:
    """Sequences of at most `width` tokens, as a dense batch of that width."""
    (starts, lengths), token = _spans(p), torch.arange(width, device=r.out.device)
    slots = or_spare(pool, r.slots, (lengths > 0) & (lengths <= width))
    parents = None
    if r.draft:
        parents = (token - 1).expand(len(slots), width)
    if r.parents is not None:
        parents = pad(r.parents.long(), (0, width - r.parents.shape[1]))
        parents = parents.where((parents >= 0) & (parents < token), -1)
    members = torch.arange(len(slots), device=slots.device)
    members = members[slots < pool.spare_slot] if slots.is_cpu else members
    # PyTorch's results depend on the shapes of a call, so invariance takes each sequence alone.
    for own in members.split(1 if p.batch_invariant else len(members)) if len(members) else ():
        wanted = (token < lengths[own, None]) & (slots[own, None] < pool.spare_slot)
        last = (starts + lengths)[own, None] - 1
        tokens = (starts[own, None] + token).minimum(last).clamp(min=0)
        tree = None if parents is None else parents[own]
        y = torch_steps.step(_gathered(p, tokens), pool, slots[own], tree, lengths[own])
        _scatter(r.out, tokens, wanted, y)


@torch.inference_mode()
def serve(p: Problem, *fields: Any) -> None:
    (pool, r), tokens = unpacked(fields), p.qkv.shape[1]
    if not r.out.numel():
        return
    if r.draft or tokens == 1:
        r.out.zero_()
    else:
        prefill(p, pool, r)
    if r.draft:
        _step(p, pool, r, pool.max_draft if p.batch_invariant else min(pool.max_draft, tokens))
    elif tokens == 1 or p.cu_seqlens is not None:
        _step(p, pool, r, 1)
