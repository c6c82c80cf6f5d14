"""A 64 by 64 square as four bands of 16 columns. A warp holds one 16 by 16 block of each."""

from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.wgmma import SQUARE

BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # [warp, 16, 16]
_OWN_COLUMNS = gl.constexpr(
    gl.DistributedLinearLayout([[1], [2]], [[4], [8], [0], [0], [0]], [[16], [32]], [], [64])
)


@jit
def as_blocks(band: gl.tensor) -> gl.tensor:
    return gl.convert_layout(band.reshape(4, 16, 16), BLOCKS, assert_trivial=True)


@jit
def bands_of(square: gl.tensor):
    even, odd = square.reshape(64, 2, 2, 16).permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return as_blocks(first), as_blocks(second), as_blocks(third), as_blocks(fourth)


@jit
def square_of(
    first: gl.tensor, second: gl.tensor, third: gl.tensor, fourth: gl.tensor
) -> gl.tensor:
    bands = gl.join(gl.join(first, second), gl.join(third, fourth)).permute(0, 1, 4, 3, 2)
    return gl.convert_layout(bands.reshape(64, 64), SQUARE, assert_trivial=True)


@jit
def block_indices() -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The warp, and the row and column within its block."""
    ROWS: gl.constexpr = gl.SliceLayout(2, BLOCKS)
    warp = gl.arange(0, 4, gl.SliceLayout(1, ROWS))[:, None][:, :, None]
    row = gl.arange(0, 16, gl.SliceLayout(0, ROWS))[None, :][:, :, None]
    column = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, :][:, None, :]
    return warp, row, column


@jit
def below_diagonal(OFFSET: gl.constexpr) -> gl.tensor:
    """Where `row >= column + OFFSET` in a block. Which quarter it is in is known when compiling."""
    _, row, column = block_indices()
    return gl.where(row // 8 == column // 8, row % 8 >= column % 8 + OFFSET, row // 8 > column // 8)


@jit
def own_rows(vector) -> gl.tensor:
    """A vector in shared memory, by the rows of each warp's blocks."""
    rows = vector.load(gl.SliceLayout(1, SQUARE)).reshape(4, 16)
    return gl.convert_layout(rows, gl.SliceLayout(2, BLOCKS), assert_trivial=True)[:, :, None]


@jit
def own_columns(vector) -> gl.tensor:
    """One from `store_columns`, by the columns of each warp's block on the diagonal."""
    columns = vector.load(_OWN_COLUMNS).reshape(4, 4, 2, 2).permute(0, 2, 1, 3).reshape(4, 16)
    return gl.convert_layout(columns, gl.SliceLayout(1, BLOCKS), assert_trivial=True)[:, None, :]
