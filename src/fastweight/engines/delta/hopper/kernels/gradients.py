"""The kernel for dq, dk and the sums behind dg and dbeta, and its role for paths through states.

feed ─ dO, Z, dV → pair_tokens ─ gradients of K Qᵀ and K Kᵀ ─┐
  └─── dO, Z, dV, S, dS' ────────────────────────────→ _meet_states ─ dq, dk →
"""

from fastweight.engines.delta.hopper.kernels.gradient_feed import (
    Progress,
    Sources,
    Tiles,
    count_places,
    feed,
    half_of,
    locate,
    new_progress,
    new_tiles,
    unhoisted,
    vectors_at,
)
from fastweight.engines.delta.hopper.kernels.gradient_pairs import pair_tokens
from fastweight.engines.delta.hopper.kernels.slabs import Slab, slab_heads
from fastweight.engines.delta.kernels.workspace import (
    BETA,
    CARRIED,
    FEEDS_STATE,
    GATE_COARSE,
    KEY_NORM,
    KEY_READS_STATE,
    QUERY_NORM,
    QUERY_READS_STATE,
    SUMS,
    load_last,
    load_row,
    store_row,
)
from fastweight.tiles.hopper.copies import describe_chunks, describe_rows, send_chunk
from fastweight.tiles.hopper.instructions import add_now, pinned, widened
from fastweight.tiles.hopper.milestones import report, wait_for
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, role_barrier, tma
from fastweight.tiles.hopper.products import (
    SQUARE,
    TILE,
    WIDE,
    column_index,
    finish,
    row_index,
    start_product,
    start_sum,
    transposed,
)
from fastweight.tiles.sequences import Sequences, workspace_index
from fastweight.tiles.strided import Strided


@jit
def _through(values, step: gl.tensor, state) -> gl.tensor:
    """`[tokens, values]` times a state, which is `[values, keys]`."""
    started = start_product(half_of(values, step, 0), unhoisted(state, 0))
    return finish(start_sum(half_of(values, step, 1), unhoisted(state, 1), started))


@jit
def _row_dot(x: gl.tensor, tile) -> gl.tensor:
    return gl.sum(x * widened(tile.index(0).load(WIDE)), 1)


@jit
def _overlap(tiles: Tiles) -> gl.tensor:
    """`sum(state * d_state)`, as the trace of a product."""
    started = start_product(unhoisted(tiles.state, 0), transposed(unhoisted(tiles.d_state, 0)))
    product = finish(
        start_sum(unhoisted(tiles.state, 1), transposed(unhoisted(tiles.d_state, 1)), started)
    )
    diagonal = row_index(SQUARE)[:, None] == column_index(64, SQUARE)[None, :]
    return gl.sum(gl.sum(gl.where(diagonal, product, 0.0), 1), 0)


@jit
def _replace_by_gradient(tile, gradient: gl.tensor, norm: gl.tensor, C: gl.constexpr) -> None:
    if C.normalize:  # the gradient was taken with the norm factor held constant
        rows = widened(tile.load(WIDE))
        gradient -= rows * (gl.sum(gradient * rows, 1) * norm * norm)[:, None]
    tile.store(gradient.to(tile.dtype))


