"""Tile sizes for the step kernels: a pure function of the layer, the request and the target."""

import functools
from dataclasses import dataclass, replace

from fastweight.runtime.compile import Variant
from fastweight.runtime.device import Target, interpreting

TREE_SIZES = 16, 32, 64  # the variants of `verify_tree`
# Those of `walk_tokens`: for one token of a few sequences, of many, and for several tokens.
FEW, MANY, SEVERAL = range(3)

# Value channels and warps at K = 128, measured on an H200. Where values are innermost, bandwidth
# needs wide blocks, which leave too few programs for a few sequences.
_KEYS_INNERMOST = (8, 1), (8, 1), (16, 1)
_VALUES_INNERMOST = (16, 1), (64, 4), (32, 1)


@dataclass(frozen=True)
class Config:
    """What the kernels are specialised on, beside their arguments' types."""

    value_heads: int
    group: int  # value heads per key head
    key_dim: int
    value_dim: int
    key_block: int  # a tile's width, which covers all key channels
    normalize: bool
    beta_ceiling: int | None
    channel_gate: bool
    channel_beta: bool
    split_gate: bool  # keep a weak decay in two floats
    starts_early: bool  # launch while the kernel before it still runs

    # As in a request.
    writes_back: bool
    first_slot: int
    first_row: int
    skips_padding: bool
    row_per_token: bool

    value_block: int = 0
    line: int = 0  # key channels that are neighbours in a block of the state
    tokens: int = 0  # of a tree, at most


def starts_early(target: Target) -> bool:
    return target.vendor == "cuda" and int(target.arch) >= 90 and not interpreting()


def tile_width(channels: int) -> int:
    return max(32, 1 << (channels - 1).bit_length())


@functools.cache
def walk_variants(c: Config, keys_innermost: bool) -> tuple[Variant, ...]:
    line = 32 if keys_innermost else c.key_block
    variants = []
    for channels, warps in _KEYS_INNERMOST if keys_innermost else _VALUES_INNERMOST:
        block = min(channels * 128 // max(c.key_block, 128), tile_width(c.value_dim))
        variants.append(
            Variant(replace(c, value_block=block, line=line), warps, None, c.starts_early)
        )
    return tuple(variants)


def _verify_variant(c: Config, tokens: int) -> Variant:
    """64 tokens take four warps, whose products on Hopper can fault on tiles narrower than 64."""
    warps, width = (2, 32) if tokens < 64 else (4, 64)
    sized = replace(c, tokens=tokens, value_block=width, line=32, key_block=max(c.key_block, width))
    # With 128 registers, as many programs fit at once as shared memory allows.
    return Variant(
        sized, warps, 128 if tokens == 16 and not c.channel_gate else None, c.starts_early
    )


@functools.cache
def verify_variants(c: Config) -> tuple[Variant, ...]:
    return tuple(_verify_variant(c, tokens) for tokens in TREE_SIZES)


def can_verify(c: Config, target: Target) -> bool:
    """Whether `verify_tree` serves a layer. Its products are too coarse for fp32 inputs."""
    plain = not (c.channel_beta or c.split_gate)
    return plain and c.key_block <= 128 and target.vendor == "cuda"
