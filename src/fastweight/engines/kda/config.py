"""Tile sizes for the kernels around the delta engine's scans, from that engine's config."""

import functools
from dataclasses import dataclass

import torch

from fastweight.engines.delta import config as delta
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import Target, pipeline_stages


@dataclass(frozen=True, kw_only=True)
class Config(delta.Config):
    precision: str  # of products: "bf16", "fp16" or "fp32"
    pairs: str  # of products among a chunk's tokens: "bf16", "tf32" or "fp32"
    levels: int  # of halving
    key_slice: int  # a tile's width, where it covers some key channels
    slices: int
    value_slice: int
    stages: int  # of the loops over value channels

    # As `tiles.bands` asks of any rule.
    reverse: bool = False
    exclusive: bool = False


@functools.cache
def choose_variant(c: delta.Config, target: Target) -> Variant:
    size, precision = c.dtype.itemsize, {torch.bfloat16: "bf16", torch.float16: "fp16"}
    key_slice, value_slice = (c.chunk, c.chunk) if size == 2 else (32, 16)
    stage = value_slice * size * (3 * c.chunk + 2 * key_slice)
    config = Config(
        **vars(c),
        precision=precision.get(c.dtype, "fp32"),
        pairs={torch.bfloat16: "bf16", torch.float16: "tf32"}.get(c.dtype, "fp32"),
        levels=c.chunk.bit_length() - 1,
        key_slice=key_slice,
        slices=-(-c.key_dim // key_slice),
        value_slice=value_slice,
        stages=min(pipeline_stages(target, stage, 0), 2),
    )
    return Variant(config, 4)
