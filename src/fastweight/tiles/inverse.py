"""The inverse of `I + L` for a strictly lower triangular L, and products with it.

Diagonal blocks are inverted first and merged four at a time, by block forward substitution. A power
series over the whole tile would be shorter, but its terms overflow on repeated keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.matmul import matmul


class Lower(NamedTuple):
    """-L, taken apart."""

    blocks: tl.tensor  # [size / 16, 16, 16]: its diagonal blocks, of which the lower parts count
    between: tl.tensor  # [size, size]: the rest


@triton.jit
def _on_diagonal(BLOCKS: tl.constexpr) -> tl.tensor:
    """The diagonal blocks of a `[BLOCKS, 16, BLOCKS, 16]` tile."""
    block = tl.arange(0, BLOCKS)
    return block[:, None, None, None] == block[None, None, :, None]


@triton.jit
def split_lower(tile: tl.tensor, DTYPE: tl.constexpr) -> Lower:
    """L is what lies below the diagonal of `tile`, which is 16, 32 or 64 wide.

    `DTYPE`, fp16 or fp32, is that of the inverse and of the operands on the way to it.
    """
    BLOCKS: tl.constexpr = tile.shape[0] // 16
    band = tl.arange(0, tile.shape[0]) // 16
    blocks = tl.sum(tl.where(_on_diagonal(BLOCKS), tile.reshape(BLOCKS, 16, BLOCKS, 16), 0.0), 2)
    between = tl.where(band[:, None] > band[None, :], tile * -1.0, 0.0)
    return Lower((blocks * -1.0).to(DTYPE), between.to(DTYPE))


@triton.jit
def _merge(inverse: tl.tensor, between: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Join the blocks of a block diagonal inverse, `BLOCKS` at a time, given -L between them."""
    coupling = matmul(between, inverse.to(between.dtype)).to(between.dtype)
    merged = inverse
    for _ in tl.static_range(BLOCKS - 1):  # each round settles one more diagonal of blocks
        merged = matmul(merged.to(between.dtype), coupling, inverse)
    return merged


@triton.jit
def _invert_blocks(blocks: tl.tensor) -> tl.tensor:
    row, column = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    zero = tl.zeros_like(blocks)
    within = tl.where((row // 4 == column // 4) & (row > column), blocks, zero)
    identity = tl.where(row == column, 1.0, zero.to(tl.float32))
    inverse = identity + within.to(tl.float32)
    for _ in tl.static_range(2):
        inverse = matmul(inverse.to(blocks.dtype), within, identity)
    return _merge(inverse, tl.where(row // 4 > column // 4, blocks, zero), 4)


@triton.jit
def with_blocks(tile: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """In place of its diagonal ones. They take its register layout."""
    BLOCKS: tl.constexpr = blocks.shape[0]
    apart = tile.reshape(BLOCKS, 16, BLOCKS, 16)
    return tl.where(_on_diagonal(BLOCKS), blocks[:, :, None, :], apart).reshape(tile.shape)


@triton.jit
def invert_unit_lower(lower: Lower) -> tl.tensor:
    """`(I + L)⁻¹`."""
    BLOCKS: tl.constexpr = lower.blocks.shape[0]
    tile = with_blocks(lower.between.to(tl.float32), _invert_blocks(lower.blocks))
    band = tl.arange(0, BLOCKS * 16) // 16
    inverse = tl.where(band[:, None] == band[None, :], tile, 0.0)
    if BLOCKS > 1:
        inverse = _merge(inverse, lower.between, BLOCKS)
    return inverse.to(lower.between.dtype)


@triton.jit
def fp16_scales(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that moves a magnitude into [2^14, 2^15), and its reciprocal."""
    shift = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23 & 255, 15) - 141
    down = ((127 - shift) << 23).to(tl.float32, bitcast=True)
    return down, ((127 + shift) << 23).to(tl.float32, bitcast=True)


@triton.jit
def times_inverse(x: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """`x @ inverse` for an fp32 `x` of any magnitude.

    For an fp16 inverse, each row of `x` is moved to the top of fp16's range by a power of two.
    """
    if inverse.dtype == tl.float32:
        product = matmul(x, inverse)
    else:
        down, up = fp16_scales(tl.max(tl.abs(x), 1))
        product = matmul((x * down[:, None]).to(tl.float16), inverse) * up[:, None]
    return product
