"""A slab: the value heads of one launch, whose states and errors share one set of buffers."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal


class Slab(NamedTuple):
    """A kernel argument: hidden numbers of value heads, in whole groups."""

    first: int
    heads: int


def slab_of(first: int, heads: int) -> Slab:
    return Slab(hide(first), hide(heads))


@triton.jit
def slab_heads(slab: Slab) -> tuple[tl.tensor, tl.tensor]:
    return reveal(slab.first).to(tl.int32), reveal(slab.heads).to(tl.int32)
