"""Tile sizes for the Triton kernels: a pure function of head shapes, dtype and target.

Lengths and batch sizes play no part, so new ones never cause a compile. The sizes for sm_90 were
measured; elsewhere they are the largest that fit in shared memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fastweight.runtime.device import Target

MAX_KEY_DIM = 256


class Layer(NamedTuple):
    """What stays the same between the calls of one layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    normalize: bool = False
    beta_ceiling: int | None = None
    state_v_first: bool = False
    aligned: bool = True  # whether the copy engine can address q, k, v and the cotangent


@dataclass(frozen=True)
class Config:
    """What the kernels are specialised on, beside their arguments' types."""

    key_heads: int
    value_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    normalize: bool
    beta_ceiling: int | None
    state_v_first: bool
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

    tma: bool
    value_block: int  # value channels of one scan program
    scan_warps: int
    scan_stages: int
    splits: bool  # whether the scan can start from segment maps

    # Value channels per step, and pipeline depth, of the three passes of `chunk_gradients`.
    gradient_warps: int
    pair_block: int
    pair_stages: int
    query_block: int
    query_stages: int
    state_block: int
    state_stages: int
    order: int = 0


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _tile_width(channels: int) -> int:
    """Never under 64: on Hopper, Triton can fault on several products of 32-wide tiles."""
    return max(64, 1 << (channels - 1).bit_length())


def choose_configs(layer: Layer, target: Target) -> tuple[Config, ...]:
    """The layer's config, then those that differ from it in a narrower or wider scan."""
    size, key_block = layer.dtype.itemsize, _tile_width(layer.key_dim)
    group = layer.value_heads // layer.key_heads
    row_bytes = key_block * size
    roomy = target.shared_memory > 200_000

    # A chunk of q may take a sixth of shared memory. fp32 needs three products for one, and their
    # operands fit in registers only with short chunks.
    chunk = 64 if size == 2 else 32 if key_block <= 128 else 16
    while chunk > 16 and chunk * row_bytes > target.shared_memory // 4 * (1 if size == 2 else 0.5):
        chunk //= 2
    value_block = chunk if size == 2 else 16

    def stages(step_bytes: int, resident_bytes: int) -> int:
        return max(1, min(3, (target.shared_memory - resident_bytes) // step_bytes))

    def scan_stages(block: int) -> int:
        step = chunk * (2 * row_bytes + (block + 2 * chunk) * size)
        return stages(step, block * (row_bytes + chunk * size) + 4096)

    resident = 2 * chunk * (row_bytes + 2 * chunk * size) + 4096
    state_block = chunk if roomy else max(chunk // 2, 16)
    wide_block = min(state_block * (2 if key_block <= 128 else 1), _tile_width(layer.value_dim))
    config = Config(
        key_heads=layer.key_heads,
        value_heads=layer.value_heads,
        group=group,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        normalize=layer.normalize,
        beta_ceiling=layer.beta_ceiling,
        state_v_first=layer.state_v_first,
        stores_unit_rows=layer.normalize and layer.dtype == torch.float16,
        split_gate=size == 4,
        chunk=chunk,
        key_block=key_block,
        state_rows=_round_up(layer.value_dim, value_block),
        state_width=_round_up(layer.key_dim, 16),
        prepare_heads=2 if group % 2 == 0 and size == 2 else 1,
        prepare_warps=chunk // 16,
        prepare_registers=168 if target.arch == 90 and size == 2 else None,
        tma=layer.aligned and target.has_copy_engine and size == 2,
        value_block=value_block,
        scan_warps=4,
        splits=size == 2 and key_block <= 128 and target.vendor == "cuda",
        scan_stages=scan_stages(value_block),
        gradient_warps=8 if key_block > 64 and target.vendor == "cuda" else 4,
        pair_block=wide_block,
        pair_stages=stages(3 * chunk * wide_block * size, resident),
        query_block=wide_block,
        query_stages=stages(wide_block * (chunk * size + row_bytes), resident),
        state_block=state_block,
        state_stages=stages(2 * state_block * (chunk * size + row_bytes), resident),
    )
    if target.arch == 90 and config.tma and key_block <= 128 and layer.value_dim % 128 == 0:
        return config, replace(config, value_block=128, scan_warps=8, splits=False)
    return (config,)
