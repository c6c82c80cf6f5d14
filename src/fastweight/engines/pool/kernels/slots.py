"""What a program of the pool's kernels works on: one value head of one slot. See `storage`.

Only that program touches the head's state, steps and marks. The heads of a key share a window, so a
call reads one of the slot's two windows and writes the other.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.pool.storage import DEFERRED, DRAFTED, PENDING, SIDE, Storage
from fastweight.tiles.decay import decayed, exp
from fastweight.tiles.integers import reveal
from fastweight.tiles.matmul import matmul, tf32_matmul
from fastweight.tiles.pools import Indices, load_index
from fastweight.tiles.windows import Window, load_tile, open_window, store_tile

MOST_PENDING = tl.constexpr(DEFERRED)
PENDING_MARK, SIDE_MARK, DRAFTED_MARK = map(tl.constexpr, (PENDING, SIDE, DRAFTED))
_PREFETCH_16_KIB = tl.constexpr(
    "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
    " @p cp.async.bulk.prefetch.L2.global [$1], 16384; }"
)


class Place(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    slot: tl.tensor
    is_real: tl.tensor  # whether the slot is one of the user's, and not padding
    index: tl.tensor  # among the heads of all slots


@triton.jit
def find_place(slots: Indices, count: tl.tensor, C: tl.constexpr, PARTS: tl.constexpr = 0) -> Place:
    """`count` is the hidden number of slots. Until this call, the kernel before may be running.

    A sequence has a program for each value head, or else `PARTS` that only read its first.
    """
    if C.starts_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sequence = tl.program_id(0) // (PARTS if PARTS else C.value_heads)
    head = tl.program_id(0) % (1 if PARTS else C.value_heads)
    slot = load_index(slots, sequence, 0)
    is_real = (slot >= 0) & (slot < reveal(count))
    return Place(sequence, head, slot, is_real, slot * C.value_heads + head)


@triton.jit
def mark(pool: Storage, place: Place, MARK: tl.constexpr):
    return pool.marks + 3 * place.index + MARK


@triton.jit
def window_of(pool: Storage, place: Place, side: tl.tensor, C: tl.constexpr):
    return pool.windows + (2 * place.slot + side) * (C.reach * C.channels)


@triton.jit
def step_rows(table, place: Place, steps: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr):
    """The first addresses of those steps, in a table of keys, updates or gates."""
    return table + (place.index * C.steps + steps) * WIDTH


@triton.jit
def step_window(
    table,
    place: Place,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
) -> Window:
    """The steps before `end`."""
    return open_window(step_rows(table, place, 0, WIDTH, C), WIDTH, end, WIDTH, ROWS, COLUMNS)


@triton.jit
def gate_window(
    pool: Storage, place: Place, end: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> Window:
    WIDTH: tl.constexpr = C.key_dim if C.channel_gate else 1
    COLUMNS: tl.constexpr = C.key_block if C.channel_gate else 1
    return step_window(pool.log_gates, place, end, WIDTH, ROWS, COLUMNS, C)


@triton.jit
def state_window(pool: Storage, place: Place, ROWS: tl.constexpr, C: tl.constexpr) -> Window:
    origin = pool.states + place.index * (C.value_dim * C.key_dim)
    return open_window(origin, C.key_dim, C.value_dim, C.key_dim, ROWS, C.key_block)


@triton.jit
def _prefetch_steps(
    table, place: Place, pending: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> None:
    """The first 128 lines of the pending ones."""
    offsets = tl.minimum(tl.arange(0, 128) * 32, tl.maximum(pending * WIDTH - 1, 0))
    cells = step_rows(table, place, 0, WIDTH, C) + offsets
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [cells], tl.int32, False, 1)


@triton.jit
def prefetch_state(pool: Storage, place: Place, pending: tl.tensor, C: tl.constexpr) -> None:
    """It then reaches the L2 cache while the program waits for one small load after another.

    More than the start of the written state would delay those loads.
    """
    if C.prefetches:
        _prefetch_steps(pool.log_gates, place, pending, C.key_dim if C.channel_gate else 1, C)
        _prefetch_steps(pool.keys, place, pending, C.key_dim, C)
        _prefetch_steps(pool.updates, place, pending, C.value_dim, C)
        SIZE: tl.constexpr = C.value_dim * C.key_dim
        if SIZE >= 8192 and SIZE % 8 == 0:
            first = pool.states + place.index * SIZE
            tl.inline_asm_elementwise(_PREFETCH_16_KIB, "=r,l", [first], tl.int32, False, 1)


@triton.jit
def pending_keys(
    pool: Storage,
    place: Place,
    first: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of up to `ROWS` steps, decayed to `end`, and the sum of their gates as a row."""
    gates, steps = gate_window(pool, place, end, 1, C), tl.arange(0, ROWS)[:, None]
    total = load_tile(gates, first, 0)
    since = tl.zeros([ROWS, total.shape[1]], tl.float32)
    for step in tl.static_range(1, ROWS):
        gate = load_tile(gates, first + step, 0)
        total, since = total + gate, since + tl.where(steps < step, gate, 0.0)
    keys = load_tile(step_window(pool.keys, place, end, C.key_dim, ROWS, C.key_block, C), first, 0)
    return keys * exp(since), total


@triton.jit
def fold_if_due(pool: Storage, place: Place, pending: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Returns how many steps are then pending."""
    if pending >= MOST_PENDING:
        states = state_window(pool, place, C.value_block, C)
        for first in tl.range(0, pending, 16, num_stages=1):
            end = tl.minimum(first + 16, pending)
            keys, total = pending_keys(pool, place, first, end, 16, C)
            updates = step_window(pool.updates, place, end, C.value_dim, 16, C.value_block, C)
            for row in tl.range(0, C.value_dim, C.value_block, num_stages=2):
                state = decayed(load_tile(states, row, 0).to(tl.float32), total, C.split_gate)
                written = load_tile(updates, first, row)
                if C.narrow:
                    state = tf32_matmul(written.T, keys, state)
                else:
                    state = matmul(written.T, keys, state)
                store_tile(states, row, 0, state)
            tl.debug_barrier()  # other threads read what these have stored, and replace the steps
        pending = pending * 0
    return pending
