"""What a program of the step kernels works on."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.pools import Indices, Pool, load_index
from fastweight.tiles.sequences import Sequences, Span, sequence_span


class StepWork(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    column: tl.tensor  # the first value channel
    span: Span
    slot: tl.tensor
    is_real: tl.tensor  # whether the slot is one of the pool's, and not padding


@triton.jit
def find_work(
    sequences: Sequences,
    pool: Pool | None,
    slots: Indices | None,
    resume: Indices | None,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> StepWork:
    """For programs of `WIDTH` value channels. Until this call, the kernel before may be running."""
    BLOCKS: tl.constexpr = (C.value_dim + WIDTH - 1) // WIDTH
    if C.starts_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    pair, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * WIDTH
    sequence, head = pair // C.value_heads, pair % C.value_heads
    slot, is_real = sequence.to(tl.int64), sequence < 0
    if pool is not None:
        if slots is not None:
            chosen = 0 if resume is None else load_index(resume, sequence, 0) - 1
            slot = load_index(slots, sequence, chosen)
        is_real = (slot >= C.first_slot) & (slot < reveal(pool.rows))
    return StepWork(sequence, head, column, sequence_span(sequences, sequence, 1), slot, is_real)
