"""The kernel for dq, dk, dg and dbeta, with all its roles and mbarriers.

    _load ─ k, v, B → _rebuild ─ Z ─┬→ _pair_tokens ─ gradients of K Qᵀ and K Kᵀ ─┐
      └── q, dO, dV, dS' → both     └─ S ──────────────────────────→ _meet_states ─ dq, dk → _store
    _weigh ─ factors → all three ─ sums → _finish

A CTA takes one value head forwards in time, and iteration `i` takes one chunk. `_rebuild` and
`_meet_states` are one role of two warpgroups, as two copies would not fit the instruction cache.
"""

from typing import NamedTuple

import triton.language as tl

from fastweight.engines.delta.hopper.kernels.factors import PAIRS, load_factors
from fastweight.engines.delta.hopper.kernels.rosters import (
    GRADIENTS,
    Leaving,
    Roster,
    chunk_of,
    count_chunks,
    flag_at,
    leaving_row,
    load_work,
    open_roster,
)
from fastweight.engines.delta.hopper.kernels.states import (
    Share,
    describe_leaving,
    first_state,
    given_state,
    prefetch_state,
)
from fastweight.engines.delta.kernels.gate_gradients import Sums, finish_gates
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import mbarriers, wgmma
from fastweight.tiles.hopper.instructions import add_now, pinned, times_now, widened
from fastweight.tiles.hopper.inverse import in_fp16
from fastweight.tiles.hopper.mbarriers import stage_of
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, role_barrier, tma, tma_load
from fastweight.tiles.hopper.tma import (
    add_chunk,
    describe_chunks,
    load_chunk,
    settle_stores,
    store_chunk,
)
from fastweight.tiles.hopper.vectors import load_columns, new_vectors, store_columns, vector_of
from fastweight.tiles.hopper.wgmma import (
    SIDE_BY_SIDE,
    SQUARE,
    TWO_SQUARES,
    TWO_WIDE,
    Shared,
    column_index,
    on_or_below,
    operand,
    shared_tiles,
    transposed,
)
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided

# An iteration's vectors. The factors on rows, with the norms and the scale folded in:
_GATE, _BETA, _KEY_NORM, _QUERY_NORM = map(gl.constexpr, range(4))
_READ_QUERY, _READ_KEY, _LEFT, _CARRY = map(gl.constexpr, range(4, 8))  # `_LEFT` lacks beta
# Those on columns, in the order of `store_columns`:
_READ_AT, _KEY_READER, _QUERY_READER, _KEY_READS, _WRITES = map(gl.constexpr, range(8, 13))
_FEEDS_TOKENS = gl.constexpr(13)  # a sum of `kernels.workspace`
_GIVEN = gl.constexpr(14)  # the paths from a token into later ones
_VECTORS, _STAGES = gl.constexpr(15), gl.constexpr(3)
# Sums over channels, with a row for each half. The last two are of dq with q and of dk with k.
_READS_STATE, _FEEDS_STATE, _CARRIED, _ALONG_QUERY, _ALONG_KEY = map(gl.constexpr, range(5))
_SUMS = gl.constexpr(5)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_BOTH_HALVES = gl.constexpr(  # of the rows that a thread has in `SIDE_BY_SIDE`
    gl.DistributedLinearLayout(
        [[8, 0], [0, 1]],
        [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [0, 0]],
        [],
        [64, 2],
    )
)
_ONE_ROW = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [1, 1], [1, 0]))


class Tiles(NamedTuple):
    key: Shared  # these two hold two iterations. dk replaces k
    errors: Shared  # v, then Z, and in the end dq
    inverse: Shared
    query: Shared
    d_out: Shared
    dv: Shared
    state: Shared  # these two are `[values, keys]`
    d_state: Shared
    d_grams: Shared  # the gradients of K Qᵀ and K Kᵀ, by writer and reader
    vectors: Shared
    sums: Shared
    taken: Shared  # the paths into a token from earlier ones, summed in each warp


