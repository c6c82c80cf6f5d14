"""The roles that carry a state, or its gradient, through the chunks.

A carrier is a warp group that holds 64 value channels of the state as `[values, keys]`. Its steps
are the kernel's serial path, so products run beside arithmetic that does not need them. A read of
shared memory waits for the products before it, so reads come well ahead of their use.
"""

from fastweight.engines.delta.hopper.kernels.pipeline import (
    CARRY,
    READ_KEY,
    READ_QUERY,
    WRITE,
    Pipeline,
    by_column,
    first_weight,
    value_tile,
)
from fastweight.tiles.hopper.instructions import magnitude, pinned, times_now, widened
from fastweight.tiles.hopper.milestones import report, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.products import (
    SQUARE,
    WIDE,
    finish,
    finish_both,
    operand,
    start_product,
    start_sum,
    transposed,
)
from fastweight.tiles.inverse import fp16_scales


@jit
def _meet_keys(
    state: gl.tensor, pipeline: Pipeline, step: gl.tensor, CARRIER: gl.constexpr, C: gl.constexpr
):
    """Begin a step: the chunk's decay, the state as an operand, and its started product with k."""
    tiles, weights, progress, _ = pipeline
    carry, rounded = first_weight(weights, step, CARRY), state.to(tiles.keys.dtype)
    left = operand(rounded, rounded.dtype, SQUARE)
    started = start_product(left, transposed(slot_of(tiles.keys, step)))
    if C.sends_states:
        wait_for(progress.sent, step - 1)
        tiles.states.index(CARRIER).store(rounded)
    report(progress.begun, step)
    return carry, left, started


@jit
def _in_fp16(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """`x` as an operand for the inverse, and the factors that restore the product's rows."""
    down, up = fp16_scales(gl.sum(magnitude(x), 1))  # sums issue twice as fast as maxima
    return operand(x * down[:, None], gl.float16, SQUARE), up[:, None]


@jit
def carry_state(
    state: gl.tensor, pipeline: Pipeline, CARRIER: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The state after the last step. Its results are outputs or, in a backward pass, errors."""
    tiles, weights, progress, steps = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    OUTPUTS: gl.constexpr = not (C.backward or C.maps)
    for step in range(steps):
        tile = transposed(value_tile(tiles, step, CARRIER, C))
        wait_for(progress.solved, step)
        if OUTPUTS:  # each order of the reads and the product is the quicker one in its case
            carry, rounded, read = _meet_keys(state, pipeline, step, CARRIER, C)
        wait_for(progress.landed, step)
        value, read_key = tile.load(SQUARE), by_column(weights, step, READ_KEY)
        if not OUTPUTS:
            carry, rounded, read = _meet_keys(state, pipeline, step, CARRIER, C)
        state = times_now(state, carry)
        residual = widened(value) - finish(read) * read_key

        if OUTPUTS:
            outputs = start_product(rounded, transposed(slot_of(tiles.queries, step)))
            residual, up = _in_fp16(residual)
            outputs = finish(outputs)  # which frees the registers for the weights
            read_query = by_column(weights, step, READ_QUERY)
            write = by_column(weights, step, WRITE)
        else:
            write = by_column(weights, step, WRITE)
            residual, up = _in_fp16(residual)
        errors = start_product(residual, transposed(slot_of(tiles.inverses, step)))
        if OUTPUTS:
            outputs = times_now(outputs, read_query)
        errors = finish(errors) * up

        if OUTPUTS:
            scores = transposed(slot_of(tiles.scores, step))
            outputs = start_sum(operand(errors, dtype, SQUARE), scores, outputs)
        written = operand(pinned((errors * write).to(dtype)), dtype, WIDE)
        results = finish(outputs) if OUTPUTS else errors
        advanced = start_sum(written, slot_of(tiles.keys, step), state)
        if not C.maps:
            tile.store(results.to(dtype))
        state = finish(advanced)
    return state


@jit
def carry_gradient(
    d_state: gl.tensor, pipeline: Pipeline, CARRIER: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The gradient of the first state. Its results are dv."""
    tiles, weights, progress, steps = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    for step in range(steps):
        wait_for(progress.solved, step)
        wait_for(progress.landed, step)
        write = by_column(weights, step, WRITE)
        carry, _rounded, d_errors = _meet_keys(d_state, pipeline, step, CARRIER, C)
        d_state = times_now(d_state, carry)
        d_errors = finish(d_errors) * write

        tile = transposed(value_tile(tiles, step, CARRIER, C))
        d_out, read_query = tile.load(SQUARE), by_column(weights, step, READ_QUERY)
        d_errors = start_sum(tile, slot_of(tiles.scores, step), d_errors)
        read = operand(widened(d_out) * read_query, dtype, WIDE)
        d_errors = finish(d_errors)

        read_key = by_column(weights, step, READ_KEY)
        moved = start_sum(read, slot_of(tiles.queries, step), d_state)
        d_errors, up = _in_fp16(d_errors)
        d_state, d_values = finish_both(
            moved, start_product(d_errors, slot_of(tiles.inverses, step))
        )
        d_values *= up

        read = operand(d_values * read_key * -1.0, dtype, WIDE)
        moved = start_sum(read, slot_of(tiles.keys, step), d_state)
        if not C.maps:
            tile.store(d_values.to(dtype))
        d_state = finish(moved)
    return d_state
