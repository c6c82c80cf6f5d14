"""The bands and masks of halving, as a table that a call fills once.

Building one in registers at every level took a third of the instructions of those loops.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import square_window
from fastweight.engines.kda.kernels.workspace import straddles
from fastweight.tiles.bands import half_band, read_band, write_band
from fastweight.tiles.windows import load_tile, store_tile

# The squares of the table, in bf16. Then each level has its band and its mask.
READS = tl.constexpr(0)
WRITES = tl.constexpr(1)
HALVES = tl.constexpr(2)
STRADDLING = tl.constexpr(3)


@triton.jit
def fill_table(table, C: tl.constexpr) -> None:
    """One program per level, and one before them."""
    level, like = tl.program_id(0) - 1, tl.zeros([C.chunk, C.chunk], tl.float32)
    if level < 0:
        first, second = read_band(0, like, C), write_band(0, like, C)
    else:
        first = half_band(1 << level, 0, like, C)
        second = tl.where(straddles(level, C), 1.0, 0.0).to(tl.bfloat16)
    store_tile(square_window(table, 2 * level + HALVES, 1, C), 0, 0, first)
    store_tile(square_window(table, 2 * level + STRADDLING, 1, C), 0, 0, second)


@triton.jit
def look_up(table, square: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_tile(square_window(table, square, 1, C), 0, 0)
