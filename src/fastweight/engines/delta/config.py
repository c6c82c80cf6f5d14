"""Tile sizes for the Triton kernels: a pure function of head shapes, dtype and target.

Lengths and batch sizes play no part, so new ones never cause a compile. The sizes for sm_90 were
measured; elsewhere they are the largest that fit in shared memory.
"""

import functools
from dataclasses import dataclass, replace

import torch

from fastweight.runtime.device import Target, pipeline_stages

MAX_KEY_DIM = 256


@dataclass(frozen=True)
class Layer:
    """What stays the same between the calls of one layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    normalize: bool = False
    beta_ceiling: int | None = None
    state_v_first: bool = False
    aligned: bool = True  # whether TMA can address q, k, v and the cotangent
    channel_gate: bool = False  # KDA, which shares the scans


@dataclass(frozen=True, kw_only=True)
class Config(Layer):
    """What the kernels are specialised on, beside their arguments' types."""

    group: int  # value heads per key head
    # The norms are usually factors on rows, but fp16 lacks the range for those.
    stores_unit_rows: bool
    split_gate: bool  # keep the gates' running sum in two floats

    chunk: int  # tokens
    key_block: int  # a tile's width, which covers all key channels
    state_rows: int  # a stored state's padded size
    state_width: int

    prepare_heads: int
    prepare_warps: int
    prepare_registers: int | None

    tma: bool  # scans use TMA. Only on sm_90, as no other has been run
    value_block: int  # value channels of one scan program
    scan_warps: int
    scan_stages: int
    splits: bool  # whether the scan can start from segment maps

    # Value channels per iteration, and pipeline depth, of the three passes of `chunk_gradients`.
    gradient_warps: int
    pair_block: int
    pair_stages: int
    query_block: int
    query_stages: int
    state_block: int
    state_stages: int


def fits_hopper(layer: Layer) -> bool:
    """Whether the Hopper kernels serve it. fp16 lacks the range for norm factors and KDA's rows."""
    needs_range = layer.normalize or layer.channel_gate
    half = layer.dtype == torch.bfloat16 or (layer.dtype == torch.float16 and not needs_range)
    return half and layer.key_dim == layer.value_dim == 128 and layer.aligned


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _tile_width(channels: int) -> int:
    """Never under 64: on Hopper, Triton can fault on several products of 32-wide tiles."""
    return max(64, 1 << (channels - 1).bit_length())


@functools.cache
def choose_configs(layer: Layer, target: Target) -> tuple[Config, ...]:
    """The layer's config and, where it pays, one that differs from it in a wider scan."""
    size, key_block = layer.dtype.itemsize, _tile_width(layer.key_dim)
    group = layer.value_heads // layer.key_heads
    half = size == 2
    key_bytes = key_block * size

    # An fp32 product is three of split operands, which fit in registers only in small tiles.
    chunk = 64 if half else 32 if key_block <= 128 else 16
    is_too_wide = layer.channel_gate and half and key_block > 128  # for three tiles of keys
    if is_too_wide or 4 * chunk * key_bytes > target.shared_memory:
        chunk //= 2
    value_block = chunk if half else 16
    roomy = half and target.shared_memory > 160_000
    state_block = 64 if roomy else 32 if half else 16
    wide_block = min(state_block * (2 if key_block <= 128 else 1), _tile_width(layer.value_dim))

    token_bytes = chunk * size  # of one channel
    scan_stage = chunk * (2 + layer.channel_gate) * key_bytes + token_bytes * (
        value_block + 2 * chunk
    )
    resident = 2 * chunk * (key_bytes + 2 * token_bytes)  # q, k and their Gram matrices' gradients
    config = Config(
        **vars(layer),
        group=group,
        stores_unit_rows=layer.normalize and layer.dtype == torch.float16,
        split_gate=not half,
        chunk=chunk,
        key_block=key_block,
        state_rows=_round_up(layer.value_dim, value_block),
        state_width=_round_up(layer.key_dim, 16),
        prepare_heads=2 if half and group % 2 == 0 else 1,
        prepare_warps=chunk // 16,
        prepare_registers=168 if half and target.arch == 90 else None,  # three programs at once
        tma=half and layer.aligned and target.arch == 90,
        value_block=value_block,
        scan_warps=4,
        scan_stages=pipeline_stages(target, scan_stage, value_block * (key_bytes + token_bytes)),
        splits=half and key_block <= 128 and target.vendor == "cuda",
        gradient_warps=8 if half and key_block > 64 and target.vendor == "cuda" else 4,
        pair_block=wide_block,
        pair_stages=pipeline_stages(target, 3 * wide_block * token_bytes, resident),
        query_block=wide_block,
        query_stages=pipeline_stages(target, wide_block * (token_bytes + key_bytes), resident),
        state_block=state_block,
        state_stages=pipeline_stages(target, 2 * state_block * (token_bytes + key_bytes), resident),
    )
    if config.tma and key_block <= 128 and layer.value_dim % 128 == 0:
        return config, replace(config, value_block=128, scan_warps=8)
    return (config,)