class Barriers(NamedTuple):
    """In the order of an iteration. `_load` fills each buffer as soon as it is empty."""

    factors_full: Shared
    keys_full: Shared  # k and v
    inverse_full: Shared
    d_state_full: Shared
    errors_full: Shared  # Z and S are there, and B is spent
    d_state_empty: Shared
    gradients_full: Shared  # dO and dV
    query_full: Shared
    grams_full: Shared
    spent: Shared  # dO, dV, Z and S, and in `_pair_tokens` k
    results_full: Shared  # dq, dk and the sums are there, and q is spent
    keys_empty: Shared  # dq and dk have left
    sums_empty: Shared  # and so are the factors


@jit
def _new_tiles(dtype: gl.constexpr) -> Tiles:
    return Tiles(
        key=shared_tiles(dtype, 2, 64, 128),
        errors=shared_tiles(dtype, 2, 64, 128),
        inverse=shared_tiles(gl.float16, 1, 64, 64),
        query=shared_tiles(dtype, 1, 64, 128),
        d_out=shared_tiles(dtype, 1, 64, 128),
        dv=shared_tiles(dtype, 1, 64, 128),
        state=shared_tiles(dtype, 1, 128, 128),
        d_state=shared_tiles(dtype, 1, 128, 128),
        d_grams=shared_tiles(dtype, 2, 64, 64),
        vectors=new_vectors(_STAGES, _VECTORS),
        sums=gl.allocate_shared_memory(gl.float32, [_STAGES * _SUMS, 2, 64], _PLAIN),
        taken=gl.allocate_shared_memory(gl.float32, [_STAGES, 4, 64], _PLAIN),
    )


@jit
def _new_barriers() -> Barriers:
    return Barriers(
        factors_full=mbarriers.new_ring(_STAGES, 1),
        keys_full=mbarriers.new_ring(2, 1),
        inverse_full=mbarriers.new_ring(1, 1),
        d_state_full=mbarriers.new_ring(1, 1),
        errors_full=mbarriers.new_ring(1, 1),
        d_state_empty=mbarriers.new_ring(1, 1),
        gradients_full=mbarriers.new_ring(1, 1),
        query_full=mbarriers.new_ring(1, 1),
        grams_full=mbarriers.new_ring(1, 1),
        spent=mbarriers.new_ring(1, 2),
        results_full=mbarriers.new_ring(_STAGES, 2),
        keys_empty=mbarriers.new_ring(2, 1),
        sums_empty=mbarriers.new_ring(_STAGES, 1),
    )


@jit
def _unhoisted(tiles, INDEX: gl.constexpr = 0):
    """One of some tiles. Given a constant, the compiler keeps all its wgmmas' addresses live."""
    return tiles.index(pinned(gl.to_tensor(INDEX)))


@jit
def _vector(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr):
    return vector_of(tiles.vectors, i, ROW, _VECTORS)


