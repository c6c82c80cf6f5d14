"""Tile sizes for the gated norm's kernels: a pure function of the layer."""

import functools
from dataclasses import dataclass

from fastweight.runtime.compile import Variant

MAX_WIDTH = 8192
MAX_ROWS = 2**30  # kernels count them in 32 bits

_ELEMENTS, _WARPS = 2048, 4  # of a tile: sixteen for each thread


@dataclass(frozen=True)
class Config:
    width: int
    silu: bool
    rows: int
    columns: int
    tiles: int = 8  # that a program of the backward pass sums the weight's gradient over


@functools.cache
def choose_variant(width: int, silu: bool) -> Variant:
    columns = max(1 << (width - 1).bit_length(), 16)
    rows = max(_ELEMENTS // columns, 1)
    return Variant(Config(width, silu, rows, columns), _WARPS * rows * columns // _ELEMENTS)
