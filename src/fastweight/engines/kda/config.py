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
    blocks: int  # of a chunk
    bands: int  # that span a chunk
    key_slice: int  # key channels that `prepare_channels` takes at a time
    slice_stages: int
    state_slice: int  # those of a program of `state_gradients`
    state_slices: int
    lane_slice: int  # and of `channel_gradients`
    slices: int
    value_slice: int
    stages: int  # of the loops over value channels


@functools.cache
def choose_variant(c: delta.Config, target: Target) -> Variant:
    size, precision = c.dtype.itemsize, {torch.bfloat16: "bf16", torch.float16: "fp16"}
    state_slice, value_slice = (c.chunk, c.chunk) if size == 2 else (32, 16)
    stage = value_slice * size * (3 * c.chunk + 2 * state_slice)
    config = Config(
        **vars(c),
        precision=precision.get(c.dtype, "fp32"),
        pairs={torch.bfloat16: "bf16", torch.float16: "tf32"}.get(c.dtype, "fp32"),
        blocks=c.chunk // 16,
        bands=2 + (c.chunk // 16).bit_length() - 1,
        key_slice=32,
        slice_stages=3,
        state_slice=state_slice,
        state_slices=-(-c.key_dim // state_slice),
        lane_slice=16,
        slices=-(-c.key_dim // 16),
        value_slice=value_slice,
        stages=min(pipeline_stages(target, stage, 0), 2),
    )
    return Variant(config, 4)
