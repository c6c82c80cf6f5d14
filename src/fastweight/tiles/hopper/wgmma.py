"""A warpgroup's matrix products, Hopper's wgmma, and the layouts of their operands and results.

A result has 64 rows, 16 to a warp. It becomes the next left operand without leaving its registers.
"""

from typing import TypeAlias

from fastweight.tiles.hopper.names import gl, jit, role_barrier, warpgroup_mma, warpgroup_mma_wait

Shared: TypeAlias = gl.shared_memory_descriptor

SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))  # [64, 64]
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))  # [64, 128]
# Those of a role with two warpgroups, each of which has half of the rows or of the columns.
TWO_SQUARES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))  # [128, 64]
TWO_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))  # [128, 128]
SIDE_BY_SIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # [64, 128]
TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))  # 16-bit numbers in shared memory


@jit
def shared_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, WIDTH], TILE)


@jit
def transposed(tile):
    """A view of a tile in shared memory."""
    return tile.permute((1, 0))


@jit
def row_index(LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))


@jit
def column_index(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@jit
def on_or_below(OFFSET: gl.constexpr = 0) -> gl.tensor:
    """Where `row >= column + OFFSET` in a square.

    Only bits 1 and 2 of a column depend on the thread, so this compares with constants.
    """
    column = column_index(64, SQUARE)[None, :]
    return row_index(SQUARE)[:, None] - (column & 6) >= (column & 57) + OFFSET


@jit
def operand(x: gl.tensor, dtype: gl.constexpr, RESULT: gl.constexpr) -> gl.tensor:
    """`x` as the left operand of a wgmma with the layout `RESULT`."""
    return gl.convert_layout(x.to(dtype), gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@jit
def start(a, b, RESULT: gl.constexpr = None):
    """Start `a @ b`, for `b` in shared memory. The operands must not change until `finish`."""
    LAYOUT: gl.constexpr = (SQUARE if b.shape[1] == 64 else WIDE) if RESULT is None else RESULT
    unused = gl.full([a.shape[0], b.shape[1]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@jit
def start_add(a, b, total):
    """Start `a @ b + total`. `total` may be unfinished."""
    return warpgroup_mma(a, b, total, is_async=True)


@jit
def finish(started) -> gl.tensor:
    """Wait for all of the role's wgmmas. ptxas 12.8 can crash on a wait for only some."""
    return warpgroup_mma_wait(0, [started])


@jit
def finish_reading(started, tiles: gl.tuple) -> gl.tensor:
    """`finish` in every warp. Until then, the compiler gives the tiles' memory to nothing else."""
    result = warpgroup_mma_wait(0, (started,) + tiles)[0]
    role_barrier()
    return result


@jit
def finish_both(first, second) -> tuple[gl.tensor, gl.tensor]:
    return warpgroup_mma_wait(0, [first, second])
