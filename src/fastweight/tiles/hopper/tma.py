"""TMA descriptors that load and store tiles.

Outside their bounds, reads give zeros and writes are dropped.
"""

from typing import NamedTuple

from fastweight.tiles.hopper.names import gl, jit, role_barrier, tma, tma_add, tma_load, tma_store
from fastweight.tiles.hopper.wgmma import TILE
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided

_STACKED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 5))
_SETTLE = gl.constexpr("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
_UNBOUNDED = gl.constexpr(2**31 - 1)
_WINDOW, _WRAP = gl.constexpr(2**30), gl.constexpr(2**34)  # their product is 0 in an address


@jit
def describe_rows(origin, height: gl.tensor, ROWS: gl.constexpr):
    """A contiguous matrix of 128 columns. An empty one must not be accessed."""
    shape = [gl.maximum(height, 1), 128]
    return tma.make_tensor_descriptor(origin, shape, [128, 1], [ROWS, 128], TILE)


class Chunks(NamedTuple):
    descriptor: object
    batch: gl.tensor  # strides, in the units of its second axis
    head: gl.tensor


@jit
def describe_chunks(x: Strided, WIDTH: gl.constexpr, COLUMNS: gl.constexpr = 128) -> Chunks:
    """Every chunk of a `[B, T, heads, COLUMNS]` tensor, whatever its length.

    Tokens are two axes of the same stride. The first picks a long window that ends where the chunk
    does, and a tile runs out of the second's bounds just there. The outermost axis wraps the
    address round to the window's start. Moving the origin there instead would fault, as a read
    outside the bounds touches the origin.
    """
    row = reveal(x.row) * x.unit
    shape = [_UNBOUNDED, _UNBOUNDED, _UNBOUNDED, _WINDOW, COLUMNS]
    descriptor = tma.make_tensor_descriptor(
        x.data, shape, [-row + _WRAP, x.unit, row, row, 1], [1, 1, 1, 64, WIDTH], _STACKED
    )
    return Chunks(descriptor, reveal(x.batch).to(gl.int32), reveal(x.head).to(gl.int32))


@jit
def _stacked(tile):
    return tile.reshape([1, 1, 1, 64, tile.shape[1]])


@jit
def _coordinates(chunks: Chunks, span: Span, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    first = span.batch * chunks.batch + head * chunks.head
    return _WINDOW, first, span.start + span.length, _WINDOW - span.length, column


@jit
def load_chunk(
    chunks: Chunks, span: Span, head: gl.tensor, column: gl.tensor, barrier, tile
) -> None:
    tma_load(chunks.descriptor, _coordinates(chunks, span, head, column), barrier, _stacked(tile))


@jit
def store_chunk(chunks: Chunks, span: Span, head: gl.tensor, column: gl.tensor, tile) -> None:
    tma_store(chunks.descriptor, _coordinates(chunks, span, head, column), _stacked(tile))


@jit
def add_chunk(chunks: Chunks, span: Span, head: gl.tensor, tile) -> None:
    tma_add(chunks.descriptor, _coordinates(chunks, span, head, 0), _stacked(tile))


@jit
def settle_stores() -> None:
    """Order a role's stores, and those to come, with its ordinary accesses to global memory."""
    gl.inline_asm_elementwise(_SETTLE, "=r,0", [gl.to_tensor(0)], gl.int32, False, 1)
    role_barrier()
