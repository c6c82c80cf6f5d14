"""Windows: bounded matrices in global memory that are read and written a tile at a time.

Outside its bounds a window reads as zeros and drops writes. With `TMA` it is a tensor descriptor,
served by Hopper's TMA; without, masked pointers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided, row_address, row_stride


class Window(NamedTuple):
    """The pointer form of a window. `rows` and `columns` index one tile."""

    origin: tl.tensor
    stride: tl.tensor
    height: tl.tensor
    width: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def open_window(
    origin,
    stride: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr = False,
) -> Window:
    """A `height` by `WIDTH` matrix with tiles of `ROWS` by `COLUMNS`."""
    if TMA:
        # A descriptor cannot be empty. Callers never access an empty window.
        shape = [tl.maximum(height, 1), WIDTH]
        window = tl.make_tensor_descriptor(origin, shape, [stride, 1], [ROWS, COLUMNS])
    else:
        window = Window(origin, stride, height, WIDTH, tl.arange(0, ROWS), tl.arange(0, COLUMNS))
    return window


@triton.jit
def token_window(
    x: Strided,
    span: Span,
    head: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr = False,
) -> Window:
    """The span's tokens in one head of a `[B, T, heads, WIDTH]` tensor."""
    origin = row_address(x, span.batch, span.start, head)
    return open_window(origin, row_stride(x), span.length, WIDTH, ROWS, COLUMNS, TMA)


@triton.jit
def _locate(window: Window, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = window.rows[:, None], window.columns[None, :]
    corner = window.origin + tl.cast(row, tl.int64) * window.stride + column
    inside = (rows < window.height - row) & (column + columns < window.width)
    return corner + (rows * window.stride + columns), inside


@triton.jit
def load_tile(window: Window, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if isinstance(window, tl.tensor_descriptor):
        tile = window.load([row, column])
    else:
        address, inside = _locate(window, row, column)
        tile = tl.load(address, inside, 0.0)
    return tile


@triton.jit
def store_tile(window: Window, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    """Write a tile, cast to the window's dtype."""
    if isinstance(window, tl.tensor_descriptor):
        window.store([row, column], tile.to(window.dtype))
    else:
        address, inside = _locate(window, row, column)
        tl.store(address, tile, inside)
