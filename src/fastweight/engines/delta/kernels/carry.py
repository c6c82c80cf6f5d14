"""The serial part: the state through a run of chunks, and its gradient back through them.

A program holds a block of value channels of one head's state, transposed to `[values, keys]`. Each
product is then the next one's left operand, and the chain never leaves the registers.

For KDA, q and k come decayed by channel from their chunk's start, for each value head, and k comes
negated. `writers` are the keys decayed to the chunk's end, and `carries` has each channel's decay.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    CARRY,
    READ_KEY,
    READ_QUERY,
    WEIGHTS,
    WRITE,
    Vectors,
    key_window,
    load_last,
    load_vector,
    open_prepared,
    open_vectors,
    square_window,
    state_window,
)
from fastweight.tiles.decay import decayed
from fastweight.tiles.integers import reveal
from fastweight.tiles.inverse import times_inverse
from fastweight.tiles.matmul import matmul
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.states import store_state
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import Window, load_tile, store_tile, token_window
from fastweight.tiles.workspaces import (
    ChunkStates,
    find_states,
    state_number,
    workspace_index,
    workspace_row,
)


@triton.jit
def _load_carry(weights: Vectors, carries, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.channel_gate:
        carry = tl.load(carries + index * C.key_block + tl.arange(0, C.key_block))[None, :]
    else:
        carry = load_last(weights, CARRY)
    return carry


@triton.jit
def _load_read(weights: Vectors, ROW: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if C.channel_gate:
        read = tl.full([1, 1], -1.0 if ROW == READ_KEY else 1.0, tl.float32)
    else:
        read = load_vector(weights, ROW)[None, :]
    return read


@triton.jit
def _carried(state: tl.tensor, carry: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For fp32 inputs, `carries` holds logs."""
    return decayed(state, carry, True) if C.channel_gate and C.split_gate else state * carry


@triton.jit
def _head_window(states: ChunkStates, head: tl.tensor, C: tl.constexpr) -> Window:
    number = reveal(states.number)
    height = number.to(tl.int32) * C.state_rows
    return state_window(states.data, number * head, height, C.value_block, C, C.tma)


@triton.jit
def carry_state(
    state: tl.tensor,
    span: Span,
    head: tl.tensor,
    column: tl.tensor,
    q: Strided | None,
    k: Strided,
    v: Strided,
    sequences: Sequences,
    workspace,
    writers: Strided | None,
    carries,
    out: Strided | None,
    states: ChunkStates | None,
    C: tl.constexpr,
    checkpoints: Strided | None = None,
    sequence: tl.tensor = 0,
    checkpoint: tl.tensor = 0,
) -> tl.tensor:
    """The state after the span.

    `out` gets the outputs, or without `q` the errors. `states` gets the state entering each chunk,
    and the sequence's row of `checkpoints` the one entering that chunk.
    """
    chunks = tl.cdiv(span.length, C.chunk)
    first, top = workspace_index(sequences, head, span.entry), workspace_row(sequences, head, span)
    prepared = open_prepared(workspace, sequences, C)
    key_head = head if C.channel_gate else head // C.group
    if C.channel_gate:
        written = key_window(writers, span, head, C, C.tma)
    keys = key_window(k, span, key_head, C, C.tma)
    values = token_window(v, span, head, C.value_dim, C.chunk, C.value_block, C.tma)
    inverses = square_window(prepared.inverse, top, span.length, C, C.tma)
    if q is not None:
        queries = key_window(q, span, key_head, C, C.tma)
        scores = square_window(prepared.scores, top, span.length, C, C.tma)
    if out is not None:
        results = token_window(out, span, head, C.value_dim, C.chunk, C.value_block, C.tma)
    if states is not None:
        incoming = _head_window(states, head, C)
        kept = find_states(states, sequences, span, False, C.chunk)

    # A checkpoint ends a first run of chunks. Within the loop, its store would need shared memory.
    start, end = 0, chunks
    for run in tl.static_range(1 if checkpoints is None else 2):
        if run == 1:
            if end < chunks:
                store_state(checkpoints, sequence, head, column, state, C)
            start, end = end, chunks
        elif checkpoints is not None:
            end = tl.where((checkpoint >= 0) & (checkpoint < chunks), checkpoint, chunks)
        for chunk in tl.range(start, end, num_stages=C.scan_stages):
            row = chunk * C.chunk
            weights = open_vectors(prepared.weights, top + row, span.length - row, WEIGHTS, C)
            carry = _load_carry(weights, carries, first + chunk, C)
            read_key = _load_read(weights, READ_KEY, C)
            write = load_vector(weights, WRITE)[None, :]
            key = load_tile(keys, row, 0)
            value = load_tile(values, row, column).T

            rounded = state.to(key.dtype)
            residual = value - read_key * matmul(rounded, key.T)
            error = times_inverse(residual, load_tile(inverses, row, 0).T)
            result = error
            if q is not None:
                read_query = _load_read(weights, READ_QUERY, C)
                query = load_tile(queries, row, 0)
                score = load_tile(scores, row, 0)
                result = matmul(error.to(key.dtype), score.T, read_query * matmul(rounded, query.T))
            if states is not None:
                store_tile(incoming, state_number(kept, chunk) * C.state_rows + column, 0, rounded)
            if out is not None:
                store_tile(results, row, column, result.to(key.dtype).T)
            writer = load_tile(written, row, 0) if C.channel_gate else key
            state = matmul((error * write).to(key.dtype), writer, _carried(state, carry, C))
    return state


