"""The kernels that carry states. A program takes one value block of one head of one sequence."""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.carry import carry_gradient, carry_state
from fastweight.engines.delta.kernels.segments import apply_map, identity_map, map_index, store_map
from fastweight.tiles.sequences import Sequences, segment_span, sequence_span
from fastweight.tiles.slots import Slots, find_rows
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided


@triton.jit
def _assignment(ROWS: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sequence, value head and first row of the state. Neighbours share their keys in the cache."""
    BLOCKS: tl.constexpr = ROWS // C.value_block
    pair, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    return pair // C.value_heads, pair % C.value_heads, block * C.value_block


@triton.jit
def scan_maps(
    k: Strided,
    v: Strided,
    sequences: Sequences,
    workspace,
    writers: Strided | None,
    carries,
    maps,
    C: tl.constexpr,
) -> None:
    """The map of each segment but the last. The grid's second axis is the segment."""
    sequence, head, row = _assignment(C.state_rows + C.key_block, C)
    segment, segments = tl.program_id(1), tl.num_programs(1) + 1
    span, last = segment_span(
        sequence_span(sequences, sequence, C.chunk), segment, segments, C.chunk
    )
    if segment >= last:
        return
    # The rows of M lie past the last value channel, so the values that they load are zeros.
    block = identity_map(row, C)
    block = carry_state(
        block, span, head, row, None, k, v, sequences, workspace, writers, carries, None, None, C
    )
    store_map(maps, map_index(sequence, segment, segments, head, C), row, block, C)


@triton.jit
def scan_forward(
    q: Strided | None,
    k: Strided,
    v: Strided,
    sequences: Sequences,
    workspace,
    writers: Strided | None,
    carries,
    maps,
    initial: Strided | None,
    final: Strided | None,
    out: Strided | None,
    states,
    slots: Slots | None,
    checkpoints: Strided | None,
    C: tl.constexpr,
) -> None:
    """The outputs and the final state. The grid's second axis is the segment.

    With `slots`, the initial and final states are a pool's.
    """
    sequence, head, column = _assignment(C.state_rows, C)
    segment, segments = tl.program_id(1), tl.num_programs(1)
    if segment == segments - 1:
        clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    span, last = segment_span(
        sequence_span(sequences, sequence, C.chunk), segment, segments, C.chunk
    )
    if segment > last:
        return
    if slots is None:
        state = load_state(initial, sequence, head, column, C)
        target, checkpoint = sequence, 0
    else:
        source, target, checkpoint = find_rows(slots, sequences, sequence, span, C.chunk)
        state = load_state(initial, tl.maximum(source, 0), head, column, C)
        state = tl.where(source >= 0, state, 0.0)
    if C.splits:
        for earlier in tl.range(segment, num_stages=1):
            state = apply_map(
                maps, map_index(sequence, earlier, segments, head, C), column, state, C
            )
    state = carry_state(
        state, span, head, column, q, k, v, sequences, workspace, writers, carries, out, states, C,
        checkpoints, sequence, checkpoint,
    )  # fmt: skip
    if segment == last:
        if slots is None or target >= 0:
            store_state(final, target, head, column, state, C)


@triton.jit
def scan_backward(
    q: Strided,
    k: Strided,
    v: Strided,
    d_out: Strided,
    sequences: Sequences,
    workspace,
    writers: Strided | None,
    carries,
    initial: Strided | None,
    d_final: Strided | None,
    d_initial: Strided | None,
    errors: Strided,
    dv: Strided,
    states,
    d_states,
    C: tl.constexpr,
) -> None:
    """The states again, and their gradients. Neither needs the other, so they share a launch."""
    sequence, head, column = _assignment(C.state_rows, C)
    span = sequence_span(sequences, sequence, C.chunk)
    if tl.program_id(1) == 0:
        d_state = load_state(d_final, sequence, head, column, C)
        d_state = carry_gradient(
            d_state,
            span,
            head,
            column,
            q,
            k,
            d_out,
            sequences,
            workspace,
            writers,
            carries,
            dv,
            d_states,
            C,
        )
        store_state(d_initial, sequence, head, column, d_state, C)
    else:
        state = load_state(initial, sequence, head, column, C)
        carry_state(
            state,
            span,
            head,
            column,
            None,
            k,
            v,
            sequences,
            workspace,
            writers,
            carries,
            errors,
            states,
            C,
        )
