"""Which segment a scan's program takes, by the true lengths and with no launch to work that out.

*Posts* are tokens at even intervals through a batch. A segment that is as long as an interval
belongs to the first post in it, and a shorter one to its sequence. The posts' programs come first
in the grid, so long segments start first. Only a sequence's last segment can be short.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal
from fastweight.tiles.laps import count_visited
from fastweight.tiles.sequences import Sequences, Span, owner_of, sequence_span

_NO_LENGTH = 2**31 - 1
_POSTS = 4  # in a multiprocessor's share of the batch, which so ends within a quarter of that
_LEAST_INTERVAL = 4  # chunks. Segments that short gain nothing by starting first


class Batch(NamedTuple):
    """What the host knows of it."""

    sequences: int
    rows: int
    tokens: int  # of a row
    chunk: int

    @property
    def longest(self) -> int:
        """The most chunks that a sequence may have."""
        return -(-self.tokens // self.chunk)


class Spacing(NamedTuple):
    """The fields of `Posts` in chunks, with 0 for no posts or no cuts."""

    interval: int = 0
    size: int = 0
    shortest: int = 0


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


def space_posts(batch: Batch, share: float, size: int, shortest: int) -> Spacing:
    """`share` is how much of the GPU the programs of one segment take."""
    interval = size
    if batch.sequences > batch.rows and batch.sequences * share > 1:
        interval = max(int(batch.rows * batch.longest * share) // _POSTS, _LEAST_INTERVAL)
    return Spacing(min(interval, size or interval), size, min(shortest, batch.longest))


def new_posts(batch: Batch, spacing: Spacing) -> tuple[Posts, int]:
    """And their number."""
    interval, size = spacing.interval * batch.chunk, spacing.size * batch.chunk
    lengths = interval, size, (spacing.shortest - 1) * batch.chunk + 1
    number = batch.rows * batch.tokens // interval if interval else 0
    return Posts(hide(number), *(hide(x if x > 0 else _NO_LENGTH) for x in lengths)), number


def posts_at_cuts(batch: Batch, spacing: Spacing) -> tuple[Posts, int]:
    """For the maps: a segment apart, so that each cut has one."""
    return new_posts(batch, spacing._replace(interval=spacing.size))


@triton.jit
def count_scan_laps(
    sequences: Sequences, posts: Posts, place: tl.tensor, ALL: tl.constexpr
) -> tl.tensor:
    """As in `laps`. A post's programs take one."""
    if sequences.places is None:
        laps = 1
    else:
        sequence = place - reveal(posts.number).to(tl.int32)
        rest, places = count_visited(sequences, ALL) - sequence, reveal(sequences.places)
        laps = tl.where(sequence < 0, 1, tl.cdiv(rest, places.to(tl.int32)))
    return laps


@triton.jit
def _segment_at(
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
    sequences: Sequences, posts: Posts, place: tl.tensor, lap: tl.tensor, CHUNK: tl.constexpr
) -> tuple[Segment, tl.tensor]:
    """That of a post, or after those of a sequence, and whether it is theirs to take."""
    number, interval = reveal(posts.number).to(tl.int32), reveal(posts.interval)
    sequence, token = place - number, reveal(sequences.tokens).to(tl.int32)
    if sequences.places is not None:
        sequence += lap * reveal(sequences.places).to(tl.int32)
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
    segment = _segment_at(sequences, posts, sequence, tl.maximum(token - start, 0), CHUNK)
    is_long, within = segment.span.length >= interval, token - segment.span.start
    is_first = (within >= 0) & (within < interval)
    return segment, tl.where(place < number, is_long & is_first, ~is_long)


@triton.jit
def segment_after(
    sequences: Sequences, posts: Posts, segment: Segment, CHUNK: tl.constexpr
) -> Span:
    token = (segment.index + 1) * reveal(posts.size).to(tl.int32)
    return _segment_at(sequences, posts, segment.sequence, token, CHUNK).span


@triton.jit
def count_crossed(segment: Segment, BACKWARDS: tl.constexpr) -> tl.tensor:
    """The cuts that a scan crosses before it reaches the segment."""
    return segment.last - segment.index if BACKWARDS else segment.index


@triton.jit
def crossed_cut(segment: Segment, turn: tl.tensor, BACKWARDS: tl.constexpr) -> tl.tensor:
    return segment.first_cut + (segment.last - 1 - turn if BACKWARDS else turn)
