"""TMA descriptors that load and store tiles of 64 rows.

Outside their bounds, reads give zeros and writes are dropped.
"""

from fastweight.tiles.hopper.names import gl, jit, tma, tma_load, tma_store
from fastweight.tiles.hopper.wgmma import TILE
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided

_STACKED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 5))
_UNBOUNDED = gl.constexpr(2**31 - 1)


@jit
def describe_rows(origin, stride: gl.tensor, height: gl.tensor, WIDTH: gl.constexpr):
    """A matrix of 128 columns, in tiles of `WIDTH`. An empty one must not be accessed."""
    shape = [gl.maximum(height, 1), 128]
    return tma.make_tensor_descriptor(origin, shape, [stride, 1], [64, WIDTH], TILE)


@jit
def describe_chunks(x: Strided, WIDTH: gl.constexpr):
    """Every chunk of a `[B, T, heads, 128]` tensor, whatever its length.

    Tokens are two axes of the same stride. The first picks a window of 64 tokens that ends where
    the chunk does, and a tile that starts inside it runs out of the second's bounds just there.
    """
    batch, row, head = reveal(x.batch) * x.unit, reveal(x.row) * x.unit, reveal(x.head) * x.unit
    origin, shape = x.data + row * -64, [_UNBOUNDED, _UNBOUNDED, _UNBOUNDED, 64, 128]
    return tma.make_tensor_descriptor(
        origin, shape, [batch, head, row, row, 1], [1, 1, 1, 64, WIDTH], _STACKED
    )


@jit
def _stacked(tile):
    return tile.reshape([1, 1, 1, 64, tile.shape[1]])


@jit
def load_chunk(chunks, span: Span, head: gl.tensor, column: gl.tensor, barrier, tile) -> None:
    coordinates = [span.batch, head, span.start + span.length, 64 - span.length, column]
    tma_load(chunks, coordinates, barrier, _stacked(tile))


@jit
def store_chunk(chunks, span: Span, head: gl.tensor, column: gl.tensor, tile) -> None:
    coordinates = [span.batch, head, span.start + span.length, 64 - span.length, column]
    tma_store(chunks, coordinates, _stacked(tile))
