"""A warpgroup's tiles on the way up the levels of halving, where the pairs' products are taken.

They are `[channels, tokens]`. A warp holds a block of tokens, and a thread two of its channels.
"""

from fastweight.tiles.hopper.instructions import pinned, widened
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.squares import apart, exist
from fastweight.tiles.sequences import Span

BLOCK_EACH = gl.constexpr(gl.BlockedLayout([16, 2], [1, 32], [4, 1], [1, 0]))  # their transposes
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_TOKEN_PAIRS = gl.constexpr(gl.BlockedLayout([2, 16], [32, 1], [1, 4], [1, 0]))


@jit
def by_channel(tile) -> gl.tensor:
    """A `[tokens, channels]` square in shared memory."""
    return widened(tile.load(BLOCK_EACH)).permute(1, 0)


@jit
def store_operand(tile, x: gl.tensor) -> None:
    """A product sums channels in any order. With the even ones first, no lanes share a bank."""
    x = gl.convert_layout(x, _TOKEN_PAIRS, assert_trivial=True).to(tile.dtype)
    tile.store(x.reshape(32, 2, 64).permute(1, 0, 2).reshape(64, 64))


@jit
def straddles(LEVEL: gl.constexpr) -> gl.tensor:
    """The pairs for which a level's product is valid. Hoisted, these masks would spill."""
    of_thread, of_register = apart()
    return (of_thread + pinned(gl.to_tensor(0)) & 55) >> LEVEL == of_register >> LEVEL ^ 1


@jit
def store_rows(origin, STRIDE: gl.constexpr, tile: gl.tensor, span: Span) -> None:
    """As `[tokens, channels]`. A thread's rows lie at constant offsets."""
    tokens = gl.arange(0, 64, gl.SliceLayout(1, BLOCK_EACH))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, BLOCK_EACH))[None, :]
    cells = origin + ((tokens & 48) * STRIDE + columns) + (tokens & 15) * STRIDE
    rows = gl.convert_layout(tile.permute(1, 0), BLOCK_EACH, assert_trivial=True)
    gl.store(cells, rows, exist(tokens, span))
