"""The kernels that carry states. A program takes one value block of one head of one segment."""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.carry import carry_gradient, carry_state
from fastweight.engines.delta.kernels.segments import apply_map, identity_map, map_index, store_map
from fastweight.tiles.posts import (
    Posts,
    Segment,
    count_crossed,
    count_scan_laps,
    crossed_cut,
    find_segment,
    segment_after,
)
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Slots, find_rows
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import ChunkStates


@triton.jit
def _assignment(
    ROWS: tl.constexpr, DIRECTIONS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Place, direction, value head and first row. Neighbours share their keys in the cache."""
    BLOCKS: tl.constexpr = ROWS // C.value_block
    pair, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    scan, head = pair // C.value_heads, pair % C.value_heads
    return scan // DIRECTIONS, scan % DIRECTIONS, head, block * C.value_block


@triton.jit
def scan_maps(
    q: Strided | None,
    k: Strided,
    v: Strided,
    d_out: Strided | None,
    sequences: Sequences,
    posts: Posts,
    workspace,
    writers: Strided | None,
    carries,
    maps,
    C: tl.constexpr,
) -> None:
    """The maps at each cut. Its posts are a segment apart."""
    DIRECTIONS: tl.constexpr = 1 if d_out is None else 2
    place, direction, head, row = _assignment(C.state_rows + C.key_block, DIRECTIONS, C)
    segment, is_own = find_segment(sequences, posts, place, 0, C.chunk)
    if ~is_own | (segment.index == segment.last):
        return
    # The rows of M lie past the last value channel, so the values that they load are zeros.
    block = identity_map(row, C)
    if d_out is None or direction == 0:
        block = carry_state(
            block, segment.span, head, row, None, k, v, sequences, workspace, writers, carries,
            None, None, C,
        )  # fmt: skip
    else:
        span = segment_after(sequences, posts, segment, C.chunk)
        block = carry_gradient(
            block, span, head, row, q, k, d_out, sequences, workspace, writers, carries,
            None, None, C,
        )  # fmt: skip
    cut = segment.first_cut + segment.index
    store_map(maps, map_index(cut, direction, head, DIRECTIONS, C), row, block, C)


@triton.jit
def _reach_segment(
    state: tl.tensor,
    maps,
    segment: Segment,
    head: tl.tensor,
    column: tl.tensor,
    REVERSE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """From a sequence's initial state, or in reverse from its final state's gradient."""
    if C.splits:
        for turn in tl.range(count_crossed(segment, REVERSE), num_stages=1):
            cut = crossed_cut(segment, turn, REVERSE)
            index = map_index(cut, 1 if REVERSE else 0, head, DIRECTIONS, C)
            state = apply_map(maps, index, column, state, C)
    return state


@triton.jit
def scan_forward(
    q: Strided | None,
    k: Strided,
    v: Strided,
    sequences: Sequences,
    posts: Posts,
    workspace,
    writers: Strided | None,
    carries,
    maps,
    initial: Strided | None,
    final: Strided | None,
    out: Strided | None,
    states: ChunkStates | None,
    slots: Slots | None,
    checkpoints: Strided | None,
    C: tl.constexpr,
) -> None:
    """The outputs and the final state. With `slots`, the initial and final states are a pool's."""
    place, _, head, column = _assignment(C.state_rows, 1, C)
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    COPIES: tl.constexpr = final is not None and slots is None  # an empty sequence's state
    for lap in tl.range(count_scan_laps(sequences, posts, place, COPIES), disable_licm=True):
        segment, is_own = find_segment(sequences, posts, place, lap, C.chunk)
        sequence, span = segment.sequence, segment.span
        if is_own & ((span.length > 0) | COPIES):
            if slots is None:
                state = load_state(initial, sequence, head, column, C)
                target, checkpoint = sequence, 0
            else:
                source, target, checkpoint = find_rows(slots, sequences, sequence, span, C.chunk)
                state = load_state(initial, tl.maximum(source, 0), head, column, C)
                state = tl.where(source >= 0, state, 0.0)
            state = _reach_segment(state, maps, segment, head, column, False, 1, C)
            state = carry_state(
                state, span, head, column, q, k, v, sequences, workspace, writers, carries,
                out, states, C, checkpoints, sequence, checkpoint,
            )  # fmt: skip
            if segment.index == segment.last:
                if slots is None or target >= 0:
                    store_state(final, target, head, column, state, C)


@triton.jit
def scan_backward(
    q: Strided,
    k: Strided,
    v: Strided,
    d_out: Strided,
    sequences: Sequences,
    posts: Posts,
    workspace,
    writers: Strided | None,
    carries,
    maps,
    initial: Strided | None,
    d_final: Strided | None,
    d_initial: Strided | None,
    errors: Strided,
    dv: Strided,
    states: ChunkStates,
    d_states: ChunkStates,
    C: tl.constexpr,
) -> None:
    """The states again, and their gradients. Neither needs the other, so they share a launch."""
    place, direction, head, column = _assignment(C.state_rows, 2, C)
    COPIES: tl.constexpr = d_initial is not None
    for lap in tl.range(count_scan_laps(sequences, posts, place, COPIES), disable_licm=True):
        segment, is_own = find_segment(sequences, posts, place, lap, C.chunk)
        sequence, span = segment.sequence, segment.span
        if is_own & ((span.length > 0) | ((direction == 0) & COPIES)):
            if direction == 0:
                d_state = load_state(d_final, sequence, head, column, C)
                d_state = _reach_segment(d_state, maps, segment, head, column, True, 2, C)
                d_state = carry_gradient(
                    d_state, span, head, column, q, k, d_out, sequences, workspace, writers,
                    carries, dv, d_states, C,
                )  # fmt: skip
                if segment.index == 0:
                    store_state(d_initial, sequence, head, column, d_state, C)
            else:
                state = load_state(initial, sequence, head, column, C)
                state = _reach_segment(state, maps, segment, head, column, False, 2, C)
                carry_state(
                    state, span, head, column, None, k, v, sequences, workspace, writers, carries,
                    errors, states, C,
                )  # fmt: skip
