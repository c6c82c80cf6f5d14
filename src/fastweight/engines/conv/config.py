"""Tile sizes for the convolution's kernels: a pure function of the layer."""

import functools
from dataclasses import dataclass

from fastweight.runtime.compile import Variant

CHUNK = 128  # tokens that one program walks
WIDTHS = range(2, 5)
MAX_HEAD_DIM = 1024

CHANNELS, _WARPS = 512, 4  # of a program: four for each thread
_PLAIN_HEAD = 128


@dataclass(frozen=True)
class Config:
    """A tile is `rows` heads of one token. Channels past the unit heads are cut into heads too."""

    channels: int
    first: int  # channel that the launch takes
    count: int  # and how many
    width: int
    silu: bool
    unit_channels: int
    head_dim: int
    rows: int
    columns: int
    blocks: int  # tiles across the launch's channels
    chunk: int = CHUNK
    unroll: int = 8  # tokens that are loaded before the first is stored


@functools.cache
def choose_variant(
    channels: int, first: int, count: int, width: int, silu: bool, unit_heads: int, head_dim: int
) -> Variant:
    unit_channels = unit_heads * head_dim
    head_dim = head_dim if first < unit_channels else _PLAIN_HEAD
    columns = 1 << (head_dim - 1).bit_length()
    rows = max(CHANNELS // columns, 1)
    tile = head_dim, rows, columns, -(-count // (rows * head_dim))
    config = Config(channels, first, count, width, silu, unit_channels, *tile)
    return Variant(config, _WARPS * rows * columns // CHANNELS)
