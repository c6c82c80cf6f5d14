"""Where a carrier's state comes from, and where it goes: a user's tensor, or a cut."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.maps import map_at, state_parts
from fastweight.engines.delta.hopper.kernels.segments import Segment
from fastweight.engines.delta.hopper.kernels.slabs import Slab, slab_heads
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.wgmma import WIDE, column_index, row_index
from fastweight.tiles.strided import Strided, row_address, row_stride


class ScanWork(NamedTuple):
    """What a CTA scans, and the buffer of maps."""

    maps: gl.tensor
    slab: Slab
    segment: Segment
    member: gl.tensor  # its head, counted in the slab
    column: gl.tensor  # its first value channel


@jit
def head_of(work: ScanWork) -> gl.tensor:
    return slab_heads(work.slab)[0] + work.member


@jit
def _in_states(states: Strided, work: ScanWork, column: gl.tensor, C: gl.constexpr):
    origin = row_address(states, work.segment.sequence, 0, head_of(work))
    value, key = column + row_index(WIDE)[:, None], column_index(128, WIDE)[None, :]
    stride = row_stride(states)
    return origin + (value * stride + key if C.state_v_first else key * stride + value)


@jit
def _after(work: ScanWork, part: gl.tensor, column: gl.tensor, C: gl.constexpr):
    """The high and low parts of a carrier's rows, at the cut after a segment."""
    index = map_at(work.segment.first_cut + part, work.member, work.slab, C)
    return state_parts(work.maps, index, column + row_index(WIDE), column_index(128, WIDE))


@jit
def first_state(
    given: Strided | None, work: ScanWork, column: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Value channels from `column` on. Past the last channel lie the rows of a map's M."""
    state = gl.zeros([64, 128], gl.float32, WIDE)
    if C.maps:
        rows = column - 128 + row_index(WIDE)
        state = gl.where(rows[:, None] == column_index(128, WIDE)[None, :], 1.0, state)
    elif work.segment.part > 0:
        high, low = _after(work, work.segment.part - 1, column, C)
        state = gl.load(high).to(gl.float32) + gl.load(low).to(gl.float32)
    elif given is not None:
        state = gl.load(_in_states(given, work, column, C)).to(gl.float32)
    return state


@jit
def _keep_at_cut(state: gl.tensor, work: ScanWork, column: gl.tensor, C: gl.constexpr) -> None:
    high, low = _after(work, work.segment.part, column, C)
    rounded = state.to(work.maps.dtype.element_ty)
    gl.store(high, rounded)
    gl.store(low, state - rounded.to(gl.float32))


@jit
def keep_last_state(
    state: gl.tensor, wanted: Strided | None, work: ScanWork, column: gl.tensor, C: gl.constexpr
) -> None:
    if C.maps:
        _keep_at_cut(state, work, column, C)
    elif work.segment.part == work.segment.parts - 1:
        if wanted is not None:
            gl.store(_in_states(wanted, work, column, C), state)
    elif C.for_maps is not None:
        if work.segment.part == 0:
            _keep_at_cut(state, work, column, C)
