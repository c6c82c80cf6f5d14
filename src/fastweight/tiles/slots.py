"""Where a scan finds and leaves its states when they are a pool's, worked out on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.runtime.constants import CHECKPOINT_SPACING
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span, sequence_span

_SPACING = tl.constexpr(CHECKPOINT_SPACING)


class Slots(NamedTuple):
    """A kernel argument, as in a `Prefill`. Tables are contiguous, and the numbers hidden."""

    slots: torch.Tensor
    continues: torch.Tensor | None
    checkpoint_tokens: torch.Tensor | None
    least_tokens: int
    first_slot: int
    slot_count: int
    is_gathered: int  # whether the initial states are a copy, with a row for each sequence


class Rows(NamedTuple):
    """Those of one sequence. A negative one is none."""

    source: tl.tensor
    target: tl.tensor
    checkpoint: tl.tensor  # the chunk that it enters, counted in the span that is scanned


@triton.jit
def find_rows(
    slots: Slots, sequences: Sequences, sequence: tl.tensor, span: Span, CHUNK: tl.constexpr
) -> Rows:
    whole, slot = sequence_span(sequences, sequence, CHUNK), tl.load(slots.slots + sequence)
    is_real = (slot >= reveal(slots.first_slot)) & (slot < reveal(slots.slot_count))
    slot = tl.where(is_real, slot, -1).to(tl.int32)
    source = tl.where(is_real & (reveal(slots.is_gathered) == 1), sequence, slot)
    if slots.continues is not None:
        source = tl.where(tl.load(slots.continues + sequence), source, -1)
    checkpoint = slot * 0 - 1
    if slots.checkpoint_tokens is not None:
        tokens = tl.load(slots.checkpoint_tokens + sequence)
        is_kept = (tokens >= reveal(slots.least_tokens)) & (tokens < whole.length)
        chunk = tokens.to(tl.int32) // CHUNK - (span.entry - whole.entry)
        checkpoint = tl.where(is_kept & (tokens % _SPACING == 0), chunk, -1)
    return Rows(source, tl.where(whole.length > 0, slot, -1), checkpoint)