@jit
def _meet_states(
    tiles: Tiles,
    progress: Progress,
    dq,
    dk,
    sequences: Sequences,
    slab: Slab,
    all_factors,
    all_sums,
    scale: gl.tensor,
    C: gl.constexpr,
) -> None:
    """A warp group. It sums dq and dk over a task's heads, and sends them from their tiles."""
    token = row_index(WIDE)
    task = 0
    for place in range(gl.program_id(0), count_places(sequences, slab, C), gl.num_programs(0)):
        span, key_head = locate(sequences, slab, place, C)
        if span.length > 0:
            query_norm, key_norm = 1.0, 1.0
            if C.normalize:
                norms = vectors_at(
                    all_factors, sequences, span, key_head * C.group, C.factors, token
                )
                query_norm, key_norm = load_row(norms, QUERY_NORM), load_row(norms, KEY_NORM)
            d_query = gl.zeros([64, 128], gl.float32, WIDE)
            d_key = gl.zeros_like(d_query)
            # Unless its bound is hidden, a loop of one head merges with the rest, and spills.
            for member in range(pinned(gl.minimum(slab_heads(slab)[1], C.group))):
                step, head = task * C.group + member, key_head * C.group + member
                factors = vectors_at(all_factors, sequences, span, head, C.factors, token)
                sums = vectors_at(all_sums, sequences, span, head, SUMS, token)
                gate, last = load_row(factors, GATE_COARSE), load_last(factors, GATE_COARSE)
                beta = load_row(factors, BETA)
                wait_for(progress.values_landed, step)
                wait_for(progress.state_landed, step)

                read = _through(tiles.d_out, step, tiles.state)
                weight = gl.exp2(gate) * query_norm * scale
                d_query = add_now(d_query, read, weight[:, None])
                wait_for(progress.keys_landed, task)
                store_row(sums, QUERY_READS_STATE, _row_dot(read, tiles.query) * weight)

                wait_for(progress.d_state_landed, step)
                store_row(sums, CARRIED, _overlap(tiles))
                read = _through(tiles.dv, step, tiles.state)
                report(progress.state_spent, step)
                weight = -gl.exp2(gate) * key_norm
                d_key = add_now(d_key, read, weight[:, None])
                store_row(sums, KEY_READS_STATE, _row_dot(read, tiles.key) * weight)

                written = _through(tiles.errors, step, tiles.d_state)
                report(progress.d_state_spent, step)
                report(progress.values_spent, step)
                weight = gl.exp2(last - gate) * key_norm
                d_key = add_now(d_key, written, (weight * beta)[:, None])
                store_row(sums, FEEDS_STATE, _row_dot(written, tiles.key) * weight)

            wait_for(progress.paired, task)
            query, key = unhoisted(tiles.query, 0), unhoisted(tiles.key, 0)
            d_key_query, d_key_key = unhoisted(tiles.d_grams, 0), unhoisted(tiles.d_grams, 1)
            # Summing into dq and dk directly makes ptxas 13 copy both, and run out of registers.
            d_query = d_query + finish(start_product(transposed(d_key_query), key))
            started = start_sum(d_key_key, key, start_product(d_key_query, query))
            d_key += finish(start_sum(transposed(d_key_key), key, started))
            role_barrier()  # each warp's products read all rows
            _replace_by_gradient(query, d_query, query_norm, C)
            _replace_by_gradient(key, d_key, key_norm, C)
            fence_async_shared()
            role_barrier()
            send_chunk(dq, span, key_head, query)
            send_chunk(dk, span, key_head, key)
            tma.store_wait(0)
            report(progress.keys_spent, task)
            task += 1


@jit
def fused_gradients(
    q: Strided,
    k: Strided,
    d_out: Strided,
    sequences: Sequences,
    scale: float,
    slab: Slab,
    even_errors: Strided,
    odd_errors: Strided,
    dv: Strided,
    states,
    d_states,
    factors,
    sums,
    dq: Strided,
    dk: Strided,
    C: gl.constexpr,
) -> None:
    """One program per multiprocessor. A task's dq and dk may replace its errors."""
    height = workspace_index(sequences, slab_heads(slab)[1], 0).to(gl.int32) * 128
    sources = Sources(
        describe_chunks(q, 128),
        describe_chunks(k, 128),
        describe_chunks(d_out, 64),
        describe_chunks(even_errors, 64),
        describe_chunks(odd_errors, 64),
        describe_chunks(dv, 64),
        describe_rows(states, 128, height, 128),
        describe_rows(d_states, 128, height, 128),
    )
    d_queries, d_keys = describe_chunks(dq, 128), describe_chunks(dk, 128)
    tiles, progress = new_tiles(states.dtype.element_ty), new_progress()
    later = gl.allocate_shared_memory(gl.bfloat16, [64, 64], TILE)  # fp16 lacks the paths' range
    fence_async_shared()
    gl.warp_specialize(
        [
            (
                _meet_states,
                (tiles, progress, d_queries, d_keys, sequences, slab, factors, sums, scale, C),
            ),
            (pair_tokens, (tiles, progress, later, sequences, slab, factors, sums, scale, C)),
            (feed, (tiles, progress, sources, sequences, slab, C)),
        ],
        [4, 1],
        [232, 40],
    )
