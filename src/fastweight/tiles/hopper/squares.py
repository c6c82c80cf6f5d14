"""Tiles of 64 channels by a chunk's tokens, between global memory and registers."""

from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.vectors import VECTOR
from fastweight.tiles.hopper.wgmma import SQUARE, column_index, row_index
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided, row_address, row_stride

BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # of a 16-bit square
_WIDE_ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))  # of an fp32 one


@jit
def square_at(squares, row: gl.tensor, span: Span) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of a chunk's square in a workspace, and whether they exist."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, BY_ROWS))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, BY_ROWS))[None, :]
    return squares + row * 64 + (rows * 64 + columns), (rows < span.length).broadcast_to(64, 64)


@jit
def store_square(squares, row: gl.tensor, span: Span, square: gl.tensor) -> None:
    cells, exists = square_at(squares, row, span)
    gl.store(cells, gl.convert_layout(square.to(squares.dtype.element_ty), BY_ROWS), exists)


@jit
def token_index(x: Strided) -> gl.tensor:
    """The rows of a square of it, in a layout that moves 16 bytes at a time."""
    IS_WIDE: gl.constexpr = x.data.dtype.element_ty == gl.float32
    return gl.arange(0, 64, gl.SliceLayout(1, _WIDE_ROWS if IS_WIDE else BY_ROWS))[:, None]


@jit
def locate(
    x: Strided, span: Span, head: gl.tensor, column: gl.tensor, tokens: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of 64 channels of those tokens, and whether they exist."""
    columns = gl.arange(0, 64, gl.SliceLayout(0, tokens.type.layout))[None, :]
    origin = row_address(x, span.batch, span.start, head) + column
    return origin + (tokens * row_stride(x) + columns), (tokens < span.length).broadcast_to(64, 64)


@jit
def apart() -> tuple[gl.tensor, gl.tensor]:
    """`row ^ column` in a square, as a number for each thread and a constant for each register."""
    rows, columns = row_index(SQUARE)[:, None], column_index(64, SQUARE)[None, :]
    return rows & 55 ^ columns & 6, rows & 8 ^ columns & 57


@jit
def shared_vector(x: gl.tensor):
    vector = gl.allocate_shared_memory(gl.float32, [64], VECTOR)
    vector.store(x)
    return vector


@jit
def by_token(vector, like: gl.tensor) -> gl.tensor:
    """A vector in shared memory, as a row."""
    return vector.load(gl.SliceLayout(0, like.type.layout))[None, :]


@jit
def exist(tokens: gl.tensor, span: Span) -> gl.tensor:
    """For a thread that holds a block, this compares with constants. Hoisted, it would spill."""
    return tokens & 15 < pinned(span.length) - (tokens & 48)
