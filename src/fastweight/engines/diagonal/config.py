"""Tile sizes for the Triton kernels: a pure function of head shapes, dtype and target.

They were tuned on an H200. For other GPUs they follow from registers and shared memory.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fastweight.engines.diagonal.problem import chunk_length
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import Target, pipeline_stages
from fastweight.tiles.posts import Batch, Spacing, space_posts

# A segment's map costs about half of its scan, so two segments gain little.
_FEWEST_SEGMENTS, _MOST_SEGMENTS, _FEWEST_CHUNKS = 3, 32, 8
_SHORTEST_CUT = 4  # segments, in a ragged batch. A long scan speeds up as the others end


@dataclass(frozen=True)
class Layer:
    """What stays the same between the calls of one layer."""

    query_heads: int
    group: int  # query heads per head
    key_dim: int
    value_dim: int
    exclusive: bool  # a token reads the state before its own gate
    reverse: bool
    state_v_first: bool


@dataclass(frozen=True)
class Config(Layer):
    """What the kernels are specialised on, beside their arguments' types."""

    precision: str  # of products: "bf16", "fp16" or "fp32"
    pairs: str  # of products among a chunk's tokens: "bf16", "tf32" or "fp32"
    mild_limit: float  # the strongest sum of a chunk's gates that needs no halving

    chunk: int  # tokens
    levels: int  # of halving
    key_block: int  # a tile's width, where it covers all key channels
    key_slice: int  # and where it covers some
    value_block: int
    stages: int = 1
    tma: bool = False  # a scan reads the prepared rows by TMA, as their addresses would spill
    cotangent: bool = False  # the scan carries the state's gradient
    halves: bool = False  # the gradients are those of the chunks that decay hard
    parts: int = 1  # of the logits, in a walk of slot attention
    part_block: int = 1


class Variants(NamedTuple):
    prepare: Variant
    scan: Variant
    cotangent_scan: Variant
    mild_gradients: Variant
    hard_gradients: Variant
    transposed: Variant
    walk: Variant


def _power_of_2(number: int, least: int) -> int:
    return max(least, 1 << (number - 1).bit_length())


def _pipelined(c: Config, target: Target, size: int, score_tiles: int) -> Config:
    """Of a scan. With a third stage and two tiles of scores, only one program would fit."""
    stage = c.chunk * size * (2 * c.key_block + score_tiles * c.chunk + c.value_block)
    stages = pipeline_stages(target, stage, c.value_block * size * (c.key_block + c.chunk))
    return replace(c, stages=stages if score_tiles == 1 else min(stages, 2))


@functools.cache
def choose_variants(layer: Layer, dtype: torch.dtype, slotted: bool, target: Target) -> Variants:
    """A `slotted` layer is a pass of slot attention."""
    size, chunk = dtype.itemsize, chunk_length(dtype, layer.key_dim)
    half, bf16 = size == 2, dtype == torch.bfloat16
    # Never under 64 in 16 bits: on Hopper, Triton can fault on several products of 32-wide tiles.
    key_block = _power_of_2(layer.key_dim, 64 if half else 32)
    c = Config(
        **vars(layer),
        precision={torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "fp32"),
        pairs="fp32" if not half else "bf16" if bf16 and slotted else "tf32",
        mild_limit=-48.0 if half else -16.0,
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        key_block=key_block,
        key_slice=64 if half else 32,
        value_block=64 if half else 16,
    )
    hopper = half and target.arch == 90
    scans = replace(c, tma=hopper and key_block == 256)
    scan, warps = _pipelined(scans, target, size, 1), 8 if scans.tma else 4
    cotangent_scan = replace(_pipelined(scans, target, size, 1 + bf16), cotangent=True)
    wide_scan = replace(scan, value_block=128) if warps == 8 and layer.value_dim > 64 else scan
    slice_stages = pipeline_stages(target, 2 * c.value_block * size * (chunk + c.key_slice), 0)
    gradients = replace(c, stages=min(slice_stages, 2))
    walk = replace(c, key_block=_power_of_2(layer.key_dim, 32), value_block=32)
    if walk.key_block <= 64 and layer.value_dim >= 256:
        walk = replace(walk, value_block=64)
    return Variants(
        prepare=Variant(c, 4, 168 if hopper and key_block == 64 else None),
        scan=Variant(wide_scan, warps),
        cotangent_scan=Variant(cotangent_scan, warps),
        mild_gradients=Variant(gradients, 4),
        hard_gradients=Variant(replace(gradients, halves=True), 4),
        transposed=Variant(replace(c, stages=slice_stages), 4),
        walk=Variant(walk, min(walk.key_block // 16, 4)),
    )


@functools.cache
def with_parts(walk: Variant, parts: int) -> Variant:
    return walk._replace(config=replace(walk.config, parts=parts, part_block=_power_of_2(parts, 1)))


def space_scan(
    c: Config, batch: Batch, programs: int, may_cut: bool, multiprocessors: int
) -> Spacing:
    """For a scan with so many programs to a segment."""
    share = programs / (multiprocessors * (2 if c.key_block <= 64 else 1))
    most = int(1 / (max(batch.rows, 1) * share)) if may_cut and share else 1
    segments = min(most, batch.longest // _FEWEST_CHUNKS, _MOST_SEGMENTS)
    size = -(-batch.longest // segments) if segments >= _FEWEST_SEGMENTS else 0
    return space_posts(batch, share, size, _SHORTEST_CUT * size)
