"""The serial part. A program carries a `[values, keys]` block of one head's state in registers.

The state's gradient obeys the same recurrence in the other direction, with queries for keys and
the cotangent for values. With `cotangent` the same kernels carry that, and their outputs are dv.

A segment of a sequence maps the state S to `S * decay + H`. So long sequences are split in time:
`scan_maps` finds each segment's map, and each segment then chains those before it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.workspace import (
    Prepared,
    cells,
    load_scores,
    state_window,
    value_window,
)
from fastweight.tiles.decay import decayed
from fastweight.tiles.matmul import matmul
from fastweight.tiles.sequences import Sequences, Span, segment_span, sequence_span, workspace_index
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile


class _SegmentWork(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor  # a query head
    owner: tl.tensor  # the head of the values and the states
    leads: tl.tensor  # whether it is the first of its group
    column: tl.tensor
    span: Span  # the segment
    last: tl.tensor  # the last of the sequence's turns


@triton.jit
def _find_work(sequences: Sequences, segments: tl.tensor, C: tl.constexpr) -> _SegmentWork:
    """The grid's second axis counts segments in the order of travel."""
    BLOCKS: tl.constexpr = (C.value_dim + C.value_block - 1) // C.value_block
    pair, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * C.value_block
    sequence, head = pair // C.query_heads, pair % C.query_heads
    whole = sequence_span(sequences, sequence, C.chunk)
    span, last = segment_span(whole, tl.program_id(1), segments, C.chunk)
    if C.reverse != C.cotangent:
        span, last = segment_span(whole, last - tl.program_id(1), segments, C.chunk)
    owner = head if C.cotangent else head // C.group
    return _SegmentWork(sequence, head, owner, head % C.group == 0, column, span, last)


@triton.jit
def _map_cells(maps, turn: tl.tensor, segments: tl.tensor, C: tl.constexpr):
    """Where a program's H lies, and the decay after it."""
    index = tl.program_id(0).to(tl.int64) * (segments - 1) + turn
    origin = maps + index * ((C.value_block + 1) * C.key_block)
    block = cells(origin, 0, C.value_block, C.key_block, C.key_block)
    return block, cells(origin, C.value_block, 1, C.key_block, C.key_block)


@triton.jit
def _decayed(state: tl.tensor, carry: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return decayed(state, carry, True) if C.precision == "fp32" else state * carry


@triton.jit
def _carry(
    state: tl.tensor,
    work: _SegmentWork,
    v: Strided,
    sequences: Sequences,
    prepared: Prepared,
    out: Strided | None,
    states,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state after the segment, and the segment's decay."""
    span, chunks = work.span, tl.cdiv(work.span.length, C.chunk)
    writers = prepared.queries if C.cotangent else prepared.keys
    values, decay = (
        value_window(v, span, work.owner, C),
        tl.full([1, C.key_block], 1.0, tl.float32),
    )
    for iteration in tl.range(chunks, num_stages=C.stages):
        chunk = chunks - 1 - iteration if C.reverse != C.cotangent else iteration
        index = workspace_index(sequences, work.head, span.entry + chunk)
        carry = tl.load(cells(prepared.carries, index, 1, C.key_block, C.key_block))
        writer = tl.load(cells(writers, index, C.chunk, C.key_block, C.key_block))
        value = load_tile(values, chunk * C.chunk, work.column).T
        narrow = state.to(value.dtype)
        if states is not None:
            kept = workspace_index(sequences, work.owner, span.entry + chunk)
            height = tl.where(work.leads | C.cotangent, C.value_dim, 0)
            store_tile(state_window(states, kept, height, C.key_block, C), work.column, 0, narrow)
        if out is not None:
            readers = prepared.keys if C.cotangent else prepared.queries
            reader = tl.load(cells(readers, index, C.chunk, C.key_block, C.key_block))
            scores, result = load_scores(prepared.scores, index, C), matmul(narrow, reader.T)
            if prepared.residuals is not None:
                low = load_scores(prepared.residuals, index, C)
                result = matmul(value, low, result)
            result = matmul(value, scores if C.cotangent else scores.T, result)
            results = value_window(out, span, work.head, C)
            store_tile(results, chunk * C.chunk, work.column, result.to(value.dtype).T)
        state = matmul(value, writer, _decayed(state, carry, C))
        decay = _decayed(decay, carry, C)
    return state, decay


@triton.jit
def scan_maps(v: Strided, sequences: Sequences, prepared: Prepared, maps, C: tl.constexpr) -> None:
    """The map of each segment but the last."""
    segments = tl.num_programs(1) + 1
    work = _find_work(sequences, segments, C)
    if tl.program_id(1) >= work.last:
        return
    zero = tl.zeros([C.value_block, C.key_block], tl.float32)
    added, decay = _carry(zero, work, v, sequences, prepared, None, None, C)
    added_cells, decay_cells = _map_cells(maps, tl.program_id(1), segments, C)
    tl.store(added_cells, added)
    tl.store(decay_cells, decay)


@triton.jit
def scan_decays(
    v: Strided,
    sequences: Sequences,
    prepared: Prepared,
    maps,
    initial: Strided | None,
    final: Strided | None,
    out: Strided | None,
    states,
    C: tl.constexpr,
) -> None:
    """The outputs, the final state and the state that enters each chunk, as they are asked for.

    Each query head of a group carries the same state, and the first one writes it. Their
    gradients differ, and the first one takes that of the final state.
    """
    work = _find_work(sequences, tl.num_programs(1), C)
    if tl.program_id(1) == tl.num_programs(1) - 1:
        clear_spare_tokens(out, sequences, C.query_heads, C.value_dim)
    if tl.program_id(1) > work.last:
        return
    state = load_state(initial, work.sequence, work.head // C.group, work.column, C)
    if C.cotangent:
        state = tl.where(work.leads, state, 0.0)
    for earlier in tl.range(tl.program_id(1), num_stages=1):
        added, decay = _map_cells(maps, earlier, tl.num_programs(1), C)
        state = state * tl.load(decay) + tl.load(added)
    state = _carry(state, work, v, sequences, prepared, out, states, C)[0]
    if (tl.program_id(1) == work.last) & (work.leads | C.cotangent):
        store_state(final, work.sequence, work.owner, work.column, state, C)
