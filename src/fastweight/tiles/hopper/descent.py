"""A warpgroup's tiles on the way down the levels of halving, where their gradients are taken.

They are `[channels, tokens]`, and a thread holds two channels of a block of tokens. That is a
wgmma's layout for another order of the tokens, so no tile leaves its threads.
"""

from fastweight.tiles.hopper.instructions import pinned, select_pairs, widened
from fastweight.tiles.hopper.names import async_load, gl, jit
from fastweight.tiles.hopper.runs import LEVELS
from fastweight.tiles.hopper.squares import BY_ROWS, apart, locate, token_index
from fastweight.tiles.hopper.wgmma import SQUARE, TILE, operand, transposed
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided

CHANNELS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [0, 8]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@jit
def stash(x: gl.tensor):
    """Each thread's registers in shared memory, 16 bytes at a time."""
    WIDTH: gl.constexpr = 128 // x.dtype.primitive_bitwidth
    kept = gl.allocate_shared_memory(x.dtype, [32 // WIDTH, 128, WIDTH], _PLAIN)
    by_thread = x.reshape(4, 2, 8, 4, 16).permute(0, 2, 3, 1, 4)
    kept.store(by_thread.reshape(128, 32 // WIDTH, WIDTH).permute(1, 0, 2))
    return kept


@jit
def unstash(kept) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, kept.shape[2]], [1, 32, 1], [1, 4, 1], [2, 1, 0])
    x = kept.load(LAYOUT).permute(1, 0, 2).reshape(4, 8, 4, 2, 16).permute(0, 3, 1, 2, 4)
    return gl.convert_layout(x.reshape(64, 64), CHANNELS, assert_trivial=True)


@jit
def left(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return operand(x.reshape(64, 4, 8, 2).permute(0, 2, 1, 3).reshape(64, 64), dtype, SQUARE)


@jit
def of_result(x: gl.tensor) -> gl.tensor:
    x = x.reshape(64, 8, 4, 2).permute(0, 2, 1, 3).reshape(64, 64)
    return gl.convert_layout(x, CHANNELS, assert_trivial=True)


@jit
def token_at(position: gl.tensor) -> gl.tensor:
    """In the order of `left`."""
    return (position & 6) << 3 | position >> 2 & 14 | position & 1


@jit
def new_square(dtype: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [64, 64], TILE)


@jit
def fetch(tile, x: Strided, span: Span, head: gl.tensor, column: gl.tensor):
    """Start to copy 64 channels into the tile, with their tokens in that order."""
    cells, exists = locate(x, span, head, column, token_at(token_index(x)))
    async_load(tile, cells, exists)
    return tile


@jit
def fetch_state(tile, corner, STRIDE: gl.constexpr):
    """The same for a square of a state."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, BY_ROWS))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, BY_ROWS))[None, :]
    async_load(tile, corner + (rows * STRIDE + columns))
    return tile


@jit
def by_channel(tile) -> gl.tensor:
    return widened(of_result(transposed(tile).load(SQUARE)))


@jit
def store_channels(
    x: Strided, span: Span, head: gl.tensor, column: gl.tensor, tile: gl.tensor
) -> None:
    cells, exists = locate(x, span, head, column, pinned(token_index(x)))
    LAYOUT: gl.constexpr = cells.type.layout
    rows = tile.to(x.data.dtype.element_ty).permute(1, 0)
    gl.store(cells, gl.convert_layout(rows, LAYOUT), exists)


@jit
def stage_levels(square: gl.tensor) -> gl.tuple:
    """From level 1 on, each one's part of the pairs' gradient. Its tokens are in that order."""
    of_thread, of_register = apart()
    of_thread, of_register, tiles = token_at(of_thread), token_at(of_register), ()
    for n in gl.static_range(1, LEVELS):
        is_valid = of_thread >> n == of_register >> n ^ 1
        tiles += (new_square(square.dtype),)
        tiles[n - 1].store(select_pairs(is_valid, square, gl.zeros_like(square)))
    return tiles
