"""The kernel that chains the maps of a cut sequence. They are those of `kernels.segments`.

Gradients have such maps in the other direction. After the relayed states, the buffer of passed
states is `[cuts, 2, value heads, 128, 128]`, with a map's h and then its M. A
sequence's first cut has its true state instead of h, and `chain_maps` puts that of each later cut
there too. M is in bf16, as a high and then a low part.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.hopper.kernels.rosters import MAPS, header_at, small
from fastweight.engines.delta.hopper.kernels.scheduler import Limits
from fastweight.tiles.matmul import matmul


@triton.jit
def passed_cells(passed, state: tl.tensor, rows: tl.tensor, columns: tl.tensor):
    return passed + state.to(tl.int64) * (128 * 128) + (rows[:, None] * 128 + columns[None, :])


@triton.jit
def transition_cells(
    passed, state: tl.tensor, rows: tl.tensor, columns: tl.tensor, PART: tl.constexpr
):
    return passed_cells(passed.to(tl.pointer_type(tl.bfloat16)), 2 * state + PART, rows, columns)


@triton.jit
def chain_maps(table, limits: Limits, passed, C: tl.constexpr) -> None:
    """One CTA per head and some rows. It takes the cut sequences in turn."""
    BLOCKS: tl.constexpr = 128 // C.chain_rows
    heads, head = C.value_heads, tl.program_id(0) // BLOCKS
    rows = tl.program_id(0) % BLOCKS * C.chain_rows + tl.arange(0, C.chain_rows)
    keys, step = tl.arange(0, 128), 2 * heads
    cut, cuts = 0, tl.load(header_at(table, MAPS, 0) + 3)
    while cut < cuts:
        links = tl.load(table + cut)
        first = small(limits.relays) + cut * step + head
        state = tl.load(passed_cells(passed, first, rows, keys))
        for link in tl.range(1, links + 1, num_stages=3):
            own = first + link * step
            cells = passed_cells(passed, own, rows, keys)
            high = tl.load(transition_cells(passed, own + heads, keys, keys, 0))
            low = tl.load(transition_cells(passed, own + heads, keys, keys, 1))
            rounded = state.to(tl.bfloat16)
            moved = matmul(rounded, low, tl.load(cells))
            state = matmul(rounded, high, matmul((state - rounded).to(tl.bfloat16), high, moved))
            tl.store(cells, state)
        cut += links + 1