@jit
def _by_row(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return _vector(tiles, i, ROW).load(gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def _by_column(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr, TWO: gl.constexpr = False):
    return load_columns(_vector(tiles, i, ROW), TWO)[None, :]


@jit
def _halves(tiles: Tiles, i: gl.tensor, SUM: gl.constexpr):
    return vector_of(tiles.sums, i, SUM, _SUMS)


@jit
def _load(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    q: Strided,
    k: Strided,
    v: Strided,
    d_out: Strided,
    dv: Strided,
    inverses: Strided,
    leaving: Leaving,
    initial: Strided | None,
    sequences: Sequences,
    C: gl.constexpr,
) -> None:
    """A TMA warp."""
    keys, values = describe_chunks(k, 128), describe_chunks(v, 128)
    squares, d_states = describe_chunks(inverses, 64, 64), describe_leaving(leaving, 128, C)
    d_outs, d_values = describe_chunks(d_out, 128), describe_chunks(dv, 128)
    queries = describe_chunks(q, 128)
    i = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            span, head, key_head = chunk_of(work, chunk), work.head, work.head // C.group
            mbarriers.wait(barriers.keys_empty, i - 2)
            mbarrier = mbarriers.expect_bytes(barriers.keys_full, i, 32768)
            load_chunk(keys, span, key_head, 0, mbarrier, stage_of(tiles.key, i))
            load_chunk(values, span, head, 0, mbarrier, stage_of(tiles.errors, i))
            mbarriers.wait(barriers.errors_full, i - 1)
            mbarrier = mbarriers.expect_bytes(barriers.inverse_full, i, 8192)
            load_chunk(squares, span, head, 0, mbarrier, tiles.inverse.index(0))
            if initial is not None:
                if chunk == 0:
                    prefetch_state(initial, None, sequences, work)
            row = leaving_row(leaving, sequences, work, chunk, C)
            mbarriers.wait(barriers.d_state_empty, i - 1)
            mbarrier = mbarriers.expect_bytes(barriers.d_state_full, i, 32768)
            tma_load(d_states, [row, 0], mbarrier, tiles.d_state.index(0))
            mbarriers.wait(barriers.spent, i - 1)
            mbarrier = mbarriers.expect_bytes(barriers.gradients_full, i, 32768)
            load_chunk(d_outs, span, head, 0, mbarrier, tiles.d_out.index(0))
            load_chunk(d_values, span, head, 0, mbarrier, tiles.dv.index(0))
            mbarriers.wait(barriers.results_full, i - 1)
            mbarrier = mbarriers.expect_bytes(barriers.query_full, i, 16384)
            load_chunk(queries, span, key_head, 0, mbarrier, tiles.query.index(0))
            i += 1


@jit
def _weigh(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    gates: Gates,
    norms,
    sequences: Sequences,
    scale: gl.tensor,
    C: gl.constexpr,
) -> None:
    """One warp."""
    i = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            found = load_factors(gates, norms, sequences, chunk_of(work, chunk), work.head, C)
            total, beta, query_norm, key_norm = found
            last = gl.gather(total, gl.full([64], 63, gl.int32, PAIRS), 0)
            read, left = gl.exp2(total), gl.exp2(last - total)
            mbarriers.wait(barriers.sums_empty, i - _STAGES)
            _vector(tiles, i, _GATE).store(total)
            _vector(tiles, i, _BETA).store(beta)
            _vector(tiles, i, _READ_QUERY).store(read * (query_norm * scale))
            _vector(tiles, i, _READ_KEY).store(read * key_norm * -1.0)
            _vector(tiles, i, _LEFT).store(left * key_norm)
            _vector(tiles, i, _CARRY).store(gl.exp2(last))
            store_columns(_vector(tiles, i, _READ_AT), total)
            store_columns(_vector(tiles, i, _KEY_READS), read * key_norm)
            store_columns(_vector(tiles, i, _WRITES), left * (beta * key_norm))
            if C.normalize:
                _vector(tiles, i, _QUERY_NORM).store(query_norm)
                _vector(tiles, i, _KEY_NORM).store(key_norm)
                store_columns(_vector(tiles, i, _QUERY_READER), query_norm)
                store_columns(_vector(tiles, i, _KEY_READER), key_norm)
            mbarriers.arrive(barriers.factors_full, i)
            i += 1


@jit
def _sum(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _vector(tiles, i, ROW).load(gl.SliceLayout(0, _ONE_ROW))[None, :]


@jit
def _total(parts) -> gl.tensor:
    return gl.sum(parts.load(_ONE_ROW), 0, keep_dims=True)


@jit
def _finish(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    gates: Gates,
    sequences: Sequences,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One warp."""
    i = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            mbarriers.wait(barriers.results_full, i)
            sums = Sums(
                crossing=tl.cumsum(_sum(tiles, i, _GIVEN) - _total(stage_of(tiles.taken, i)), 1),
                reads_state=_total(_halves(tiles, i, _READS_STATE)),
                feeds_tokens=_sum(tiles, i, _FEEDS_TOKENS),
                feeds_state=_total(_halves(tiles, i, _FEEDS_STATE)),
                carried=gl.sum(_total(_halves(tiles, i, _CARRIED)), 1, keep_dims=True),
            )
            mbarriers.arrive(barriers.sums_empty, i)
            span, head = chunk_of(work, chunk), gl.full([1, 1], 0, gl.int32, _ONE_ROW) + work.head
            token = pinned(column_index(64, _ONE_ROW))[None, :]  # or its addresses would spill
            finish_gates(gates, sequences, span, head, token, sums, dg, d_beta, d_parameters, C)
            i += 1


@jit
def _store(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    table,
    dq: Strided,
    dk: Strided,
    sequences: Sequences,
    C: gl.constexpr,
) -> None:
    """A TMA warp. Heads that share q and k add their gradients in order, each after the last."""
    d_queries, d_keys = describe_chunks(dq, 128), describe_chunks(dk, 128)
    rank, flag = roster.member % C.summed, flag_at(table, GRADIENTS, gl.program_id(0), 0)
    i, ready = gl.to_tensor(0), gl.to_tensor(0)
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            span, key_head = chunk_of(work, chunk), work.head // C.summed
            mbarriers.wait(barriers.results_full, i)
            if rank == 0:
                store_chunk(d_queries, span, key_head, 0, stage_of(tiles.errors, i))
                store_chunk(d_keys, span, key_head, 0, stage_of(tiles.key, i))
            elif C.summed > 1:
                while ready <= i:  # TMA adds in the L2 cache. To acquire would only flush the L1
                    ready = gl.atomic_add(flag - 2, 0, sem="relaxed")
                settle_stores()
                add_chunk(d_queries, span, key_head, stage_of(tiles.errors, i))
                add_chunk(d_keys, span, key_head, stage_of(tiles.key, i))
            tma.store_wait(0)
            mbarriers.arrive(barriers.keys_empty, i)
            i += 1
            if rank < C.summed - 1:
                settle_stores()
                gl.atomic_xchg(flag, i, sem="release")


@jit
def _pair_tokens(
    tiles: Tiles, barriers: Barriers, roster: Roster, scale: gl.tensor, C: gl.constexpr
) -> None:
    """A warpgroup for the paths between tokens. Writers are rows, and readers are columns."""
    for i in range(roster.chunks):
        errors, keys = stage_of(tiles.errors, i), stage_of(tiles.key, i)
        mbarriers.wait(barriers.factors_full, i)
        reach = gl.exp2(_by_column(tiles, i, _READ_AT) - _by_row(tiles, i, _GATE, SQUARE))
        reach = pinned(gl.where(on_or_below(1), 0.0, reach))
        writer = _by_row(tiles, i, _KEY_NORM, SQUARE) if C.normalize else 1.0
        weight = _by_row(tiles, i, _BETA, SQUARE) * writer
        mbarriers.wait(barriers.gradients_full, i)
        mbarriers.wait(barriers.errors_full, i)  # and so the last grams are spent
        by_query = wgmma.start(errors, transposed(_unhoisted(tiles.d_out)))
        by_key = wgmma.start(errors, transposed(_unhoisted(tiles.dv)))
        by_query, by_key = wgmma.finish_both(by_query, by_key)

        by_query = times_now(by_query, reach)
        by_key = pinned(gl.where(on_or_below(), 0.0, by_key * reach))
        if C.normalize:
            by_query = times_now(by_query, _by_column(tiles, i, _QUERY_READER))
            by_key = times_now(by_key, _by_column(tiles, i, _KEY_READER))
        tiles.d_grams.index(0).store((by_query * (weight * scale)).to(keys.dtype))
        tiles.d_grams.index(1).store((by_key * (weight * -1.0)).to(keys.dtype))
        mbarriers.fence_and_arrive(barriers.grams_full, i)

        paths = times_now(by_key, wgmma.finish(wgmma.start(keys, transposed(keys))))
        mbarriers.wait(barriers.query_full, i)
        started = wgmma.start(keys, transposed(_unhoisted(tiles.query)))
        by_query = times_now(by_query, gl.to_tensor(scale))
        paths = by_query * wgmma.finish(started) - paths
        mbarriers.arrive(barriers.spent, i)
        _vector(tiles, i, _FEEDS_TOKENS).store((gl.sum(paths, 1)[:, None] * writer).reshape(64))
        paths = gl.where(on_or_below(), 0.0, paths * weight)
        _vector(tiles, i, _GIVEN).store(gl.sum(paths, 1))
        stage_of(tiles.taken, i).store(gl.sum(paths.reshape(4, 16, 64), 1))
        mbarriers.arrive(barriers.results_full, i)


@jit
def _dot(x: gl.tensor, tile) -> gl.tensor:
    """The rows of `x` times those of a tile, summed over each half of the channels."""
    return gl.sum((x * widened(tile.load(SIDE_BY_SIDE))).reshape(64, 2, 64), 2)


@jit
def _times(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Those sums by some factors on rows, as a row for each half."""
    LAYOUT: gl.constexpr = sums.type.layout
    return (sums * gl.convert_layout(factors, LAYOUT, assert_trivial=True)).permute(1, 0)


@jit
def _rebuild(state: gl.tensor, tiles: Tiles, barriers: Barriers, i: gl.tensor):
    """The carriers' step of the forward pass. It leaves S and Z in tiles, and starts the next S."""
    dtype: gl.constexpr = tiles.key.dtype
    key, tile = stage_of(tiles.key, i), transposed(stage_of(tiles.errors, i))
    mbarriers.wait(barriers.factors_full, i)
    mbarriers.wait(barriers.keys_full, i)
    rounded = state.to(dtype)
    read = wgmma.start(operand(rounded, dtype, TWO_SQUARES), transposed(key), TWO_SQUARES)
    tiles.state.index(0).store(rounded)
    read = wgmma.finish(read)
    residual = widened(tile.load(TWO_SQUARES)) - read * _by_column(tiles, i, _KEY_READS, True)
    residual, up = in_fp16(residual, TWO_SQUARES)

    mbarriers.wait(barriers.inverse_full, i)
    errors = wgmma.start(residual, transposed(_unhoisted(tiles.inverse)), TWO_SQUARES)
    mbarriers.wait(barriers.d_state_full, i)
    carried = gl.sum(state * widened(tiles.d_state.index(0).load(TWO_WIDE)), 1)
    _halves(tiles, i, _CARRIED).store(carried.reshape(2, 64))
    writes = _by_column(tiles, i, _WRITES, True)
    carry = _vector(tiles, i, _CARRY).slice(0, 1).load(gl.SliceLayout(1, TWO_WIDE))[:, None]
    errors = wgmma.finish(errors) * up
    tile.store(errors.to(dtype))
    written = operand(pinned((errors * writes).to(dtype)), dtype, TWO_WIDE)
    advanced = wgmma.start_add(written, key, times_now(state, carry))
    mbarriers.fence_and_arrive(barriers.errors_full, i)
    return advanced


@jit
def _along_rows(tiles: Tiles, rows, i: gl.tensor, NORM: gl.constexpr, SUM: gl.constexpr):
    """What a gradient has too much, as it was taken with the norm factor held constant."""
    halves, norm = _halves(tiles, i, SUM), _by_row(tiles, i, NORM, SIDE_BY_SIDE)
    dots = halves.permute((1, 0)).load(_BOTH_HALVES)
    dots = gl.convert_layout(gl.sum(dots, 1), gl.SliceLayout(1, SIDE_BY_SIDE), assert_trivial=True)
    return widened(rows.load(SIDE_BY_SIDE)) * (dots[:, None] * norm * norm)


@jit
def _through(values, states):
    """Start `[tokens, values]` times a state."""
    return wgmma.start(values, _unhoisted(states), SIDE_BY_SIDE)


@jit
def _meet_states(state, tiles: Tiles, barriers: Barriers, i: gl.tensor, C: gl.constexpr):
    """The paths through states, and then dq and dk. It returns the finished state."""
    errors, keys = stage_of(tiles.errors, i), stage_of(tiles.key, i)
    state, d_key = wgmma.finish_both(state, _through(errors, tiles.d_state))
    mbarriers.wait(barriers.gradients_full, i)
    read = _through(_unhoisted(tiles.dv), tiles.state)
    mbarriers.arrive(barriers.d_state_empty, i)
    left = _by_row(tiles, i, _LEFT, SIDE_BY_SIDE)
    _halves(tiles, i, _FEEDS_STATE).store(_times(_dot(d_key, keys), left))
    d_key = times_now(d_key, left * _by_row(tiles, i, _BETA, SIDE_BY_SIDE))
    read_key = _by_row(tiles, i, _READ_KEY, SIDE_BY_SIDE)
    read = wgmma.finish(read)
    reads = _times(_dot(read, keys), read_key)
    d_key = add_now(d_key, read, read_key)

    mbarriers.wait(barriers.query_full, i)
    d_query = _through(_unhoisted(tiles.d_out), tiles.state)
    queries, read_query = _unhoisted(tiles.query), _by_row(tiles, i, _READ_QUERY, SIDE_BY_SIDE)
    d_query = wgmma.finish(d_query)
    d_key_query, d_key_key = _unhoisted(tiles.d_grams, 0), _unhoisted(tiles.d_grams, 1)
    mbarriers.wait(barriers.grams_full, i)
    d_key = wgmma.start_add(d_key_query, queries, d_key)
    d_key = wgmma.start_add(d_key_key, keys, d_key)
    d_key = wgmma.start_add(transposed(d_key_key), keys, d_key)
    _halves(tiles, i, _READS_STATE).store(reads + _times(_dot(d_query, queries), read_query))
    mbarriers.arrive(barriers.spent, i)
    d_query = wgmma.start_add(transposed(d_key_query), keys, times_now(d_query, read_query))
    d_query, d_key = wgmma.finish_both(d_query, d_key)

    if C.normalize:
        _halves(tiles, i, _ALONG_QUERY).store(_dot(d_query, queries).permute(1, 0))
        _halves(tiles, i, _ALONG_KEY).store(_dot(d_key, keys).permute(1, 0))
    role_barrier()  # each warp's wgmmas read all keys
    mbarriers.wait(barriers.spent, i)
    if C.normalize:
        d_query -= _along_rows(tiles, queries, i, _QUERY_NORM, _ALONG_QUERY)
    errors.store(d_query.to(keys.dtype))
    if C.normalize:
        d_key -= _along_rows(tiles, keys, i, _KEY_NORM, _ALONG_KEY)
    keys.store(d_key.to(keys.dtype))
    mbarriers.fence_and_arrive(barriers.results_full, i)
    return state


@jit
def _carry(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    table,
    kept,
    initial: Strided | None,
    sequences: Sequences,
    C: gl.constexpr,
) -> None:
    """Two warpgroups."""
    i, rows = gl.to_tensor(0), gl.arange(0, 128, gl.SliceLayout(1, TWO_WIDE))
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        share = Share(work, gl.to_tensor(0), rows)
        state = first_state(given_state(initial, work.sequence, share, C), table, kept, share, C)
        for _chunk in range(count_chunks(work)):  # Triton 3.6 loses a count that is only a bound
            state = _meet_states(_rebuild(state, tiles, barriers, i), tiles, barriers, i, C)
            i += 1


@jit
def fused_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    d_out: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    table,
    scale: float,
    initial: Strided | None,
    kept,
    dv: Strided,
    inverses: Strided,
    leaving: Leaving,
    dq: Strided,
    dk: Strided,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One CTA per multiprocessor. dq and dk have a head for every `C.summed` value heads."""
    roster = open_roster(table, GRADIENTS, C)
    tiles, barriers = _new_tiles(k.data.dtype.element_ty), _new_barriers()
    fence_async_shared()
    gl.warp_specialize(
        [
            (_pair_tokens, (tiles, barriers, roster, scale, C)),
            (_carry, (tiles, barriers, roster, table, kept, initial, sequences, C)),
            (_load, (tiles, barriers, roster, q, k, v, d_out, dv, inverses, leaving, initial,
                     sequences, C)),
            (_weigh, (tiles, barriers, roster, gates, norms, sequences, scale, C)),
            (_store, (tiles, barriers, roster, table, dq, dk, sequences, C)),
            (_finish, (tiles, barriers, roster, gates, sequences, dg, d_beta, d_parameters, C)),
        ],
        [8, 1, 1, 1, 1],
        C.role_registers,
    )  # fmt: skip
