"""The role that differentiates the paths between the tokens of a chunk.

Its tiles have writers as rows and readers as columns, so that sums over readers stay in a warp.
"""

from fastweight.engines.delta.hopper.kernels.gradient_feed import (
    Progress,
    Tiles,
    count_places,
    half_of,
    locate,
    unhoisted,
    vectors_at,
)
from fastweight.engines.delta.hopper.kernels.slabs import Slab
from fastweight.engines.delta.kernels.workspace import (
    BETA,
    CROSSING,
    FEEDS_TOKENS,
    GATE_COARSE,
    KEY_NORM,
    QUERY_NORM,
    SUMS,
    Vectors,
    load_row,
    store_row,
)
from fastweight.tiles.hopper.instructions import pinned, widened
from fastweight.tiles.hopper.milestones import report, report_operands, wait_for
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, role_barrier
from fastweight.tiles.hopper.products import (
    SQUARE,
    column_index,
    finish,
    finish_both,
    on_or_below,
    operand,
    row_index,
    start_product,
    start_sum,
    transposed,
)
from fastweight.tiles.sequences import Sequences


@jit
def _of_readers(by_writer: Vectors) -> Vectors:
    return Vectors(by_writer.origin, column_index(64, SQUARE))


@jit
def _errors_against(tiles: Tiles, gradients, step: gl.tensor):
    started = start_product(half_of(tiles.errors, step, 0), transposed(half_of(gradients, step, 0)))
    return start_sum(
        half_of(tiles.errors, step, 1), transposed(half_of(gradients, step, 1)), started
    )


@jit
def _sum_over_later(paths: gl.tensor, later) -> gl.tensor:
    """In a high and a low part, as the paths of correlated keys cancel."""
    high = paths.to(later.dtype)
    started = start_product(operand(high, later.dtype, SQUARE), later)
    return finish(start_sum(operand(paths - widened(high), later.dtype, SQUARE), later, started))


@jit
def pair_tokens(
    tiles: Tiles,
    progress: Progress,
    later,
    sequences: Sequences,
    slab: Slab,
    all_factors,
    all_sums,
    scale: gl.tensor,
    C: gl.constexpr,
) -> None:
    """A warp group. `later` is a tile of its own, by which a product sums over later readers."""
    later.store(gl.where(on_or_below(1), 1.0, 0.0).to(later.dtype))
    fence_async_shared()
    role_barrier()
    task = 0
    for place in range(gl.program_id(0), count_places(sequences, slab, C), gl.num_programs(0)):
        span, key_head = locate(sequences, slab, place, C)
        if span.length > 0:
            d_key_query = gl.zeros([64, 64], gl.float32, SQUARE)
            d_key_key = gl.zeros_like(d_key_query)
            for member in range(C.group):
                step, head = task * C.group + member, key_head * C.group + member
                factors = vectors_at(
                    all_factors, sequences, span, head, C.factors, row_index(SQUARE)
                )
                beta, written_at = load_row(factors, BETA), load_row(factors, GATE_COARSE)
                read_at = load_row(_of_readers(factors), GATE_COARSE)
                wait_for(progress.values_landed, step)
                by_query = _errors_against(tiles, tiles.d_out, step)
                by_query, by_key = finish_both(by_query, _errors_against(tiles, tiles.dv, step))
                report(progress.values_spent, step)

                reach = gl.exp2(read_at[None, :] - written_at[:, None])
                by_query, by_key = by_query * scale, by_key * -1.0
                if C.normalize:
                    reach *= load_row(factors, KEY_NORM)[:, None]
                    by_query *= load_row(_of_readers(factors), QUERY_NORM)[None, :]
                    by_key *= load_row(_of_readers(factors), KEY_NORM)[None, :]
                by_query = pinned(gl.where(on_or_below(1), 0.0, by_query * reach))
                by_key = pinned(gl.where(on_or_below(), 0.0, by_key * reach))
                d_key_query = pinned(d_key_query + by_query * beta[:, None])
                d_key_key = pinned(d_key_key + by_key * beta[:, None])

                wait_for(progress.keys_landed, task)
                key, query = unhoisted(tiles.key, 0), unhoisted(tiles.query, 0)
                paths = pinned(by_query * finish(start_product(key, transposed(query))))
                paths += by_key * finish(start_product(key, transposed(key)))
                sums = vectors_at(all_sums, sequences, span, head, SUMS, row_index(SQUARE))
                store_row(sums, FEEDS_TOKENS, gl.sum(paths, 1))
                beyond = _sum_over_later(paths, later)
                crossing = gl.sum(gl.where(on_or_below(1), 0.0, beyond * beta[:, None]), 0)
                store_row(_of_readers(sums), CROSSING, crossing)
            tiles.d_grams.index(0).store(d_key_query.to(tiles.key.dtype))
            tiles.d_grams.index(1).store(d_key_key.to(tiles.key.dtype))
            report_operands(progress.paired, task)
            task += 1
