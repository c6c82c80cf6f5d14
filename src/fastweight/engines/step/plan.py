"""What a launch of the step kernels needs that follows from its arguments' metadata alone."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from fastweight.engines.step.config import (
    FEW,
    MANY,
    SEVERAL,
    TREE_SIZES,
    Config,
    can_verify,
    tile_width,
    verify_variants,
    walk_variants,
)
from fastweight.engines.step.kernels.verify import verify_tree
from fastweight.engines.step.kernels.walk import walk_tokens
from fastweight.runtime.device import interpreting, multiprocessors_of, target_of
from fastweight.runtime.launch import Launcher
from fastweight.runtime.metadata import Metadata
from fastweight.tiles.pools import index_fields, pool_fields
from fastweight.tiles.scalars import scalar_strides
from fastweight.tiles.sequences import sequence_numbers
from fastweight.tiles.strided import is_readable, layout_of


class Settings(NamedTuple):
    """Those of a problem, and from `writes_back` on those of a request."""

    normalize: bool
    beta_ceiling: int | None
    v_first: bool
    invariant: bool
    writes_back: bool
    first_slot: int
    first_row: int
    skips_padding: bool
    spare_tokens: bool


@functools.cache
def _launcher(
    device: torch.device, kernel: Any, variants: Any, specialisation: Hashable
) -> Launcher:
    return Launcher(kernel, device, *variants)


class StepPlan:
    """`key` covers the tensors in the order in which they are unpacked here.

    `copies` lists those that must be made contiguous first, and the rest holds only without any.
    """

    def __init__(
        self, device: torch.device, settings: Settings, longest: int | None, key: tuple[Any, ...]
    ) -> None:
        tensors = [fields and Metadata(*fields) for fields in key]
        q, k, v, g, beta, _, _, out, offsets, final, pool, snapshots, *indices = tensors
        self.copies = [n for n, x in enumerate(tensors[:8]) if x and not is_readable(x)]
        if self.copies:
            return
        (batch, tokens, key_heads, key_dim), (_, _, heads, value_dim) = k.shape, v.shape
        number = offsets.shape[0] - 1 if offsets else batch
        layouts = [x and layout_of(x) for x in (q, k, v, out)]
        self.tokenwise = [layout and layout.strides for layout in layouts]
        self.g, self.beta = scalar_strides(g)[:3], scalar_strides(beta)[:3]
        self.sequences = sequence_numbers(number, tokens, 0)
        self.pools = [x and pool_fields(x, settings.v_first) for x in (final, pool, snapshots)]
        self.indices = [x and index_fields(x) for x in indices]

        target, rows = target_of(device), indices[2]
        c = Config(
            value_heads=heads,
            group=heads // key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            key_block=tile_width(key_dim),
            normalize=settings.normalize,
            beta_ceiling=settings.beta_ceiling,
            channel_gate=len(g.shape) == 4,
            channel_beta=len(beta.shape) == 4,
            split_gate=v.dtype == torch.float32,
            starts_early=target.vendor == "cuda" and int(target.arch) >= 90 and not interpreting(),
            writes_back=settings.writes_back,
            first_slot=settings.first_slot,
            first_row=settings.first_row,
            skips_padding=settings.skips_padding,
            spare_tokens=settings.spare_tokens,
            row_per_token=bool(rows) and len(rows.shape) == 2,
        )
        constants = tuple(x and tuple(y.value for y in x[-3:]) for x in self.pools)
        specialisation = (
            tuple(x and (x.dtype, x.aligned) for x in tensors),
            tuple(layout and layout.unit for layout in layouts),
            constants,
        )
        walks = walk_variants(c, next((x[1] == 1 for x in constants if x), True))
        launchers = [_launcher(device, walk_tokens, walks, specialisation)]
        more = final or snapshots or c.writes_back or c.skips_padding or c.spare_tokens
        if pool and indices[0] and out and not more and can_verify(c, target):
            launchers.append(_launcher(device, verify_tree, verify_variants(c), specialisation))
        self.launchers = launchers  # a later length may need either

        longest = tokens if longest is None or not offsets else min(longest, tokens)
        self.verifies = len(launchers) > 1 and longest <= TREE_SIZES[-1] and not settings.invariant
        if self.verifies:
            self.variant, blocks = sum(longest > size for size in TREE_SIZES), 1
        else:
            self.variant = FEW if number * heads <= 2 * multiprocessors_of(device) else MANY
            if settings.invariant or batch * tokens > number:
                self.variant = SEVERAL
            blocks = -(-value_dim // walks[self.variant].config.value_block)
        self.grid = number * heads * blocks, 1


plan_for = functools.lru_cache(maxsize=256)(StepPlan)
