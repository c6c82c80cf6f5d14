"""The states at the cuts, from the segments' maps.

Maps are those of `kernels.segments`, and gradients have such maps in the other direction. The
buffer is `[cuts, directions, heads of the slab, ...]`. A sequence's first cut holds its true state
instead of h, and `chain_maps` puts that of each later cut there too.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.hopper.kernels.segments import Splitting, find_segment, first_segment
from fastweight.engines.delta.hopper.kernels.slabs import Slab, slab_heads
from fastweight.engines.delta.kernels.segments import apply_map, store_map
from fastweight.tiles.sequences import Sequences

MAP_ELEMENTS = tl.constexpr(2 * 256 * 128)


@triton.jit
def map_at(cut: tl.tensor, member: tl.tensor, slab: Slab, C: tl.constexpr) -> tl.tensor:
    """The index of a map in the direction of this CTA, which its grid's second axis gives."""
    lane = cut.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return lane * slab_heads(slab)[1] + member


@triton.jit
def state_parts(maps, index: tl.tensor, rows: tl.tensor, columns: tl.tensor):
    """The addresses of the high and low parts of some rows of a map."""
    high = maps + index * MAP_ELEMENTS + (rows[:, None] * 128 + columns[None, :])
    return high, high + MAP_ELEMENTS // 2


@triton.jit
def chain_maps(sequences: Sequences, split: Splitting, slab: Slab, maps, C: tl.constexpr) -> None:
    """A CTA moves some rows of one head's state from a sequence's first cut to each later one.

    The host does not know which sequences are cut. So the grid has CTAs for every `limit` tokens,
    which gives some to each sequence that is longer. Only a sequence's first ones do the work.
    """
    BLOCKS: tl.constexpr = 128 // C.value_block
    pair, row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * C.value_block
    heads = slab_heads(slab)[1]
    found = find_segment(sequences, Splitting(split.limit, split.limit), pair // heads, 0)
    segment, member = first_segment(sequences, split, found.sequence), pair % heads
    if (found.part != 0) | (segment.parts < 3):
        return
    first, rows = map_at(segment.first_cut, member, slab, C), row + tl.arange(0, C.value_block)
    high, low = state_parts(maps, first, rows, tl.arange(0, 128))
    state = tl.load(high).to(tl.float32) + tl.load(low).to(tl.float32)
    for part in tl.range(1, segment.parts - 1, num_stages=3):
        index = map_at(segment.first_cut + part, member, slab, C)
        state = apply_map(maps, index, row, state, C)
        store_map(maps, index, row, state, C)
