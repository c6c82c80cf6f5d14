"""Sums over runs of a chunk's tokens, as products with a band of ones.

A decay is always the exponential of such a sum, so no two running sums are subtracted. The
transposed band takes a gradient back to exactly the gates that were summed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.decay import exp, floored
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import nearest_tf32


class Decay(NamedTuple):
    """A block of channels of one chunk."""

    gate: tl.tensor  # as stored, but finite
    read: tl.tensor  # from the incoming state to each token's read
    write: tl.tensor  # from each token to the outgoing state
    total: tl.tensor  # each channel's sum of gates


@triton.jit
def turns(C: tl.constexpr) -> tl.tensor:
    """When each row of a tile is visited. Running in reverse changes only this."""
    row = tl.arange(0, C.chunk)
    return C.chunk - 1 - row if C.reverse else row


@triton.jit
def band(first: tl.tensor, beyond: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each row, which columns take their turn from `first` and before `beyond`."""
    turn = turns(C)[None, :]
    return (turn >= first[:, None]) & (turn < beyond[:, None])


@triton.jit
def _band_sum(
    inside: tl.tensor, x: tl.tensor, total: tl.tensor | None, like: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Each bf16 part carries 8 more bits of `x`. `like` is any product."""
    ones = tied(tl.where(inside, 1.0, 0.0), like).to(tl.bfloat16)
    part = x.to(tl.bfloat16)
    summed = tl.dot(ones, part, total)
    rest = x.to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        rest -= part
        part = rest.to(tl.bfloat16)
        summed = tl.dot(ones, part, summed)
    return summed


@triton.jit
def decay_in_half(
    gate: tl.tensor, half: tl.tensor, reads: tl.tensor, like: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """From the start of each token's run of `half` to its read, or else from it to the end."""
    PARTS: tl.constexpr = 1 if gate.dtype == tl.bfloat16 else 3 if C.precision == "fp32" else 2
    turn = turns(C)
    start = turn & -half
    first = tl.where(reads, start, turn + 1)
    beyond = tl.where(reads, turn + (0 if C.exclusive else 1), start + half)
    return exp(_band_sum(band(first, beyond, C), gate, None, like, PARTS))


@triton.jit
def add_crossings(
    d_gate: tl.tensor,
    paths: tl.tensor,
    half: tl.tensor,
    reads: tl.tensor,
    C: tl.constexpr,
    CANCELS: tl.constexpr = False,
) -> tl.tensor:
    """Add each token's `paths`, the gradient by the log of its `decay_in_half`, to those gates."""
    PARTS: tl.constexpr = (
        3 if C.precision == "fp32" else 2 if CANCELS or C.precision == "fp16" else 1
    )
    turn = turns(C)
    start = turn & -half
    first = tl.where(reads, turn + (1 if C.exclusive else 0), start)
    beyond = tl.where(reads, start + half, turn)
    return _band_sum(band(first, beyond, C), paths, d_gate, paths, PARTS)


@triton.jit
def chunk_decay(stored: tl.tensor, like: tl.tensor | None, C: tl.constexpr) -> Decay:
    gate = floored(stored).to(tl.bfloat16 if stored.dtype == tl.bfloat16 else tl.float32)
    if like is None:
        like = tl.dot(tl.zeros([C.chunk, 16], tl.bfloat16), tl.zeros([16, C.chunk], tl.bfloat16))
    read = decay_in_half(gate, C.chunk, True, like, C)
    write = decay_in_half(gate, C.chunk, False, like, C)
    return Decay(gate, read, write, tl.sum(gate.to(tl.float32), 0))


@triton.jit
def rounded(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """An operand for pairs of tokens. fp16 lacks the range, and tf32 has its precision."""
    if C.precision == "bf16":
        x = x.to(tl.bfloat16)
    elif C.precision == "fp16":
        x = nearest_tf32(x)
    return x
