"""Splitting a long sequence in time, exactly.

A segment takes each row s of the transposed state to `s M + h`. Rows evolve independently, so the
scan itself yields the map: h from a zero state, and M from the identity with zero values. Maps are
computed side by side, and each segment then chains those before it to find its true start.

A map is `[2, state_rows + key_block, key_block]` in the inputs' 16-bit dtype: h above M, as a high
and a low part. The buffer is `[cuts, directions, value heads, ...]`. A cut has the map of the
segment before it and, for gradients, that of the segment after it.
"""

import triton
import triton.language as tl

from fastweight.tiles.matmul import matmul
from fastweight.tiles.windows import Window, load_tile, open_window, store_tile


@triton.jit
def map_index(
    cut: tl.tensor, direction: tl.tensor, head: tl.tensor, DIRECTIONS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return (cut.to(tl.int64) * DIRECTIONS + direction) * C.value_heads + head


@triton.jit
def _map_window(
    maps, index: tl.tensor, PART: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr
) -> Window:
    HEIGHT: tl.constexpr = C.state_rows + C.key_block
    origin = maps + (2 * index + PART) * (HEIGHT * C.key_block)
    return open_window(origin, C.key_block, HEIGHT, C.key_block, ROWS, C.key_block)


@triton.jit
def identity_map(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A block of rows of the map of no tokens."""
    rows = row + tl.arange(0, C.value_block) - C.state_rows
    return tl.where(rows[:, None] == tl.arange(0, C.key_block)[None, :], 1.0, 0.0)


@triton.jit
def store_map(maps, index: tl.tensor, row: tl.tensor, block: tl.tensor, C: tl.constexpr) -> None:
    high = block.to(maps.dtype.element_ty)
    store_tile(_map_window(maps, index, 0, C.value_block, C), row, 0, high)
    store_tile(_map_window(maps, index, 1, C.value_block, C), row, 0, block - high)


@triton.jit
def apply_map(
    maps, index: tl.tensor, row: tl.tensor, state: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Move a block of the state across a segment, to twice the inputs' precision."""
    high = state.to(maps.dtype.element_ty)
    low = (state - high).to(high.dtype)
    moved = load_tile(_map_window(maps, index, 0, C.value_block, C), row, 0).to(tl.float32)
    moved += load_tile(_map_window(maps, index, 1, C.value_block, C), row, 0)
    moved = matmul(
        high, load_tile(_map_window(maps, index, 1, C.key_block, C), C.state_rows, 0), moved
    )
    transition = load_tile(_map_window(maps, index, 0, C.key_block, C), C.state_rows, 0)
    return matmul(high, transition, matmul(low, transition, moved))
