"""Vectors of 64 fp32 numbers in shared memory, ordered so that a square's columns load quickly.

A thread holds columns `8 i + 2 t` and the next, for all i. Moving bit 3 of a column down to bit 1
lets it read four at once. Products keep shared memory busy, so every load counts.
"""

from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.wgmma import SQUARE

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_COLUMNS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[1], [2], [16], [32]], [[4], [8], [0], [0], [0]], [[0], [0]], [], [64]
    )
)


@jit
def store_columns(vector, x: gl.tensor) -> None:
    vector.store(x.reshape(4, 2, 4, 2).permute(0, 2, 1, 3).reshape(64))


@jit
def load_columns(vector) -> gl.tensor:
    x = vector.load(_COLUMNS).reshape(4, 4, 2, 2).permute(0, 2, 1, 3).reshape(64)
    return gl.convert_layout(x, gl.SliceLayout(0, SQUARE), assert_trivial=True)


@jit
def new_vectors(STAGES: gl.constexpr, ROWS: gl.constexpr):
    """A ring with so many vectors in each stage."""
    return gl.allocate_shared_memory(gl.float32, [STAGES * ROWS, 64], VECTOR)


@jit
def vector_of(ring, i: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr):
    """One of iteration i's."""
    stage = gl.cast(i, gl.uint32) % (ring.shape[0] // ROWS)
    return ring.index(stage.to(gl.int32) * ROWS + ROW)
