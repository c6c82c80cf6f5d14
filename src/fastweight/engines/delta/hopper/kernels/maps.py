"""The states at the ends of segments: a user's, or those at the cuts, which follow from maps.

Maps are those of `kernels.segments`, and gradients have such maps in the other direction. The
buffer is `[cuts, directions, heads of the slab, ...]`. A sequence's first cut holds its true state
instead of h, and `chain_maps` puts that of each later cut there too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.hopper.kernels import segments
from fastweight.engines.delta.hopper.kernels.segments import Segment, Slab, Splitting
from fastweight.engines.delta.kernels.segments import apply_map, store_map
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.wgmma import WIDE, column_index, row_index
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Rows
from fastweight.tiles.strided import Strided, row_address, row_stride

MAP_ELEMENTS = tl.constexpr(2 * 256 * 128)


@triton.jit
def map_at(cut: tl.tensor, member: tl.tensor, slab: Slab, C: tl.constexpr) -> tl.tensor:
    """The index of a map in the direction of this CTA, which its grid's second axis gives."""
    lane = cut.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return lane * segments.slab_heads(slab)[1] + member


@triton.jit
def state_parts(maps, index: tl.tensor, rows: tl.tensor, columns: tl.tensor):
    """The addresses of the high and low parts of some rows of a map."""
    high = maps + index * MAP_ELEMENTS + (rows[:, None] * 128 + columns[None, :])
    return high, high + MAP_ELEMENTS // 2


@triton.jit
def chain_maps(sequences: Sequences, split: Splitting, slab: Slab, maps, C: tl.constexpr) -> None:
    """A CTA moves some rows of one head's state from a sequence's first cut to each later one.

    The host does not know which sequences are cut. So the grid has CTAs for every `limit` tokens,
    which gives some to each sequence that is longer. Only a sequence's first ones do the work.
    """
    BLOCKS: tl.constexpr = 128 // C.value_block
    pair, row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * C.value_block
    heads = segments.slab_heads(slab)[1]
    found = segments.find_segment(sequences, Splitting(split.limit, split.limit), pair // heads, 0)
    segment, member = segments.first_segment(sequences, split, found.sequence), pair % heads
    if (found.part != 0) | (segment.parts < 3):
        return
    first, rows = map_at(segment.first_cut, member, slab, C), row + tl.arange(0, C.value_block)
    high, low = state_parts(maps, first, rows, tl.arange(0, 128))
    state = tl.load(high).to(tl.float32) + tl.load(low).to(tl.float32)
    for part in tl.range(1, segment.parts - 1, num_stages=3):
        index = map_at(segment.first_cut + part, member, slab, C)
        state = apply_map(maps, index, row, state, C)
        store_map(maps, index, row, state, C)


class ScanWork(NamedTuple):
    """What a CTA scans, and the buffer of maps."""

    maps: gl.tensor
    slab: Slab
    segment: Segment
    member: gl.tensor  # its head, counted in the slab
    column: gl.tensor  # its first value channel


@jit
def head_of(work: ScanWork) -> gl.tensor:
    return segments.slab_heads(work.slab)[0] + work.member


@jit
def _in_states(states: Strided, row: gl.tensor, work: ScanWork, column: gl.tensor, C: gl.constexpr):
    origin = row_address(states, row, 0, head_of(work))
    value, key = column + row_index(WIDE)[:, None], column_index(128, WIDE)[None, :]
    stride = row_stride(states)
    return origin + (value * stride + key if C.state_v_first else key * stride + value)


@jit
def store_state(
    states: Strided,
    row: gl.tensor,
    state: gl.tensor,
    work: ScanWork,
    column: gl.tensor,
    C: gl.constexpr,
) -> None:
    gl.store(_in_states(states, row, work, column, C), state)


@jit
def _after(work: ScanWork, part: gl.tensor, column: gl.tensor, C: gl.constexpr):
    """The high and low parts of a carrier's rows, at the cut after a segment."""
    index = map_at(work.segment.first_cut + part, work.member, work.slab, C)
    return state_parts(work.maps, index, column + row_index(WIDE), column_index(128, WIDE))


@jit
def first_state(
    given: Strided | None, rows: Rows | None, work: ScanWork, column: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Value channels from `column` on. Past the last channel lie the rows of a map's M."""
    state = gl.zeros([64, 128], gl.float32, WIDE)
    if C.maps:
        keys = column - 128 + row_index(WIDE)
        state = gl.where(keys[:, None] == column_index(128, WIDE)[None, :], 1.0, state)
    elif work.segment.part > 0:
        high, low = _after(work, work.segment.part - 1, column, C)
        state = gl.load(high).to(gl.float32) + gl.load(low).to(gl.float32)
    elif rows is not None:
        if rows.source >= 0:
            state = gl.load(_in_states(given, rows.source, work, column, C)).to(gl.float32)
    elif given is not None:
        state = gl.load(_in_states(given, work.segment.sequence, work, column, C)).to(gl.float32)
    return state


@jit
def _keep_at_cut(state: gl.tensor, work: ScanWork, column: gl.tensor, C: gl.constexpr) -> None:
    high, low = _after(work, work.segment.part, column, C)
    rounded = state.to(work.maps.dtype.element_ty)
    gl.store(high, rounded)
    gl.store(low, state - rounded.to(gl.float32))


@jit
def keep_last_state(
    state: gl.tensor,
    wanted: Strided | None,
    rows: Rows | None,
    work: ScanWork,
    column: gl.tensor,
    C: gl.constexpr,
) -> None:
    if C.maps:
        _keep_at_cut(state, work, column, C)
    elif work.segment.part == work.segment.parts - 1:
        if wanted is not None:
            if rows is None:
                store_state(wanted, work.segment.sequence, state, work, column, C)
            elif rows.target >= 0:
                store_state(wanted, rows.target, state, work, column, C)
    elif C.for_maps is not None:
        if work.segment.part == 0:
            _keep_at_cut(state, work, column, C)
