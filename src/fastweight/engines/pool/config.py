"""Tile sizes for the pool's kernels: a pure function of the layer, the pool and the target."""

import functools
from dataclasses import dataclass

from fastweight.runtime.compile import Variant

MAX_DIM = 256  # of a head's keys and values


@dataclass(frozen=True)
class Config:
    """What the kernels are specialised on, beside their arguments' types."""

    value_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    key_block: int  # the widths of tiles that cover a whole head
    value_width: int
    channels: int  # of the convolution
    reach: int  # how many earlier inputs it reads
    window_rows: int  # of a tile that covers those
    taps: int  # and the present input
    channel_gate: bool
    steps: int  # that a slot has room for
    max_draft: int
    tokens: int  # of a draft's tile
    starts_early: bool  # launch while the kernel before it still runs
    prefetches: bool  # into the L2 cache, by an instruction of sm_90

    # Of a call of the mixer.
    beta_ceiling: int = 1
    silu: bool = True  # of the norm's gate
    split_gate: bool = False  # keep a weak decay in two floats
    coarse: bool = False  # products with the state may be in tf32
    narrow: bool = False  # and the state has 16 bits, so a fold may be too

    one_token: bool = False  # skip longer sequences. With no loop, nothing spills

    value_block: int = 32  # value channels of a block of the state
    draft_block: int = 32  # the same, in a draft's products


@functools.cache
def variant_of(c: Config, warps: int, registers: int | None = None) -> Variant:
    return Variant(c, warps, registers, c.starts_early)
