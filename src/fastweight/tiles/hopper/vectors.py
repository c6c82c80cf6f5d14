"""Vectors of 64 fp32 numbers in shared memory, ordered so that a square's columns load quickly.

A thread holds columns `8 i + 2 t` and the next, for all i. Moving bit 3 of a column down to bit 1
lets it read four at once. Products keep shared memory busy, so every load counts.
"""

from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.wgmma import SQUARE, TWO_SQUARES

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_REGISTERS, _LANES = [[1], [2], [16], [32]], [[4], [8], [0], [0], [0]]
_OF_ONE, _OF_TWO = (  # warpgroups
    gl.constexpr(gl.DistributedLinearLayout(_REGISTERS, _LANES, [[0]] * bits, [], [64]))
    for bits in (2, 3)
)


@jit
def store_columns(vector, x: gl.tensor) -> None:
    vector.store(x.reshape(4, 2, 4, 2).permute(0, 2, 1, 3).reshape(64))


@jit
def load_columns(vector, TWO: gl.constexpr = False) -> gl.tensor:
    """Those of a square, or of `TWO_SQUARES`."""
    x = vector.load(_OF_TWO if TWO else _OF_ONE).reshape(4, 4, 2, 2).permute(0, 2, 1, 3)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, TWO_SQUARES if TWO else SQUARE)
    return gl.convert_layout(x.reshape(64), COLUMNS, assert_trivial=True)


@jit
def new_vectors(STAGES: gl.constexpr, ROWS: gl.constexpr):
    """A ring with so many vectors in each stage."""
    return gl.allocate_shared_memory(gl.float32, [STAGES * ROWS, 64], VECTOR)


@jit
def vector_of(ring, i: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr):
    """One of iteration i's."""
    stage = gl.cast(i, gl.uint32) % (ring.shape[0] // ROWS)
    return ring.index(stage.to(gl.int32) * ROWS + ROW)
