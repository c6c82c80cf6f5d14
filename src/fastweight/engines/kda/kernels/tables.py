"""The bands that span a whole chunk, as a table that a call fills once.

From there a product takes them through shared memory. Built in registers, each would keep 16.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import square_window
from fastweight.engines.kda.kernels.blocks import half_band, read_band, write_band
from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.windows import load_tile, store_tile

# The squares of the table, in bf16. Each level of halving above a block's has one.
READS = tl.constexpr(0)
WRITES = tl.constexpr(1)
HALVES = tl.constexpr(2)


@triton.jit
def fill_table(table, C: tl.constexpr) -> None:
    """One program per square."""
    square, token = tl.program_id(0), tl.arange(0, C.chunk)
    rows, columns = token[:, None], token[None, :]
    band = half_band(rows, columns, square - HALVES + BLOCK_LEVELS)
    band = tl.where(square == WRITES, write_band(rows, columns), band)
    band = tl.where(square == READS, read_band(rows, columns), band)
    store_tile(square_window(table, square * C.chunk, C.chunk, C), 0, 0, tl.where(band, 1.0, 0.0))


@triton.jit
def look_up(table, square: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_tile(square_window(table, square * C.chunk, C.chunk, C), 0, 0)
