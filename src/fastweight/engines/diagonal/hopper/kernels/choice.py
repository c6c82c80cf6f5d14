"""Whether a packed batch's lengths suit the fused kernel, worked out on the device."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.laps import count_visited
from fastweight.tiles.sequences import Sequences, load_offset, sequence_span

_BLOCK = tl.constexpr(1024)  # sequences at a time
MOST_DELAY = tl.constexpr(1.4)  # over a batch that keeps all CTAs busy. Two kernels take 1.55


class Room(NamedTuple):
    """A kernel argument, of hidden numbers."""

    ctas: int  # that the GPU holds at once, or 0 to rule the fused kernel out


@triton.jit
def choose_fused(sequences: Sequences, room: Room, is_fused, C: tl.constexpr) -> None:
    """One program. Sequences start in waves, each taken to last as long as their mean so far."""
    number, ctas = count_visited(sequences, False), reveal(room.ctas)
    ends = tl.zeros([_BLOCK], tl.float32)  # in tokens of one CTA
    for first in range(0, number, _BLOCK):
        index = tl.minimum(first + tl.arange(0, _BLOCK), number - 1)
        span = sequence_span(sequences, index, C.chunk)
        waves = ((index + 1) * C.query_heads - 1) // tl.maximum(ctas, 1).to(tl.int32)
        ends = tl.maximum(ends, span.start / tl.maximum(index, 1) * waves + span.length)
    work = load_offset(sequences, number).to(tl.float32) * C.query_heads
    is_allowed = (ctas > 0) & (number <= reveal(sequences.places))  # it takes no laps
    tl.store(is_fused, is_allowed & (tl.max(ends) * ctas <= MOST_DELAY * work))
