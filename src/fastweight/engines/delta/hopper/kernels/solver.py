"""The role that computes what a chunk needs and that does not depend on the state."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.pipeline import Pipeline, Weights, by_row
from fastweight.tiles.hopper.bands import (
    band_columns,
    block_indices,
    own_columns,
    own_rows,
    square_of,
)
from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.inverse import Scratch, invert_blocks, join_blocks
from fastweight.tiles.hopper.milestones import report_operands, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.products import SQUARE, finish, finish_both, start_product, transposed

_NEVER = gl.constexpr(-1e30)  # an exponent whose power is 0


class _Factors(NamedTuple):
    """A warp's reach, in few enough registers to be computed while two products are in flight.

    Left of its diagonal block, the decay factors around the block's first token, with both
    exponents at most 0.
    """

    own: gl.tensor  # the diagonal block
    rows: gl.tensor
    first: gl.tensor  # the columns of three bands, which are 0 from the diagonal on
    second: gl.tensor
    third: gl.tensor


@jit
def _band_factors(gate, writer, anchor: gl.tensor, BAND: gl.constexpr) -> gl.tensor:
    anchor = gl.where(block_indices()[0] > BAND, anchor, _NEVER)
    return pinned(gl.exp2(anchor - band_columns(gate, BAND)) * band_columns(writer, BAND))


@jit
def _factors(weights: Weights, step: gl.tensor) -> _Factors:
    gate, writer = slot_of(weights.gate, step), slot_of(weights.writer, step)
    _, row, column = block_indices()
    read_at, written_at = own_rows(gate), own_columns(gate)
    own = gl.where(row >= column, gl.exp2(read_at - written_at) * own_columns(writer), 0.0)
    anchor = gl.max(written_at, 2)[:, :, None]
    return _Factors(
        pinned(own),
        pinned(gl.exp2(read_at - anchor)),
        _band_factors(gate, writer, anchor, 0),
        _band_factors(gate, writer, anchor, 1),
        _band_factors(gate, writer, anchor, 2),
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
        key = slot_of(tiles.keys, step)
        key_key = start_product(key, transposed(key))
        if QUERIES:
            query_key = start_product(slot_of(tiles.queries, step), transposed(key))
        key_factor, query_factor = -1.0, scale
        if C.normalize:
            key_factor = -by_row(weights.key, step, SQUARE)
            query_factor = by_row(weights.query, step, SQUARE)
        factors = _factors(weights, step)
        if QUERIES:
            key_key, query_key = finish_both(key_key, query_key)
        else:
            key_key = finish(key_key)

        reach = _reach(factors)
        if QUERIES:
            scores = pinned((query_key * reach * query_factor).to(key.dtype))
        system = pinned((key_key * reach * key_factor).to(gl.float16))
        if C.solvers == 2:  # these have the registers to hold the scores, and less time to wait
            invert_blocks(system, scratch)
        wait_for(progress.begun, step + 1 - C.solutions)
        if QUERIES:
            slot_of(tiles.scores, step).store(scores)
        if C.solvers == 1:
            invert_blocks(system, scratch)
        join_blocks(system, scratch, slot_of(tiles.inverses, step))
        report_operands(progress.solved, step)