@triton.jit
def carry_gradient(
    d_state: tl.tensor,
    span: Span,
    head: tl.tensor,
    column: tl.tensor,
    q: Strided,
    k: Strided,
    d_out: Strided,
    sequences: Sequences,
    workspace,
    writers: Strided | None,
    carries,
    dv: Strided | None,
    d_states: ChunkStates | None,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradient of the state before the span. `d_states` gets that of each chunk's last."""
    chunks = tl.cdiv(span.length, C.chunk)
    first, top = workspace_index(sequences, head, span.entry), workspace_row(sequences, head, span)
    prepared = open_prepared(workspace, sequences, C)
    key_head = head if C.channel_gate else head // C.group
    if C.channel_gate:
        written = key_window(writers, span, head, C, C.tma)
    queries = key_window(q, span, key_head, C, C.tma)
    keys = key_window(k, span, key_head, C, C.tma)
    d_results = token_window(d_out, span, head, C.value_dim, C.chunk, C.value_block, C.tma)
    inverses = square_window(prepared.inverse, top, span.length, C, C.tma)
    scores = square_window(prepared.scores, top, span.length, C, C.tma)
    if dv is not None:
        d_values = token_window(dv, span, head, C.value_dim, C.chunk, C.value_block, C.tma)
        outgoing = _head_window(d_states, head, C)
        kept = find_states(d_states, sequences, span, True, C.chunk)

    for iteration in tl.range(chunks, num_stages=C.scan_stages):
        chunk = chunks - 1 - iteration
        row = chunk * C.chunk
        weights = open_vectors(prepared.weights, top + row, span.length - row, WEIGHTS, C)
        carry = _load_carry(weights, carries, first + chunk, C)
        read_key = _load_read(weights, READ_KEY, C)
        read_query = _load_read(weights, READ_QUERY, C)
        write = load_vector(weights, WRITE)[None, :]
        query = load_tile(queries, row, 0)
        key = load_tile(keys, row, 0)
        d_result = load_tile(d_results, row, column).T

        rounded = d_state.to(key.dtype)
        if dv is not None:
            store_tile(outgoing, state_number(kept, chunk) * C.state_rows + column, 0, rounded)
        writer = load_tile(written, row, 0) if C.channel_gate else key
        d_error = matmul(d_result, load_tile(scores, row, 0), write * matmul(rounded, writer.T))
        d_residual = times_inverse(d_error, load_tile(inverses, row, 0))
        if dv is not None:
            store_tile(d_values, row, column, d_residual.to(key.dtype).T)
        d_read = d_result if C.channel_gate else (d_result * read_query).to(key.dtype)
        d_state = matmul(d_read, query, _carried(d_state, carry, C))
        d_state = matmul((d_residual * -read_key).to(key.dtype), key, d_state)
    return d_state
