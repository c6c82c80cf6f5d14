"""The kernel that commits a path of each slot's draft. It never touches a written state."""

import triton
import triton.language as tl

from fastweight.engines.pool.kernels.layer import own_channels
from fastweight.engines.pool.kernels.slots import (
    DRAFTED_MARK,
    PENDING_MARK,
    SIDE_MARK,
    Place,
    find_place,
    mark,
    step_rows,
    window_of,
)
from fastweight.engines.pool.storage import Storage
from fastweight.tiles.pools import Indices, load_index
from fastweight.tiles.trees import is_on, paths_of

_MOVED = tl.constexpr(4)  # steps at a time


@triton.jit
def _members(depths: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The path's tokens at a column of depths."""
    token = tl.arange(0, depths.shape[0])[None, :]
    return tl.sum(tl.where(depths[None, :] == wanted, token, 0), 1)[:, None]


@triton.jit
def _move_steps(
    pool: Storage,
    place: Place,
    sources: tl.tensor,
    targets: tl.tensor,
    moves: tl.tensor,
    C: tl.constexpr,
) -> None:
    GATES: tl.constexpr = C.key_dim if C.channel_gate else 1
    of_keys, of_values = tl.arange(0, C.key_block)[None, :], tl.arange(0, C.value_width)[None, :]
    of_gates = tl.arange(0, C.key_block if C.channel_gate else 1)[None, :]
    keys = step_rows(pool.keys, place, sources, C.key_dim, C) + of_keys
    updates = step_rows(pool.updates, place, sources, C.value_dim, C) + of_values
    gates = step_rows(pool.log_gates, place, sources, GATES, C) + of_gates
    in_keys, in_values = moves & (of_keys < C.key_dim), moves & (of_values < C.value_dim)
    in_gates, shift = moves & (of_gates < GATES), targets - sources
    key, update, gate = (
        tl.load(keys, in_keys),
        tl.load(updates, in_values),
        tl.load(gates, in_gates),
    )
    tl.debug_barrier()  # one step's target may be another's source
    tl.store(keys + shift * C.key_dim, key, in_keys)
    tl.store(updates + shift * C.value_dim, update, in_values)
    tl.store(gates + shift * GATES, gate, in_gates)


@triton.jit
def commit_drafts(
    pool: Storage, slots: Indices, slot_count, parents: Indices, accepted: Indices, C: tl.constexpr
) -> None:
    """One program per slot and head. `parents` are the pool's. The path's steps move together."""
    place = find_place(slots, slot_count, C)
    if not place.is_real:
        return
    last = load_index(accepted, place.sequence, 0)
    drafted = tl.load(mark(pool, place, DRAFTED_MARK))
    pending, side = tl.load(mark(pool, place, PENDING_MARK)), tl.load(mark(pool, place, SIDE_MARK))
    token, paths = tl.arange(0, C.tokens), paths_of(parents, place.slot, C.tokens)
    tl.debug_barrier()
    tl.store(mark(pool, place, DRAFTED_MARK), 0)
    if (last < 0) | (last >= drafted):
        return
    is_member = is_on(tl.sum(tl.where(token == last, paths, 0)), token).to(tl.int32)
    count, depths = tl.sum(is_member), tl.cumsum(is_member, 0) * is_member - 1

    rows = tl.arange(0, C.window_rows)[:, None]
    wanted, inputs = count - C.reach + rows, ()
    kept = window_of(pool, place, side, C) + (C.reach + wanted) * C.channels
    given = pool.draft_inputs + (place.slot * C.max_draft + _members(depths, wanted)) * C.channels
    for part in tl.static_range(3):  # the compiler moves no load past a store
        own = own_channels(place, part, C)
        columns, inside = own[0][None, :], own[1][None, :] & (rows < C.reach)
        earlier = tl.load(kept + columns, inside & (wanted < 0), 0.0)
        inputs += (earlier + tl.load(given + columns, inside & (wanted >= 0), 0.0),)
    following = window_of(pool, place, 1 - side, C) + rows * C.channels
    for part in tl.static_range(3):
        own = own_channels(place, part, C)
        tl.store(following + own[0][None, :], inputs[part], own[1][None, :] & (rows < C.reach))

    for first in tl.range(0, count, _MOVED, num_stages=1):
        targets = first + tl.arange(0, _MOVED)[:, None]
        sources = _members(depths, targets)
        moves = (targets < count) & (sources != targets)
        _move_steps(pool, place, pending + sources, pending + targets, moves, C)
    tl.store(mark(pool, place, PENDING_MARK), pending + count)
    tl.store(mark(pool, place, SIDE_MARK), 1 - side)
