"""Sums over runs of a chunk's tokens, as products with a band of ones.

A decay is always the exponential of such a sum, so no two running sums are subtracted. The
transposed band takes a gradient back to exactly the gates that were summed.
"""

import triton
import triton.language as tl

from fastweight.tiles.decay import exp, floored
from fastweight.tiles.layouts import ones_on

BLOCK_LEVELS = tl.constexpr(4)  # of halving, within a block of 16 tokens


@triton.jit
def turns(C: tl.constexpr) -> tl.tensor:
    """When each token of a tile is visited. Running in reverse changes only this."""
    row = tl.arange(0, C.chunk)
    return C.chunk - 1 - row if C.reverse else row


@triton.jit
def writes_before(C: tl.constexpr) -> tl.tensor:
    """Whether the column's token comes before the row's."""
    return turns(C)[None, :] < turns(C)[:, None]


@triton.jit
def within(first: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each row, whether a column takes one of the `count` turns from `first` on."""
    return (turns(C)[None, :] - first[:, None]).to(tl.uint32) < count.to(tl.uint32)[:, None]


@triton.jit
def unknown_zero(iteration: tl.tensor) -> tl.tensor:
    """Zero, but to the compiler a new value at each iteration of a loop.

    Bands built on it are not constant and are not hoisted. Both would invite ptxas to overwrite
    them between uses, as `runtime/miscompiles.py` tells.
    """
    return tl.program_id(2) * (iteration + 1)


@triton.jit
def read_band(zero: tl.tensor, like: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gates between the incoming state and each row's read. `like` is any product."""
    beyond = (turns(C) ^ zero) + (0 if C.exclusive else 1)
    return ones_on(turns(C)[None, :] < beyond[:, None], like)


@triton.jit
def write_band(zero: tl.tensor, like: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gates between each row's write and the outgoing state."""
    return ones_on(turns(C)[None, :] > (turns(C) ^ zero)[:, None], like)


@triton.jit
def half_band(half: tl.tensor, zero: tl.tensor, like: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gates between each row's token and the middle of its block of `2 * half`."""
    turn = turns(C) ^ zero
    reads, passed = (turn & half) != 0, turn & (half - 1)
    count = tl.where(reads, passed + (0 if C.exclusive else 1), half - 1 - passed)
    return ones_on(within(tl.where(reads, turn - passed, turn + 1), count, C), like)


@triton.jit
def finite_gates(stored: tl.tensor) -> tl.tensor:
    return floored(stored).to(tl.bfloat16 if stored.dtype == tl.bfloat16 else tl.float32)


@triton.jit
def leading_bits(x: tl.tensor) -> tl.tensor:
    """What bf16 holds of an fp32 tile. That is quicker than rounding and widening it."""
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _summed(
    x: tl.tensor,
    band: tl.tensor,
    total: tl.tensor | None,
    PARTS: tl.constexpr,
    LEFT: tl.constexpr,
    USE: tl.constexpr,
) -> tl.tensor:
    """`x @ band + total`, or without `LEFT` `band @ x`. Each bf16 part carries 8 more bits of x."""
    for count in tl.static_range(1, PARTS + 1):
        part = x
        if count < PARTS:
            part = leading_bits(x)
            x -= part
        if LEFT:
            total = tl.dot(part.to(tl.bfloat16), band, total, max_num_imprecise_acc=USE)
        else:
            total = tl.dot(band, part.to(tl.bfloat16), total)
    return total


@triton.jit
def _decay(
    gate: tl.tensor, band: tl.tensor, LEFT: tl.constexpr, USE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    PARTS: tl.constexpr = 1 if gate.dtype == tl.bfloat16 else 3 if C.precision == "fp32" else 2
    return exp(_summed(gate, band, None, PARTS, LEFT, USE))


@triton.jit
def decay_by_token(gate: tl.tensor, band: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For `[tokens, channels]` gates."""
    return _decay(gate, band, False, 0, C)


@triton.jit
def decay_by_channel(
    gate: tl.tensor, band: tl.tensor, C: tl.constexpr, USE: tl.constexpr = 0
) -> tl.tensor:
    """For `[channels, tokens]` gates. `USE` is as in `widened`."""
    return _decay(gate, band.T, True, USE, C)


@triton.jit
def add_crossings(
    d_gate: tl.tensor,
    paths: tl.tensor,
    band: tl.tensor,
    C: tl.constexpr,
    FINE: tl.constexpr = False,
) -> tl.tensor:
    """Add `paths`, the gradient by the log of a `decay_by_channel`, to the gates of its band.

    `FINE` is for paths that cancel, or that make up most of the gradient.
    """
    FEWEST: tl.constexpr = 2 if FINE or C.precision == "fp16" else 1
    return _summed(paths, band, d_gate, 3 if C.precision == "fp32" else FEWEST, True, 0)
