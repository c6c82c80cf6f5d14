"""The kernel for dq, dk, dg and dbeta, with all its roles and mbarriers.

    _load ─ dO, Z, dV → _pair_tokens ─ gradients of K Qᵀ and K Kᵀ ─┐
      └──── dO, Z, dV, S, dS' ─────────────────────────────→ _meet_states ─ dq, dk →
    _weigh ─ factors → both of those ─ sums → _finish ─ dg, dbeta →

A *task* is a chunk of one key head, and iteration `i` takes one of its value heads. Tiles that are
128 value channels wide are held as two halves.
"""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.factors import load_factors
from fastweight.engines.delta.hopper.kernels.rosters import (
    CLOSES,
    GRADIENTS,
    OPENS,
    Kept,
    Roster,
    Slab,
    Work,
    chunk_of,
    count_chunks,
    kept_row,
    load_work,
    open_roster,
    small,
)
from fastweight.engines.delta.hopper.kernels.states import describe_kept
from fastweight.engines.delta.kernels.gate_gradients import Sums, finish_gates
from fastweight.engines.delta.kernels.workspace import (
    BETA,
    CARRIED,
    CROSSING,
    FEEDS_STATE,
    FEEDS_TOKENS,
    GATE_COARSE,
    KEY_NORM,
    KEY_READS_STATE,
    QUERY_NORM,
    QUERY_READS_STATE,
    SUMS,
)
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import mbarriers, wgmma
from fastweight.tiles.hopper.instructions import add_now, once, pinned, widened
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, role_barrier, tma, tma_load
from fastweight.tiles.hopper.tma import describe_chunks, load_chunk, store_chunk
from fastweight.tiles.hopper.vectors import VECTOR
from fastweight.tiles.hopper.wgmma import (
    SQUARE,
    TILE,
    WIDE,
    Shared,
    column_index,
    on_or_below,
    operand,
    row_index,
    shared_tiles,
    transposed,
)
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided

_FACTORS, _STAGES = gl.constexpr(4), gl.constexpr(3)  # rows, and iterations of the vectors
_ONE_ROW = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [1, 1], [1, 0]))


class Tiles(NamedTuple):
    query: Shared
    key: Shared
    d_out: Shared  # these three hold two chunks
    errors: Shared
    dv: Shared
    state: Shared
    d_state: Shared
    d_grams: Shared  # the gradients of K Qᵀ and K Kᵀ, by writer and reader
    factors: Shared  # these two have the rows of `workspace`
    sums: Shared


class Barriers(NamedTuple):
    """`_load` fills each buffer, and whoever reads it last says that it is empty."""

    keys_full: Shared  # by task: q and k
    grams_full: Shared  # from `_pair_tokens` to `_meet_states`
    keys_empty: Shared  # dq and dk have left from their tiles
    values_full: Shared  # by iteration: dO, Z and dV
    values_empty: Shared  # both roles arrive
    state_full: Shared
    state_empty: Shared
    d_state_full: Shared
    d_state_empty: Shared
    factors_full: Shared
    sums_full: Shared  # both roles arrive
    sums_empty: Shared  # and so are the factors


class Sources(NamedTuple):
    """Descriptors."""

    q: object
    k: object
    d_out: object
    even_errors: object
    odd_errors: object
    dv: object
    states: object
    d_states: object


@jit
def new_tiles(dtype: gl.constexpr) -> Tiles:
    return Tiles(
        shared_tiles(dtype, 1, 64, 128),
        shared_tiles(dtype, 1, 64, 128),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 2, 64, 128),
        shared_tiles(dtype, 2, 64, 128),
        shared_tiles(dtype, 2, 64, 64),
        gl.allocate_shared_memory(gl.float32, [_STAGES * _FACTORS, 64], VECTOR),
        gl.allocate_shared_memory(gl.float32, [_STAGES * SUMS, 64], VECTOR),
    )


@jit
def new_barriers() -> Barriers:
    return Barriers(
        mbarriers.new_ring(1, 1), mbarriers.new_ring(1, 1), mbarriers.new_ring(1, 1),
        mbarriers.new_ring(2, 1), mbarriers.new_ring(2, 2),
        mbarriers.new_ring(1, 1), mbarriers.new_ring(1, 1),
        mbarriers.new_ring(1, 1), mbarriers.new_ring(1, 1),
        mbarriers.new_ring(_STAGES, 1), mbarriers.new_ring(_STAGES, 2),
        mbarriers.new_ring(_STAGES, 1),
    )  # fmt: skip


