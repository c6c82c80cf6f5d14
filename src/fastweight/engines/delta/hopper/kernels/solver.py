"""The role that computes what a chunk needs and that does not depend on the state."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.pipeline import (
    GATE,
    KEY_FACTOR,
    QUERY_FACTOR,
    SINCE_ANCHOR,
    TO_ANCHORS,
    WRITER,
    WRITTEN_AT,
    Pipeline,
    by_row,
    weight,
)
from fastweight.tiles.hopper.bands import (
    below_diagonal,
    block_indices,
    own_columns,
    own_rows,
    square_of,
)
from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.inverse import Scratch, invert_blocks, join_blocks
from fastweight.tiles.hopper.milestones import report_operands, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.products import SQUARE, finish, start_product, transposed


class _Factors(NamedTuple):
    """A warp's reach. Left of its diagonal block it is a row factor times a column factor."""

    own: gl.tensor  # the diagonal block
    rows: gl.tensor
    first: gl.tensor  # the columns of three bands, which are 0 from the diagonal on
    second: gl.tensor
    third: gl.tensor


@jit
def _columns(weights, step: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return own_columns(weight(weights, step, ROW))


@jit
def _factors(weights, step: gl.tensor) -> _Factors:
    decay = gl.exp2(own_rows(weight(weights, step, GATE)) - _columns(weights, step, WRITTEN_AT))
    return _Factors(
        pinned(gl.where(below_diagonal(0), decay * _columns(weights, step, WRITER), 0.0)),
        own_rows(weight(weights, step, SINCE_ANCHOR)),
        _columns(weights, step, TO_ANCHORS),
        _columns(weights, step, TO_ANCHORS + 1),
        _columns(weights, step, TO_ANCHORS + 2),
    )


@jit
def _reach(factors: _Factors) -> gl.tensor:
    own, rows, first, second, third = factors
    warp = block_indices()[0]
    return square_of(
        gl.where(warp == 0, own, rows * first),
        gl.where(warp == 1, own, rows * second),
        gl.where(warp == 2, own, rows * third),
        gl.where(warp == 3, own, 0.0),
    )


@jit
def solve(
    pipeline: Pipeline,
    scratch: Scratch,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    QUERIES: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A warp group. It writes the inverse B and, with `QUERIES`, the scores P."""
    tiles, weights, progress, steps = pipeline
    for step in range(FIRST, steps, C.solvers):
        wait_for(progress.loaded, step)
        # Behind the products, which fill the shared-memory pipe, these loads would stall.
        factors = _factors(weights, step)
        key_factor, query_factor = -1.0, scale
        if C.normalize:
            key_factor = -by_row(weights, step, KEY_FACTOR, SQUARE)
            query_factor = by_row(weights, step, QUERY_FACTOR, SQUARE)
        key = slot_of(tiles.keys, step)

        # Beside the reach there is room for one product at a time.
        started = start_product(slot_of(tiles.queries, step) if QUERIES else key, transposed(key))
        reach = pinned(_reach(factors))
        if QUERIES:
            scores = pinned((finish(started) * reach * query_factor).to(key.dtype))
            started = start_product(key, transposed(key))
            if C.solvers == 1:  # two have the registers to hold the scores, and less time to wait
                wait_for(progress.begun, step + 1 - C.solutions)
                slot_of(tiles.scores, step).store(scores)
        system = pinned((finish(started) * reach * key_factor).to(gl.float16))

        invert_blocks(system, scratch)
        if C.solvers == 2 or not QUERIES:
            wait_for(progress.begun, step + 1 - C.solutions)
            if QUERIES:
                slot_of(tiles.scores, step).store(scores)
        join_blocks(system, scratch, slot_of(tiles.inverses, step))
        report_operands(progress.solved, step)
