"""Where a chunk lies in the buffers that kernels hand to each other. All have their heads first.

What is small has an entry for each chunk. Squares and vectors have a row for each token, so a short
chunk has only its first rows, and an empty sequence none.

Chunk states are by entry too, unless the batch is packed and has no states at its sequences' ends.
Then the state before token t is number `t // chunk`, and number 0 has the zeros of all those ends.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal
from fastweight.tiles.sequences import Sequences, Span, sequence_span


class ChunkStates(NamedTuple):
    """A kernel argument: `[heads, number, ...]`, with a state for one side of each chunk."""

    data: torch.Tensor
    number: int  # hidden, like the next
    is_by_entry: int


class StateRun(NamedTuple):
    """Which of a head's chunk states are those of a span."""

    first: tl.tensor
    outer: tl.tensor  # the span's chunk that has number 0 instead, if there is one


def chunk_states(data: torch.Tensor, is_by_entry: bool) -> ChunkStates:
    return ChunkStates(data, hide(data.shape[1]), hide(int(is_by_entry)))


@triton.jit
def workspace_index(sequences: Sequences, head: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The int64 position of a chunk in `[heads, entries, ...]`."""
    return reveal(sequences.entries) * head + entry


@triton.jit
def count_rows(sequences: Sequences) -> tl.tensor:
    """Those of one head."""
    rows = reveal(sequences.tokens)
    if sequences.offsets is None:
        rows *= reveal(sequences.number)
    return rows


@triton.jit
def workspace_row(sequences: Sequences, head: tl.tensor, span: Span) -> tl.tensor:
    """The int64 position of a span's first token in `[heads, tokens, ...]`."""
    return count_rows(sequences) * head + span.batch * reveal(sequences.tokens) + span.start


@triton.jit
def find_states(
    states: ChunkStates, sequences: Sequences, span: Span, AFTER: tl.constexpr, CHUNK: tl.constexpr
) -> StateRun:
    """For states before their chunks' first tokens, or `AFTER` their last."""
    first, outer = span.entry, span.entry * 0 - 1
    if sequences.offsets is not None:
        if reveal(states.is_by_entry) == 0:
            whole = sequence_span(sequences, span.entry - span.start // CHUNK, CHUNK)
            first, outer = span.start // CHUNK, whole.entry - span.entry
            if AFTER:
                first, outer = first + 1, outer + (whole.length - 1) // CHUNK
    return StateRun(first, outer)


@triton.jit
def state_number(run: StateRun, chunk: tl.tensor) -> tl.tensor:
    return tl.where(chunk == run.outer, 0, run.first + chunk)


@triton.jit
def state_index(
    states: ChunkStates,
    sequences: Sequences,
    head: tl.tensor,
    chunk: Span,
    AFTER: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The int64 position of one chunk's state."""
    run = find_states(states, sequences, chunk, AFTER, CHUNK)
    return reveal(states.number) * head + state_number(run, 0)
