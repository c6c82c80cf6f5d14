"""`(I - N)⁻¹` for a strictly lower triangular 64 by 64 N, in fp16, by one warpgroup.

Each warp inverts its own 16 by 16 diagonal block by substitution. With D those inverses and F the
rest of N, the whole inverse is `X = D + X (F D)`, which yields its bands from right to left. Every
wgmma queues behind those of other roles, so few of them depend on each other.
"""

from typing import NamedTuple

from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.bands import (
    as_blocks,
    bands_of,
    below_diagonal,
    block_indices,
    square_of,
)
from fastweight.tiles.hopper.instructions import fma_pairs, magnitude, select_pairs
from fastweight.tiles.hopper.names import (
    fence_async_shared,
    gl,
    jit,
    role_barrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from fastweight.tiles.hopper.wgmma import SQUARE, operand
from fastweight.tiles.inverse import fp16_scales

_BAND = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))  # [64, 16]
_ROW_EACH = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
_STACKED = gl.constexpr(gl.NVMMASharedLayout(32, 16, 2))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


class Scratch(NamedTuple):
    """Shared memory."""

    identity: gl.shared_memory_descriptor  # of 16 rows
    blocks: gl.shared_memory_descriptor  # the diagonal blocks of N
    inverses: gl.shared_memory_descriptor  # theirs, stacked


@jit
def new_scratch() -> Scratch:
    identity = gl.allocate_shared_memory(gl.float16, [1, 16, 16], _PLAIN)
    _, row, column = block_indices()
    identity.store((row == column).to(gl.float16))
    blocks = gl.allocate_shared_memory(gl.float16, [4, 16, 16], _PLAIN)
    return Scratch(identity, blocks, gl.allocate_shared_memory(gl.float16, [64, 16], _STACKED))


@jit
def _four_pairs(rows, COLUMN: gl.constexpr):
    """Eight columns of each warp's rows in shared memory, as pairs that a register holds."""
    eight = rows.slice(COLUMN, 8, dim=2).load(_ROW_EACH).broadcast_to(4, 16, 8)
    even, odd = eight.reshape(4, 16, 2, 2, 2).permute(0, 1, 4, 2, 3).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@jit
def _substitute(scratch: Scratch) -> None:
    """A thread finds one row of its warp's inverse, from the last column to the first."""
    pairs = _four_pairs(scratch.identity, 0) + _four_pairs(scratch.identity, 8)
    for source in gl.static_range(15, 0, -1):
        links = _four_pairs(scratch.blocks.slice(source, 1, dim=1), 0)
        if source > 8:
            links += _four_pairs(scratch.blocks.slice(source, 1, dim=1), 8)
        known, updated = pairs[source // 2].split()[source % 2], ()
        for pair in gl.static_range((source + 1) // 2):
            updated += (fma_pairs(gl.join(known, known), links[pair], pairs[pair]),)
        pairs = updated + pairs[(source + 1) // 2 :]
    low = gl.join(gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3]))
    high = gl.join(gl.join(pairs[4], pairs[5]), gl.join(pairs[6], pairs[7]))
    scratch.inverses.store(gl.join(low, high).permute(0, 1, 5, 4, 3, 2).reshape(64, 16))


@jit
def invert_blocks(system: gl.tensor, scratch: Scratch) -> None:
    """The first half. `system` is N, with anything on its diagonal."""
    bands = bands_of(system)
    warp = block_indices()[0]
    upper = select_pairs(warp == 0, bands[0], bands[1])
    lower = select_pairs(warp == 2, bands[2], bands[3])
    scratch.blocks.store(select_pairs(warp < 2, upper, lower) * below_diagonal(1).to(gl.float16))
    _substitute(scratch)


@jit
def _start_link(band: gl.tensor, scratch: Scratch, INDEX: gl.constexpr):
    left = operand(band.reshape(64, 16), gl.float16, _BAND)
    right, unused = scratch.inverses.slice(16 * INDEX, 16), gl.zeros([64, 16], gl.float32, _BAND)
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@jit
def _left(band: gl.tensor) -> gl.tensor:
    return operand(band.reshape(64, 16), gl.float16, SQUARE)


@jit
def join_blocks(system: gl.tensor, scratch: Scratch, result) -> None:
    """The second half. The tile `result` holds `F D`, and in the end the inverse."""
    bands, warp = bands_of(system), block_indices()[0]
    fence_async_shared()
    role_barrier()
    started = (
        _start_link(bands[0], scratch, 0),
        _start_link(bands[1], scratch, 1),
        _start_link(bands[2], scratch, 2),
    )
    own = as_blocks(scratch.inverses.load(_BAND))
    first, second, third = warpgroup_mma_wait(0, started)
    # On and above the diagonal this holds anything. That reaches only bands that are already known.
    first, second = as_blocks(first.to(gl.float16)), as_blocks(second.to(gl.float16))
    result.store(square_of(first, second, as_blocks(third.to(gl.float16)), own))
    fence_async_shared()
    role_barrier()

    fourth = select_pairs(warp == 3, own, gl.zeros_like(own))
    sums = wgmma.finish(wgmma.start(_left(fourth), result.slice(48, 16)))
    third = select_pairs(warp == 2, own, bands_of(sums)[2].to(gl.float16))
    sums = wgmma.finish(wgmma.start_add(_left(third), result.slice(32, 16), sums))
    second = select_pairs(warp == 1, own, bands_of(sums)[1].to(gl.float16))
    sums = wgmma.finish(wgmma.start_add(_left(second), result.slice(16, 16), sums))
    first = select_pairs(warp == 0, own, bands_of(sums)[0].to(gl.float16))
    role_barrier()  # each warp's wgmmas read all rows
    result.store(square_of(first, second, third, fourth))


@jit
def in_fp16(x: gl.tensor, RESULT: gl.constexpr = SQUARE) -> tuple[gl.tensor, gl.tensor]:
    """`x` as an operand for the inverse, and the factors that restore the product's rows."""
    down, up = fp16_scales(gl.sum(magnitude(x), 1))  # sums issue twice as fast as maxima
    return operand(x * down[:, None], gl.float16, RESULT), up[:, None]