@jit
def unhoisted(tiles, INDEX: gl.constexpr):
    """One of some tiles. Given a constant, the compiler keeps all its wgmmas' addresses live."""
    return tiles.index(pinned(gl.to_tensor(INDEX)))


@jit
def half_of(ring, i: gl.tensor, HALF: gl.constexpr):
    return mbarriers.stage_of(ring, 2 * i + HALF)


@jit
def _row(vectors, i: gl.tensor, ROW: gl.constexpr):
    stage = (gl.cast(i, gl.uint32) % _STAGES).to(gl.int32)
    return vectors.index(stage * (vectors.shape[0] // _STAGES) + ROW)


@jit
def _by_row(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return _row(tiles.factors, i, ROW).load(gl.SliceLayout(1, LAYOUT))


@jit
def _by_column(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _row(tiles.factors, i, ROW).load(gl.SliceLayout(0, SQUARE))[None, :]


@jit
def _norm(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return _by_row(tiles, i, ROW, WIDE) if C.normalize else 1.0


@jit
def _key_head(work: Work, slab: Slab, C: gl.constexpr) -> gl.tensor:
    return small(slab.first) // C.group + work.member


@jit
def _load_state(source, row: gl.tensor, halves, full, empty, i: gl.tensor) -> None:
    mbarriers.wait(empty, i - 1)
    mbarrier = mbarriers.expect_bytes(full, i, 32768)
    for half in gl.static_range(2):
        tma_load(source, [row + 64 * half, 0], mbarrier, halves.index(half))


@jit
def _load(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    sources: Sources,
    states: Kept,
    d_states: Kept,
    sequences: Sequences,
    slab: Slab,
    C: gl.constexpr,
) -> None:
    """A TMA warp. It loads each tile as soon as its buffer is empty."""
    task = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            span, key_head = chunk_of(work, chunk), _key_head(work, slab, C)
            for member in range(C.group):
                i, head = task * C.group + member, key_head * C.group + member
                in_slab = work.member * C.group + member
                pair = in_slab >> 1
                mbarriers.wait(barriers.values_empty, i - 2)
                mbarrier = mbarriers.expect_bytes(barriers.values_full, i, 49152)
                for half in gl.static_range(2):
                    d_out, dv = half_of(tiles.d_out, i, half), half_of(tiles.dv, i, half)
                    errors = half_of(tiles.errors, i, half)
                    load_chunk(sources.d_out, span, head, 64 * half, mbarrier, d_out)
                    load_chunk(sources.dv, span, head, 64 * half, mbarrier, dv)
                    if in_slab & 1 == 0:
                        load_chunk(sources.even_errors, span, pair, 64 * half, mbarrier, errors)
                    else:
                        load_chunk(sources.odd_errors, span, pair, 64 * half, mbarrier, errors)
                row = kept_row(states, sequences, slab, work, chunk, in_slab, OPENS)
                full, empty = barriers.state_full, barriers.state_empty
                _load_state(sources.states, row, tiles.state, full, empty, i)
                row = kept_row(d_states, sequences, slab, work, chunk, in_slab, CLOSES)
                full, empty = barriers.d_state_full, barriers.d_state_empty
                _load_state(sources.d_states, row, tiles.d_state, full, empty, i)
                if member == 0:
                    mbarriers.wait(barriers.keys_empty, task - 1)
                    keys_mbarrier = mbarriers.expect_bytes(barriers.keys_full, task, 32768)
                    load_chunk(sources.q, span, key_head, 0, keys_mbarrier, tiles.query.index(0))
                    load_chunk(sources.k, span, key_head, 0, keys_mbarrier, tiles.key.index(0))
            task += 1


@jit
def _weigh(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    gates: Gates,
    norms,
    sequences: Sequences,
    slab: Slab,
    C: gl.constexpr,
) -> None:
    """One warp."""
    i = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for turn in range(count_chunks(work) * C.group):
            head = _key_head(work, slab, C) * C.group + turn % C.group
            found = load_factors(gates, norms, sequences, chunk_of(work, turn // C.group), head, C)
            mbarriers.wait(barriers.sums_empty, i - _STAGES)
            _row(tiles.factors, i, GATE_COARSE).store(found.total)
            _row(tiles.factors, i, BETA).store(found.beta)
            if C.normalize:
                _row(tiles.factors, i, QUERY_NORM).store(found.query_norm)
                _row(tiles.factors, i, KEY_NORM).store(found.key_norm)
            mbarriers.arrive(barriers.factors_full, i)
            i += 1


@jit
def _sum(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _row(tiles.sums, i, ROW).load(gl.SliceLayout(0, _ONE_ROW))[None, :]


@jit
def _finish(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    gates: Gates,
    sequences: Sequences,
    slab: Slab,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One warp."""
    i, token = 0, column_index(64, _ONE_ROW)[None, :]
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for turn in range(count_chunks(work) * C.group):
            mbarriers.wait(barriers.sums_full, i)
            sums = Sums(
                crossing=_sum(tiles, i, CROSSING),
                reads_state=_sum(tiles, i, QUERY_READS_STATE) + _sum(tiles, i, KEY_READS_STATE),
                feeds_tokens=_sum(tiles, i, FEEDS_TOKENS),
                feeds_state=_sum(tiles, i, FEEDS_STATE),
                carried=gl.sum(_sum(tiles, i, CARRIED), 1, keep_dims=True),
            )
            mbarriers.arrive(barriers.sums_empty, i)
            head = _key_head(work, slab, C) * C.group + turn % C.group
            head, span = (
                gl.full([1, 1], 0, gl.int32, _ONE_ROW) + head,
                chunk_of(work, turn // C.group),
            )
            finish_gates(gates, sequences, span, head, token, sums, dg, d_beta, d_parameters, C)
            i += 1


@jit
def _errors_against(tiles: Tiles, gradients, i: gl.tensor):
    started = wgmma.start(half_of(tiles.errors, i, 0), transposed(half_of(gradients, i, 0)))
    return wgmma.start_add(
        half_of(tiles.errors, i, 1), transposed(half_of(gradients, i, 1)), started
    )


@jit
def _sum_over_later(paths: gl.tensor, later) -> gl.tensor:
    """In a high and a low part, as the paths of correlated keys cancel."""
    high = paths.to(later.dtype)
    started = wgmma.start(operand(high, later.dtype, SQUARE), later)
    return wgmma.finish(
        wgmma.start_add(operand(paths - widened(high), later.dtype, SQUARE), later, started)
    )


@jit
def _pair_tokens(
    tiles: Tiles, barriers: Barriers, roster: Roster, later, scale: gl.tensor, C: gl.constexpr
) -> None:
    """A warpgroup for the paths between tokens. A wgmma with its tile `later` sums later readers.

    Writers are rows and readers are columns, so that sums over readers stay in a warp.
    """
    later.store(gl.where(on_or_below(1), 1.0, 0.0).to(later.dtype))
    fence_async_shared()
    role_barrier()
    for task in range(roster.chunks):
        d_key_query = gl.zeros([64, 64], gl.float32, SQUARE)
        d_key_key = gl.zeros_like(d_key_query)
        for i in range(task * C.group, (task + 1) * C.group):
            mbarriers.wait(barriers.factors_full, i)
            beta, written_at = (
                _by_row(tiles, i, BETA, SQUARE),
                _by_row(tiles, i, GATE_COARSE, SQUARE),
            )
            read_at = _by_column(tiles, i, GATE_COARSE)
            mbarriers.wait(barriers.values_full, i)
            by_query = _errors_against(tiles, tiles.d_out, i)
            by_query, by_key = wgmma.finish_both(by_query, _errors_against(tiles, tiles.dv, i))
            mbarriers.arrive(barriers.values_empty, i)

            reach = gl.exp2(read_at - written_at[:, None])
            by_query, by_key = by_query * scale, by_key * -1.0
            if C.normalize:
                reach *= _by_row(tiles, i, KEY_NORM, SQUARE)[:, None]
                by_query *= _by_column(tiles, i, QUERY_NORM)
                by_key *= _by_column(tiles, i, KEY_NORM)
            by_query = pinned(gl.where(on_or_below(1), 0.0, by_query * reach))
            by_key = pinned(gl.where(on_or_below(), 0.0, by_key * reach))
            d_key_query = pinned(d_key_query + by_query * beta[:, None])
            d_key_key = pinned(d_key_key + by_key * beta[:, None])

            mbarriers.wait(barriers.keys_full, task)
            key, query = unhoisted(tiles.key, 0), unhoisted(tiles.query, 0)
            paths = pinned(by_query * wgmma.finish(wgmma.start(key, transposed(query))))
            paths += by_key * wgmma.finish(wgmma.start(key, transposed(key)))
            _row(tiles.sums, i, FEEDS_TOKENS).store(gl.sum(paths, 1))
            beyond = _sum_over_later(paths, later)
            crossing = gl.sum(gl.where(on_or_below(1), 0.0, beyond * beta[:, None]), 0)
            _row(tiles.sums, i, CROSSING).store(crossing)
            mbarriers.arrive(barriers.sums_full, i)
        tiles.d_grams.index(0).store(d_key_query.to(tiles.key.dtype))
        tiles.d_grams.index(1).store(d_key_key.to(tiles.key.dtype))
        mbarriers.fence_and_arrive(barriers.grams_full, task)


@jit
def _through(values, i: gl.tensor, state) -> gl.tensor:
    """`[tokens, values]` times a state, which is `[values, keys]`."""
    started = wgmma.start(half_of(values, i, 0), unhoisted(state, 0))
    return wgmma.finish(wgmma.start_add(half_of(values, i, 1), unhoisted(state, 1), started))


@jit
def _row_dot(x: gl.tensor, tile) -> gl.tensor:
    return gl.sum(x * widened(tile.index(0).load(WIDE)), 1)


@jit
def _after(total: gl.tensor, x: gl.tensor, i: gl.tensor) -> gl.tensor:
    """x, but `total` is complete first. ptxas 13 would add to it later, and spill the terms."""
    return gl.where(pinned(i) < 0, gl.sum(total, 1), x)


@jit
def _overlap(tiles: Tiles) -> gl.tensor:
    """The terms of `sum(state * d_state)`, as the diagonal of a product."""
    started = wgmma.start(unhoisted(tiles.state, 0), transposed(unhoisted(tiles.d_state, 0)))
    product = wgmma.finish(
        wgmma.start_add(unhoisted(tiles.state, 1), transposed(unhoisted(tiles.d_state, 1)), started)
    )
    column = column_index(64, SQUARE)[None, :]  # as in `on_or_below`, and not hoisted
    diagonal = pinned(row_index(SQUARE))[:, None] - (column & 6) == column & 57
    return gl.sum(gl.where(diagonal, product, 0.0), 1)


@jit
def _replace_by_gradient(tile, gradient: gl.tensor, norm: gl.tensor, C: gl.constexpr) -> None:
    if C.normalize:  # the gradient was taken with the norm factor held constant
        rows = widened(tile.load(WIDE))
        gradient -= rows * (gl.sum(gradient * rows, 1) * norm * norm)[:, None]
    tile.store(gradient.to(tile.dtype))


@jit
def _meet_states(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    dq,
    dk,
    sequences: Sequences,
    slab: Slab,
    scale: gl.tensor,
    C: gl.constexpr,
) -> None:
    """A warpgroup. It sums dq and dk over a task's heads, and stores them from their tiles."""
    task = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            d_query = gl.zeros([64, 128], gl.float32, WIDE)
            d_key = gl.zeros_like(d_query)
            # Unless its bound is hidden, a loop of one head merges with the rest, and spills.
            for member in range(pinned(gl.minimum(small(slab.heads), C.group))):
                i = task * C.group + member
                if member > 0:
                    mbarriers.arrive(barriers.sums_full, i - 1)
                mbarriers.wait(barriers.factors_full, i)
                gate, beta = _by_row(tiles, i, GATE_COARSE, WIDE), _by_row(tiles, i, BETA, WIDE)
                last = (
                    _row(tiles.factors, i, GATE_COARSE).slice(63, 1).load(gl.SliceLayout(1, WIDE))
                )
                mbarriers.wait(barriers.values_full, i)
                mbarriers.wait(barriers.state_full, i)

                read = _through(tiles.d_out, i, tiles.state)
                weight = gl.exp2(gate) * _norm(tiles, i, QUERY_NORM, C) * scale
                d_query = add_now(d_query, read, weight[:, None])
                mbarriers.wait(barriers.keys_full, task)
                paths = _row_dot(read, tiles.query) * weight
                _row(tiles.sums, i, QUERY_READS_STATE).store(_after(d_query, paths, i))

                mbarriers.wait(barriers.d_state_full, i)
                _row(tiles.sums, i, CARRIED).store(_overlap(tiles))
                read = _through(tiles.dv, i, tiles.state)
                mbarriers.arrive(barriers.state_empty, i)
                weight = -gl.exp2(gate) * _norm(tiles, i, KEY_NORM, C)
                d_key = add_now(d_key, read, weight[:, None])
                paths = _row_dot(read, tiles.key) * weight
                _row(tiles.sums, i, KEY_READS_STATE).store(_after(d_key, paths, i))

                written = _through(tiles.errors, i, tiles.d_state)
                mbarriers.arrive(barriers.d_state_empty, i)
                mbarriers.arrive(barriers.values_empty, i)
                weight = gl.exp2(last - gate) * _norm(tiles, i, KEY_NORM, C)
                d_key = add_now(d_key, written, (weight * beta)[:, None])
                _row(tiles.sums, i, FEEDS_STATE).store(_row_dot(written, tiles.key) * weight)

            mbarriers.wait(barriers.grams_full, task)
            query, key = unhoisted(tiles.query, 0), unhoisted(tiles.key, 0)
            d_key_query, d_key_key = unhoisted(tiles.d_grams, 0), unhoisted(tiles.d_grams, 1)
            # Summing into dq and dk directly makes ptxas 13 copy both, and run out of registers.
            d_query = d_query + wgmma.finish(wgmma.start(transposed(d_key_query), key))
            started = wgmma.start_add(d_key_key, key, wgmma.start(d_key_query, query))
            d_key += wgmma.finish(wgmma.start_add(transposed(d_key_key), key, started))
            role_barrier()  # each warp's wgmmas read all rows
            i = (task + 1) * C.group - 1  # whose factors are not yet given up
            for _ in range(once() if C.normalize else 1):
                _replace_by_gradient(query, d_query, _norm(tiles, i, QUERY_NORM, C), C)
            _replace_by_gradient(key, d_key, _norm(tiles, i, KEY_NORM, C), C)
            mbarriers.fence_and_arrive(barriers.sums_full, i)
            span, key_head = chunk_of(work, chunk), _key_head(work, slab, C)
            store_chunk(dq, span, key_head, 0, query)
            store_chunk(dk, span, key_head, 0, key)
            tma.store_wait(0)
            mbarriers.arrive(barriers.keys_empty, task)
            task += 1


@jit
def fused_gradients(
    q: Strided,
    k: Strided,
    d_out: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    slab: Slab,
    table,
    scale: float,
    even_errors: Strided,
    odd_errors: Strided,
    dv: Strided,
    states: Kept,
    d_states: Kept,
    dq: Strided,
    dk: Strided,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One CTA per multiprocessor. A task's dq and dk may replace its errors."""
    roster = open_roster(table, small(slab.key_gang), GRADIENTS, 2)
    sources = Sources(
        describe_chunks(q, 128),
        describe_chunks(k, 128),
        describe_chunks(d_out, 64),
        describe_chunks(even_errors, 64),
        describe_chunks(odd_errors, 64),
        describe_chunks(dv, 64),
        describe_kept(states, slab),
        describe_kept(d_states, slab),
    )
    d_queries, d_keys = describe_chunks(dq, 128), describe_chunks(dk, 128)
    tiles, barriers = new_tiles(k.data.dtype.element_ty), new_barriers()
    later = gl.allocate_shared_memory(gl.bfloat16, [64, 64], TILE)  # fp16 lacks the paths' range
    fence_async_shared()
    gl.warp_specialize(
        [
            (_meet_states, (tiles, barriers, roster, d_queries, d_keys, sequences, slab, scale, C)),
            (_pair_tokens, (tiles, barriers, roster, later, scale, C)),
            (_load, (tiles, barriers, roster, sources, states, d_states, sequences, slab, C)),
            (_weigh, (tiles, barriers, roster, gates, norms, sequences, slab, C)),
            (_finish, (tiles, barriers, roster, gates, sequences, slab, dg, d_beta, d_parameters,
                       C)),
        ],
        [4, 1, 1, 1],
        [208, 40, 40, 40],
    )  # fmt: skip
