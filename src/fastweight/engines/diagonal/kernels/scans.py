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
    row_window,
    state_window,
    value_window,
)
from fastweight.tiles.decay import decayed
from fastweight.tiles.integers import reveal
from fastweight.tiles.matmul import matmul
from fastweight.tiles.posts import (
    Posts,
    count_crossed,
    count_scan_laps,
    crossed_cut,
    find_segment,
    segment_after,
)
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile
from fastweight.tiles.workspaces import (
    ChunkStates,
    find_states,
    state_number,
    workspace_index,
    workspace_row,
)


class _Block(NamedTuple):
    """What a program carries."""

    place: tl.tensor
    head: tl.tensor  # a query head
    owner: tl.tensor  # the head of the values and the states
    leads: tl.tensor  # whether it is the first of its group
    column: tl.tensor


@triton.jit
def _find_block(C: tl.constexpr) -> _Block:
    BLOCKS: tl.constexpr = (C.value_dim + C.value_block - 1) // C.value_block
    pair, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * C.value_block
    place, head = pair // C.query_heads, pair % C.query_heads
    owner = head if C.cotangent else head // C.group
    return _Block(place, head, owner, head % C.group == 0, column)


@triton.jit
def _map_cells(maps, cut: tl.tensor, C: tl.constexpr):
    """Where a program's H lies, and the decay after it."""
    EACH: tl.constexpr = C.query_heads * ((C.value_dim + C.value_block - 1) // C.value_block)
    index = cut.to(tl.int64) * EACH + tl.program_id(0) % EACH
    origin = maps + index * ((C.value_block + 1) * C.key_block)
    block = cells(origin, 0, C.value_block, C.key_block, C.key_block)
    return block, cells(origin, C.value_block, 1, C.key_block, C.key_block)


@triton.jit
def _decayed(state: tl.tensor, carry: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return decayed(state, carry, True) if C.precision == "fp32" else state * carry


@triton.jit
def _carry(
    state: tl.tensor,
    block: _Block,
    span: Span,
    v: Strided,
    sequences: Sequences,
    prepared: Prepared,
    out: Strided | None,
    states: ChunkStates | None,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state after the span, and the span's decay."""
    BACKWARDS: tl.constexpr = C.reverse != C.cotangent
    chunks, top = tl.cdiv(span.length, C.chunk), workspace_row(sequences, block.head, span)
    written = prepared.queries if C.cotangent else prepared.keys
    writers = row_window(written, top, span.length, C.key_block, C)
    if out is not None:
        read = prepared.keys if C.cotangent else prepared.queries
        readers = row_window(read, top, span.length, C.key_block, C)
    values = value_window(v, span, block.owner, C)
    if states is not None:
        run = find_states(states, sequences, span, BACKWARDS, C.chunk)
    decay = tl.full([1, C.key_block], 1.0, tl.float32)
    for iteration in tl.range(chunks, num_stages=C.stages):
        chunk = chunks - 1 - iteration if BACKWARDS else iteration
        index = workspace_index(sequences, block.head, span.entry + chunk)
        row, rest = top + chunk * C.chunk, span.length - chunk * C.chunk
        carry = tl.load(cells(prepared.carries, index, 1, C.key_block, C.key_block))
        writer = load_tile(writers, chunk * C.chunk, 0)
        value = load_tile(values, chunk * C.chunk, block.column).T
        narrow = state.to(value.dtype)
        if states is not None:
            kept = reveal(states.number) * block.owner + state_number(run, chunk)
            height = tl.where(block.leads | C.cotangent, C.value_dim, 0)
            store_tile(state_window(states, kept, height, C.key_block, C), block.column, 0, narrow)
        if out is not None:
            reader = load_tile(readers, chunk * C.chunk, 0)
            scores, result = load_scores(prepared.scores, row, rest, C), matmul(narrow, reader.T)
            if prepared.residuals is not None:
                result = matmul(value, load_scores(prepared.residuals, row, rest, C), result)
            result = matmul(value, scores if C.cotangent else scores.T, result)
            results = value_window(out, span, block.head, C)
            store_tile(results, chunk * C.chunk, block.column, result.to(value.dtype).T)
        state = matmul(value, writer, _decayed(state, carry, C))
        decay = _decayed(decay, carry, C)
    return state, decay


@triton.jit
def scan_maps(
    v: Strided, sequences: Sequences, posts: Posts, prepared: Prepared, maps, C: tl.constexpr
) -> None:
    """At each cut, the map of the segment that the scan crosses just before it."""
    block = _find_block(C)
    segment, is_own = find_segment(sequences, posts, block.place, 0, C.chunk)
    if ~is_own | (segment.index == segment.last):
        return
    span = segment.span
    if C.reverse != C.cotangent:
        span = segment_after(sequences, posts, segment, C.chunk)
    zero = tl.zeros([C.value_block, C.key_block], tl.float32)
    added, decay = _carry(zero, block, span, v, sequences, prepared, None, None, C)
    added_cells, decay_cells = _map_cells(maps, segment.first_cut + segment.index, C)
    tl.store(added_cells, added)
    tl.store(decay_cells, decay)


@triton.jit
def scan_decays(
    v: Strided,
    sequences: Sequences,
    posts: Posts,
    prepared: Prepared,
    maps,
    initial: Strided | None,
    final: Strided | None,
    out: Strided | None,
    states: ChunkStates | None,
    is_fused,
    C: tl.constexpr,
) -> None:
    """The outputs, the final state and the state that enters each chunk, as they are asked for.

    Each query head of a group carries the same state, and the first one writes it. Their
    gradients differ, and the first one takes that of the final state.
    """
    BACKWARDS: tl.constexpr = C.reverse != C.cotangent
    COPIES: tl.constexpr = final is not None  # an empty sequence's state
    block = _find_block(C)
    clear_spare_tokens(out, sequences, C.query_heads, C.value_dim)
    if is_fused is not None:
        if tl.load(is_fused):
            return
    for lap in tl.range(count_scan_laps(sequences, posts, block.place, COPIES), disable_licm=True):
        segment, is_own = find_segment(sequences, posts, block.place, lap, C.chunk)
        if is_own & ((segment.span.length > 0) | COPIES):
            state = load_state(initial, segment.sequence, block.head // C.group, block.column, C)
            if C.cotangent:
                state = tl.where(block.leads, state, 0.0)
            crossed = count_crossed(segment, BACKWARDS)
            for turn in tl.range(crossed, num_stages=1):
                added, decay = _map_cells(maps, crossed_cut(segment, turn, BACKWARDS), C)
                state = state * tl.load(decay) + tl.load(added)
            state = _carry(state, block, segment.span, v, sequences, prepared, out, states, C)[0]
            if (crossed == segment.last) & (block.leads | C.cotangent):
                store_state(final, segment.sequence, block.owner, block.column, state, C)
