"""A pool's slots in PyTorch: reading, writing, folding and committing. Any device.

Writes go under inference mode, in which the pool may have been made.
"""

import torch
from torch import Tensor

from fastweight.engines.pool.storage import DEFERRED, DRAFTED, PENDING, SIDE, Storage
from fastweight.runtime.decay import Decay


def or_spare(pool: Storage, slots: Tensor, wanted: Tensor | bool = True) -> Tensor:
    """int64 slots, with the spare one for padding and for those that are not wanted."""
    return slots.long().where((slots >= 0) & (slots < pool.spare_slot) & wanted, pool.spare_slot)


def pending_steps(pool: Storage, slots: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first `most` as keys decayed to the present, and updates. Then the sum of their gates."""
    stale = torch.arange(most, device=slots.device) >= pool.marks[slots, 0, PENDING, None]
    keys, updates, gates = (
        table[:, :, :most][slots].masked_fill_(stale[:, None, :, None], 0)
        for table in (pool.keys, pool.updates, pool.log_gates)
    )
    sums = gates.flip(2).cumsum(2).flip(2)
    keys[:, :, :-1] *= sums[:, :, 1:].exp()
    return keys, updates, sums[:, :, :1]


def _folded(pool: Storage, slots: Tensor) -> Tensor:
    keys, updates, total = pending_steps(pool, slots, pool.keys.shape[2])
    states = pool.states[slots].to(keys.dtype)
    Decay.of(total).apply(states, out=states)
    states.flatten(0, 1).baddbmm_(updates.flatten(0, 1).mT, keys.flatten(0, 1))
    return states


def fold_where_due(pool: Storage, slots: Tensor) -> None:
    """On a CPU a slot at a time, which then stays in the cache."""
    due = pool.marks[slots, 0, PENDING] >= DEFERRED
    for part in slots[due][:, None] if slots.is_cpu else [or_spare(pool, slots, due)]:
        pool.states[part] = _folded(pool, part).to(pool.states.dtype)
        pool.marks[:, :, PENDING].index_fill_(0, part, 0)


def current_windows(pool: Storage, slots: Tensor) -> tuple[Tensor, Tensor]:
    """As an index of `pool.windows`."""
    return slots, pool.marks[slots, 0, SIDE].long()


def read(pool: Storage, slots: Tensor, alone: bool | None = False) -> tuple[Tensor, Tensor]:
    """With `alone`, no slot's bits depend on the others."""
    slots = or_spare(pool, slots)
    parts = slots.split(1) if alone and len(slots) else ()
    states = torch.cat([_folded(pool, x) for x in parts]) if parts else _folded(pool, slots)
    padding = (slots == pool.spare_slot)[:, None, None]
    conv_states = pool.windows[current_windows(pool, slots)].masked_fill_(padding, 0)
    return conv_states.mT, states.masked_fill_(padding[..., None], 0).mT


@torch.inference_mode()
def write(pool: Storage, slots: Tensor, conv_states: Tensor | None, states: Tensor | None) -> None:
    slots = or_spare(pool, slots)
    real = slots < pool.spare_slot
    rows = real if slots.is_cpu and not real.all() else slice(None)
    slots = slots[rows]
    for table, given in (pool.windows[:, 0], conv_states), (pool.states, states):
        if given is None:
            table.index_fill_(0, slots, 0)
        else:
            table[slots] = given[rows].mT.to(table.dtype)
    pool.marks.index_fill_(0, slots, 0)


def earlier_inputs(parents: Tensor, tokens: Tensor, reach: int) -> Tensor:
    """`[N, tokens, reach + 1]`: what each one's convolution reads, of a window and a draft."""
    columns = [tokens]
    for _ in range(reach):
        parent = parents.gather(1, columns[0].clamp(min=0))
        columns.insert(0, parent.where(columns[0] >= 0, columns[0] - 1))
    return torch.stack(columns, 2) + reach


def ancestry(parents: Tensor) -> Tensor:
    """`[N, T, T]`: where column j is on the path to row i."""
    token = torch.arange(parents.shape[1], device=parents.device)
    leap = parents.where(parents >= 0, token)[:, :, None].expand(-1, -1, len(token))
    related = (token[:, None] == token).expand_as(leap)
    for _ in range((len(token) - 1).bit_length()):
        related, leap = related | related.gather(1, leap), leap.gather(1, leap)
    return related


def _advance(pool: Storage, slots: Tensor, accepted: Tensor) -> None:
    """The steps of each path move together, after the pending ones."""
    parents, rows = pool.draft_parents[slots].long(), torch.arange(len(slots), device=slots.device)
    path = ancestry(parents)[rows, accepted]
    depths = path.sum(1)
    tokens = path.int().argsort(dim=1, descending=True, stable=True)
    tokens = tokens[:, : int(depths.max())] if slots.is_cpu else tokens
    first = pool.marks[slots, :1, PENDING].long().clamp(max=DEFERRED - 1)  # as the spare's may be
    places = first + torch.arange(tokens.shape[1], device=slots.device)
    for table in pool.keys, pool.updates, pool.log_gates:
        table[slots[:, None], :, places] = table[slots[:, None], :, first + tokens]
    pool.marks[slots, :, PENDING] = (first + depths[:, None]).int()

    current, reach = current_windows(pool, slots), pool.windows.shape[2]
    inputs = earlier_inputs(parents, accepted[:, None], reach)[:, 0, 1:]
    kept = pool.windows[current][rows[:, None], inputs.clamp(max=reach - 1)]
    drafted = pool.draft_inputs[slots[:, None], (inputs - reach).clamp(min=0)]
    pool.windows[current] = kept.where(inputs[:, :, None] < reach, drafted)


@torch.inference_mode()
def commit(pool: Storage, slots: Tensor, accepted: Tensor) -> None:
    slots = or_spare(pool, slots)
    moves = (accepted >= 0) & (accepted < pool.marks[slots, 0, DRAFTED])
    moving, accepted = or_spare(pool, slots, moves), accepted.long().where(moves, 0)
    if slots.is_cpu:
        moving, accepted = (x[moving < pool.spare_slot] for x in (moving, accepted))
    if len(moving) and pool.max_draft:
        _advance(pool, moving, accepted)
    pool.marks[:, :, DRAFTED].index_fill_(0, slots, 0)
