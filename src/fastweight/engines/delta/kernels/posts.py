"""Which segment a scan's program takes, by the true lengths and with no launch to work that out.

*Posts* are tokens at even intervals through a batch. A segment that is as long as an interval
belongs to the first post in it, and a shorter one to its sequence. The posts' programs come first
in the grid, so long segments start first. Only a sequence's last segment can be short.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span, owner_of, sequence_span


class Posts(NamedTuple):
    """A kernel argument, of hidden numbers. All but the first count tokens."""

    number: int
    interval: int
    size: int  # of a cut sequence's segments, in whole chunks
    shortest: int  # of the sequences that are cut


class Segment(NamedTuple):
    sequence: tl.tensor
    span: Span
    index: tl.tensor  # in its sequence
    last: tl.tensor
    first_cut: tl.tensor  # of its sequence, among those that the batch has room for


@triton.jit
def segment_at(
    sequences: Sequences, posts: Posts, sequence: tl.tensor, token: tl.tensor, CHUNK: tl.constexpr
) -> Segment:
    """That of a sequence's token. Past its end, it is the last."""
    whole, size = sequence_span(sequences, sequence, CHUNK), reveal(posts.size).to(tl.int32)
    last = tl.where(whole.length >= reveal(posts.shortest), (whole.length - 1) // size, 0)
    index = tl.minimum(token // size, last)
    skipped = index * size
    length = tl.where(index == last, whole.length - skipped, size)
    span = Span(whole.batch, whole.start + skipped, length, whole.entry + skipped // CHUNK)
    first_cut = (whole.batch * reveal(sequences.tokens) + whole.start) // size
    return Segment(sequence, span, index, last, first_cut.to(tl.int32))


@triton.jit
def find_segment(
    sequences: Sequences, posts: Posts, place: tl.tensor, CHUNK: tl.constexpr
) -> tuple[Segment, tl.tensor]:
    """That of a post, or after those of a sequence, and whether it is theirs to take."""
    number, interval = reveal(posts.number).to(tl.int32), reveal(posts.interval)
    sequence, token = place - number, reveal(sequences.tokens).to(tl.int32)
    if place < number:
        post = (place + 1) * interval - 1
        if sequences.offsets is None:
            sequence, token = (post // token).to(tl.int32), (post % token).to(tl.int32)
        else:
            token = post.to(tl.int32)
            sequence = owner_of(
                sequences, token, place * 0, reveal(sequences.number).to(tl.int32), 1, 0
            )
    start = sequence_span(sequences, sequence, CHUNK).start
    segment = segment_at(sequences, posts, sequence, tl.maximum(token - start, 0), CHUNK)
    is_long, within = segment.span.length >= interval, token - segment.span.start
    is_first = (within >= 0) & (within < interval)
    return segment, tl.where(place < number, is_long & is_first, ~is_long)
