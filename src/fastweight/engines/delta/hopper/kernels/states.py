"""A carrier's state at the ends of a work: the caller's, or one that CTAs pass to each other."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.maps import passed_cells, transition_cells
from fastweight.engines.delta.hopper.kernels.rosters import (
    MAPS,
    OF_CALLER,
    RELAYS,
    SCANS,
    WAITS,
    Leaving,
    Work,
    flag_at,
    small,
)
from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.names import gl, jit, role_barrier
from fastweight.tiles.hopper.tma import describe_rows
from fastweight.tiles.hopper.wgmma import TWO_WIDE, WIDE, column_index
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Slots, find_rows
from fastweight.tiles.strided import Strided, row_address, row_stride

_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_PREFETCH = gl.constexpr(
    "{ .reg .pred p; .reg .b64 a; setp.ne.b32 p, $2, 0; and.b64 a, $1, -16;"
    " @p cp.async.bulk.prefetch.L2.global [a], $2; }"
)


class Share(NamedTuple):
    """A carrier's part of a work."""

    work: Work
    column: gl.tensor  # its first value channel
    rows: gl.tensor  # of its state, from 0


@jit
def describe_leaving(leaving: Leaving, ROWS: gl.constexpr, C: gl.constexpr):
    return describe_rows(leaving.data, small(leaving.rows) * C.value_heads * 128, ROWS)


@jit
def _keys(share: Share) -> gl.tensor:
    return column_index(128, WIDE if share.rows.shape[0] == 64 else TWO_WIDE)


@jit
def _in_states(states: Strided, row: gl.tensor, share: Share, C: gl.constexpr):
    """The stride is pinned, or all addresses would be hoisted from the loop over works."""
    origin, stride = (
        row_address(states, row, 0, share.work.head),
        pinned(row_stride(states) // states.unit),
    )
    value, key = share.column + share.rows[:, None], _keys(share)[None, :]
    stride *= states.unit
    return origin + (value * stride + key if C.state_v_first else key * stride + value)


@jit
def load_state(states: Strided, row: gl.tensor, share: Share, C: gl.constexpr) -> gl.tensor:
    return gl.load(_in_states(states, row, share, C)).to(gl.float32)


@jit
def store_state(
    states: Strided, row: gl.tensor, state: gl.tensor, share: Share, C: gl.constexpr
) -> None:
    gl.store(_in_states(states, row, share, C), state)


@jit
def prefetch_state(given: Strided, slots: Slots | None, sequences: Sequences, work: Work) -> None:
    """One warp fetches the caller's into the L2 cache, if its rows lie together."""
    row = work.sequence
    if slots is not None:
        row = find_rows(slots, sequences, row, work.span, 64).source
    if (work.source == OF_CALLER) & (row >= 0) & (row_stride(given) == 128):
        BYTES: gl.constexpr = 2048 * given.data.dtype.element_ty.primitive_bitwidth
        first = row_address(given, row, 0, work.head)
        size = gl.where(gl.arange(0, 32, _LANES) == 0, BYTES, 0)
        gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [first, size], gl.int32, False, 1)


@jit
def _passed(passed, state: gl.tensor, share: Share):
    return passed_cells(passed, state, (share.column & 64) + share.rows, _keys(share))


@jit
def pass_state(passed, index: gl.tensor, state: gl.tensor, share: Share) -> None:
    gl.store(_passed(passed, index, share), state)


@jit
def _flag(table, state: gl.tensor, share: Share, C: gl.constexpr):
    return flag_at(table, MAPS if C.maps else SCANS, state, share.column >> 6 & 1)


@jit
def given_state(given: Strided | None, row: gl.tensor, share: Share, C: gl.constexpr) -> gl.tensor:
    """A work's first, unless it is a passed one. `row` is its among those `given`, or negative."""
    ROWS: gl.constexpr = share.rows.shape[0]
    state = gl.zeros([ROWS, 128], gl.float32, WIDE if ROWS == 64 else TWO_WIDE)
    if C.maps:
        keys = share.column - 128 + share.rows
        state = gl.where(keys[:, None] == _keys(share)[None, :], 1.0, state)
    if given is not None:
        if (share.work.source == OF_CALLER) & (row >= 0):
            state = load_state(given, row, share, C)
    return state


@jit
def first_state(state: gl.tensor, table, passed, share: Share, C: gl.constexpr) -> gl.tensor:
    """From its `given_state`. A gang waits only for the one before it, which has started first."""
    work = share.work
    if work.source >= 0:
        is_missing = work.marks & WAITS != 0
        while is_missing:
            is_missing = gl.atomic_add(_flag(table, work.source, share, C), 0, sem="acquire") == 0
        state = gl.load(_passed(passed, work.source, share), cache_modifier=".cg")
    if C.maps:  # in a pool, the last segment may replace it before the first has begun
        if work.on_the_way >= 0:
            pass_state(passed, work.on_the_way, state, share)
    return state


@jit
def leave_last_state(
    state: gl.tensor,
    wanted: Strided | None,
    row: gl.tensor,
    table,
    passed,
    share: Share,
    C: gl.constexpr,
) -> None:
    work = share.work
    if C.maps and (work.target >= 0) & (share.column >= 128) & (work.marks & RELAYS == 0):
        rows, keys = (share.column & 64) + share.rows, _keys(share)
        high = state.to(gl.bfloat16)
        gl.store(transition_cells(passed, work.target, rows, keys, 0), high)
        gl.store(transition_cells(passed, work.target, rows, keys, 1), state - high)
    elif work.target >= 0:
        pass_state(passed, work.target, state, share)
        if work.marks & RELAYS != 0:
            role_barrier()
            gl.atomic_xchg(_flag(table, work.target, share, C), 1, sem="release")
    elif wanted is not None:
        if (work.target == OF_CALLER) & (row >= 0):
            store_state(wanted, row, state, share, C)
