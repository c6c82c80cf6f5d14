"""The kernel for dq, dk, dg and dbeta, with all its roles and mbarriers.

    _load ─ dO, Z, dV → _pair_tokens ─ gradients of K Qᵀ and K Kᵀ ─┐
      └──── dO, Z, dV, S, dS' ─────────────────────────────→ _meet_states ─ dq, dk ─┐
    _weigh ─ factors → both of those ─ sums ─────────────────────────────────→ _finish →

A *task* is a chunk of one key head, and iteration `i` takes one of its value heads. There is a
`_meet_states` for each half of the key channels, and tiles with that axis are held as two halves.
"""

from typing import NamedTuple

import triton.language as tl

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
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import bands, mbarriers, wgmma
from fastweight.tiles.hopper.instructions import add_now, pinned, widened
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, tma, tma_load
from fastweight.tiles.hopper.tma import describe_chunks, load_chunk, store_chunk
from fastweight.tiles.hopper.vectors import new_vectors, vector_of
from fastweight.tiles.hopper.wgmma import (
    SQUARE,
    Shared,
    column_index,
    on_or_below,
    shared_tiles,
    transposed,
)
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided

# An iteration's vectors, which are those of `kernels.workspace`. The factors:
_GATE, _BETA, _KEY_NORM, _QUERY_NORM = map(gl.constexpr, range(4))
# The sums. Those over key channels have a row for each half.
_FEEDS_TOKENS, _READS_STATE, _FEEDS_STATE, _CARRIED = map(gl.constexpr, (4, 5, 7, 9))
_GIVEN = gl.constexpr(11)  # the paths from a token into later ones
_VECTORS, _STAGES = gl.constexpr(12), gl.constexpr(3)

_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_ONE_ROW = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [1, 1], [1, 0]))


class Tiles(NamedTuple):
    query: Shared
    key: Shared
    d_out: Shared  # these three hold two iterations
    errors: Shared
    dv: Shared
    state: Shared
    d_state: Shared
    d_grams: Shared  # the gradients of K Qᵀ and K Kᵀ, by writer and reader
    vectors: Shared
    dots: Shared  # of dq with q and of dk with k, by halves
    taken: Shared  # the paths into a token from earlier ones, summed in each warp


class Barriers(NamedTuple):
    """`_load` fills each buffer, and all who read it say that it is empty."""

    keys_full: Shared  # by task: q and k
    grams_full: Shared  # from `_pair_tokens` to `_meet_states`
    dots_full: Shared  # between the halves, for the gradient of the norms
    keys_empty: Shared
    values_full: Shared  # by iteration: dO, Z and dV
    values_empty: Shared  # from `_finish`, as a task's dq and dk leave from its last dO and dV
    state_full: Shared
    state_empty: Shared
    d_state_full: Shared
    d_state_empty: Shared
    factors_full: Shared
    sums_full: Shared
    sums_empty: Shared  # and so are the factors


@jit
def _new_tiles(dtype: gl.constexpr) -> Tiles:
    return Tiles(
        query=shared_tiles(dtype, 2, 64, 64),
        key=shared_tiles(dtype, 2, 64, 64),
        d_out=shared_tiles(dtype, 2, 64, 128),
        errors=shared_tiles(dtype, 2, 64, 128),
        dv=shared_tiles(dtype, 2, 64, 128),
        state=shared_tiles(dtype, 2, 128, 64),
        d_state=shared_tiles(dtype, 2, 128, 64),
        d_grams=shared_tiles(dtype, 2, 64, 64),
        vectors=new_vectors(_STAGES, _VECTORS),
        dots=new_vectors(1, 4),
        taken=gl.allocate_shared_memory(gl.float32, [_STAGES, 4, 64], _PLAIN),
    )


@jit
def _new_barriers() -> Barriers:
    return Barriers(
        keys_full=mbarriers.new_ring(1, 1),
        grams_full=mbarriers.new_ring(1, 1),
        dots_full=mbarriers.new_ring(1, 2),
        keys_empty=mbarriers.new_ring(1, 3),
        values_full=mbarriers.new_ring(2, 1),
        values_empty=mbarriers.new_ring(2, 1),
        state_full=mbarriers.new_ring(1, 1),
        state_empty=mbarriers.new_ring(1, 2),
        d_state_full=mbarriers.new_ring(1, 1),
        d_state_empty=mbarriers.new_ring(1, 2),
        factors_full=mbarriers.new_ring(_STAGES, 1),
        sums_full=mbarriers.new_ring(_STAGES, 3),
        sums_empty=mbarriers.new_ring(_STAGES, 1),
    )


@jit
def _unhoisted(tiles, INDEX: gl.constexpr):
    """One of some tiles. Given a constant, the compiler keeps all its wgmmas' addresses live."""
    return tiles.index(pinned(gl.to_tensor(INDEX)))


@jit
def _vector(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr):
    return vector_of(tiles.vectors, i, ROW, _VECTORS)


@jit
def _by_row(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _vector(tiles, i, ROW).load(gl.SliceLayout(1, SQUARE))


@jit
def _by_column(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _vector(tiles, i, ROW).load(gl.SliceLayout(0, SQUARE))[None, :]


@jit
def _norm(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return _by_row(tiles, i, ROW) if C.normalize else 1.0


@jit
def _key_head(work: Work, slab: Slab, C: gl.constexpr) -> gl.tensor:
    return small(slab.first) // C.group + work.member


@jit
def _load_state(source, row: gl.tensor, halves, full, empty, i: gl.tensor) -> None:
    mbarriers.wait(empty, i - 1)
    mbarrier = mbarriers.expect_bytes(full, i, 32768)
    for half in gl.static_range(2):
        tma_load(source, [row, 64 * half], mbarrier, halves.index(half))


@jit
def _load(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    q: Strided,
    k: Strided,
    d_out: Strided,
    even_errors: Strided,
    odd_errors: Strided,
    dv: Strided,
    states: Kept,
    d_states: Kept,
    sequences: Sequences,
    slab: Slab,
    C: gl.constexpr,
) -> None:
    """A TMA warp. It loads each tile as soon as its buffer is empty."""
    d_outs, d_values = describe_chunks(d_out, 128), describe_chunks(dv, 128)
    even, odd = describe_chunks(even_errors, 128), describe_chunks(odd_errors, 128)
    kept, d_kept = describe_kept(states, slab, 128, 64), describe_kept(d_states, slab, 128, 64)
    queries, keys = describe_chunks(q, 64), describe_chunks(k, 64)
    task = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for chunk in range(count_chunks(work)):
            span, key_head = chunk_of(work, chunk), _key_head(work, slab, C)
            for member in range(C.group):
                i, head = task * C.group + member, key_head * C.group + member
                in_slab = work.member * C.group + member
                row = kept_row(states, sequences, slab, work, chunk, in_slab, OPENS)
                d_row = kept_row(d_states, sequences, slab, work, chunk, in_slab, CLOSES)
                mbarriers.wait(barriers.values_empty, i - 2)
                mbarrier = mbarriers.expect_bytes(barriers.values_full, i, 49152)
                load_chunk(d_outs, span, head, 0, mbarrier, mbarriers.stage_of(tiles.d_out, i))
                load_chunk(d_values, span, head, 0, mbarrier, mbarriers.stage_of(tiles.dv, i))
                errors = mbarriers.stage_of(tiles.errors, i)
                if in_slab & 1 == 0:
                    load_chunk(even, span, in_slab >> 1, 0, mbarrier, errors)
                else:
                    load_chunk(odd, span, in_slab >> 1, 0, mbarrier, errors)
                full, empty = barriers.state_full, barriers.state_empty
                _load_state(kept, row, tiles.state, full, empty, i)
                full, empty = barriers.d_state_full, barriers.d_state_empty
                _load_state(d_kept, d_row, tiles.d_state, full, empty, i)
                if member == 0:
                    mbarriers.wait(barriers.keys_empty, task - 1)
                    keys_mbarrier = mbarriers.expect_bytes(barriers.keys_full, task, 32768)
                    for half in gl.static_range(2):
                        query, key = tiles.query.index(half), tiles.key.index(half)
                        load_chunk(queries, span, key_head, 64 * half, keys_mbarrier, query)
                        load_chunk(keys, span, key_head, 64 * half, keys_mbarrier, key)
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
            _vector(tiles, i, _GATE).store(found.total)
            _vector(tiles, i, _BETA).store(found.beta)
            if C.normalize:
                _vector(tiles, i, _QUERY_NORM).store(found.query_norm)
                _vector(tiles, i, _KEY_NORM).store(found.key_norm)
            mbarriers.arrive(barriers.factors_full, i)
            i += 1


@jit
def _sum(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _vector(tiles, i, ROW).load(gl.SliceLayout(0, _ONE_ROW))[None, :]


@jit
def _sum_of_halves(tiles: Tiles, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return _sum(tiles, i, ROW) + _sum(tiles, i, ROW + 1)


@jit
def _finish(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    gates: Gates,
    sequences: Sequences,
    slab: Slab,
    dq: Strided,
    dk: Strided,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp, for every other iteration. It stores all results, and frees their stages."""
    d_queries, d_keys = describe_chunks(dq, 128), describe_chunks(dk, 128)
    token = column_index(64, _ONE_ROW)[None, :]
    before = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        for turn in range((before ^ FIRST) & 1, count_chunks(work) * C.group, 2):
            i, span = before + turn, chunk_of(work, turn // C.group)
            key_head, member = _key_head(work, slab, C), turn % C.group
            mbarriers.wait(barriers.sums_full, i)
            if member == C.group - 1:
                store_chunk(d_queries, span, key_head, 0, mbarriers.stage_of(tiles.d_out, i))
                store_chunk(d_keys, span, key_head, 0, mbarriers.stage_of(tiles.dv, i))
                tma.store_wait(0)
            mbarriers.arrive(barriers.values_empty, i)
            taken = gl.sum(mbarriers.stage_of(tiles.taken, i).load(_ONE_ROW), 0, keep_dims=True)
            sums = Sums(
                crossing=tl.cumsum(_sum(tiles, i, _GIVEN) - taken, 1),
                reads_state=_sum_of_halves(tiles, i, _READS_STATE),
                feeds_tokens=_sum(tiles, i, _FEEDS_TOKENS),
                feeds_state=_sum_of_halves(tiles, i, _FEEDS_STATE),
                carried=gl.sum(_sum_of_halves(tiles, i, _CARRIED), 1, keep_dims=True),
            )
            mbarriers.arrive(barriers.sums_empty, i)
            head = gl.full([1, 1], 0, gl.int32, _ONE_ROW) + (key_head * C.group + member)
            finish_gates(gates, sequences, span, head, token, sums, dg, d_beta, d_parameters, C)
        before += count_chunks(work) * C.group


@jit
def _errors_against(tiles: Tiles, gradients, i: gl.tensor):
    errors = mbarriers.stage_of(tiles.errors, i)
    return wgmma.start(errors, transposed(mbarriers.stage_of(gradients, i)))


@jit
def _keys_against(tiles: Tiles, readers):
    started = wgmma.start(_unhoisted(tiles.key, 0), transposed(_unhoisted(readers, 0)))
    second = transposed(_unhoisted(readers, 1))
    return wgmma.start_add(_unhoisted(tiles.key, 1), second, started)


@jit
def _pair_tokens(
    tiles: Tiles, barriers: Barriers, roster: Roster, scale: gl.tensor, C: gl.constexpr
) -> None:
    """A warpgroup for the paths between tokens. Writers are rows, and readers are columns."""
    for task in range(roster.chunks):
        d_key_query = gl.zeros([64, 64], gl.float32, SQUARE)
        d_key_key = gl.zeros_like(d_key_query)
        for i in range(task * C.group, (task + 1) * C.group):
            mbarriers.wait(barriers.factors_full, i)
            beta, written_at = _by_row(tiles, i, _BETA), _by_row(tiles, i, _GATE)
            read_at = _by_column(tiles, i, _GATE)
            writer = _norm(tiles, i, _KEY_NORM, C)
            mbarriers.wait(barriers.values_full, i)
            by_query = _errors_against(tiles, tiles.d_out, i)
            by_key = _errors_against(tiles, tiles.dv, i)
            reach = pinned(gl.where(on_or_below(1), 0.0, gl.exp2(read_at - written_at[:, None])))
            by_query, by_key = wgmma.finish_both(by_query, by_key)

            by_query, by_key = by_query * reach, by_key * reach
            if C.normalize:
                by_query *= _by_column(tiles, i, _QUERY_NORM)
                by_key *= _by_column(tiles, i, _KEY_NORM)
            by_query, by_key = pinned(by_query), pinned(gl.where(on_or_below(), 0.0, by_key))
            weight = (beta * writer)[:, None]
            d_key_query = add_now(d_key_query, by_query, weight * scale)
            d_key_key = add_now(d_key_key, by_key, weight * -1.0)

            mbarriers.wait(barriers.keys_full, task)  # and so the last task's grams are spent
            is_last = i == (task + 1) * C.group - 1
            if is_last:
                tiles.d_grams.index(0).store(d_key_query.to(tiles.key.dtype))
                tiles.d_grams.index(1).store(d_key_key.to(tiles.key.dtype))
                mbarriers.fence_and_arrive(barriers.grams_full, task)
            paths = pinned(by_query * wgmma.finish(_keys_against(tiles, tiles.query)))
            started = _keys_against(tiles, tiles.key)
            paths = pinned(paths * scale)
            paths -= by_key * wgmma.finish(started)
            if is_last:
                mbarriers.arrive(barriers.keys_empty, task)

            _vector(tiles, i, _FEEDS_TOKENS).store(gl.sum(paths, 1) * writer)
            paths = gl.where(on_or_below(), 0.0, paths * weight)
            _vector(tiles, i, _GIVEN).store(gl.sum(paths, 1))
            mbarriers.stage_of(tiles.taken, i).store(gl.sum(paths.reshape(4, 16, 64), 1))
            mbarriers.arrive(barriers.sums_full, i)


@jit
def _through(values, i: gl.tensor, state, HALF: gl.constexpr) -> gl.tensor:
    """`[tokens, values]` times half of a state, which is `[values, keys]`."""
    return wgmma.finish(wgmma.start(mbarriers.stage_of(values, i), _unhoisted(state, HALF)))


@jit
def _by_thread(terms: gl.tensor) -> gl.tensor:
    """The sums of a square's rows in each of the four threads that share one."""
    return pinned(gl.sum(gl.sum(terms.reshape(64, terms.shape[1] // 8, 4, 2), 3), 1))


@jit
def _dot(x: gl.tensor, tile) -> gl.tensor:
    return _by_thread(x * widened(tile.load(SQUARE)))


@jit
def _across_threads(sums: gl.tensor) -> gl.tensor:
    """Shuffles queue behind wgmmas, so those of several sums are left until they can go at once."""
    return gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, SQUARE), assert_trivial=True)


@jit
def _overlap(tiles: Tiles, HALF: gl.constexpr) -> gl.tensor:
    """The terms of `sum(state * d_state)`, as the diagonal of a product."""
    state, d_state = _unhoisted(tiles.state, HALF), _unhoisted(tiles.d_state, HALF)
    blocks = bands.bands_of(wgmma.finish(wgmma.start(transposed(state), d_state)))
    warp = bands.block_indices()[0]
    upper = gl.where(warp == 0, blocks[0], blocks[1])
    own = gl.where(warp < 2, upper, gl.where(warp == 2, blocks[2], blocks[3]))
    return gl.where(bands.below_diagonal(0) & ~bands.below_diagonal(1), own, 0.0).reshape(64, 16)


@jit
def _along_rows(
    tiles: Tiles, rows, i: gl.tensor, NORM: gl.constexpr, DOTS: gl.constexpr
) -> gl.tensor:
    """What a gradient has too much, as it was taken with the norm factor held constant."""
    ROWS: gl.constexpr = gl.SliceLayout(1, SQUARE)
    dots = tiles.dots.index(DOTS).load(ROWS) + tiles.dots.index(DOTS + 1).load(ROWS)
    norm = _by_row(tiles, i, NORM)
    return widened(rows.load(SQUARE)) * (dots * norm * norm)[:, None]


@jit
def _half_of(ring, i: gl.tensor, HALF: gl.constexpr):
    return mbarriers.stage_of(ring, i).slice(64 * HALF, 64, dim=1)


@jit
def _meet_states(
    tiles: Tiles,
    barriers: Barriers,
    roster: Roster,
    slab: Slab,
    scale: gl.tensor,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A warpgroup. It sums its half of dq and dk over a task's heads."""
    queries, keys = tiles.query.index(HALF), tiles.key.index(HALF)
    for task in range(roster.chunks):
        d_query = gl.zeros([64, 64], gl.float32, SQUARE)
        d_key = gl.zeros_like(d_query)
        # Unless its bound is hidden, a loop of one head merges with the rest, and spills.
        for member in range(pinned(gl.minimum(small(slab.heads), C.group))):
            i = task * C.group + member
            if member > 0:
                mbarriers.arrive(barriers.sums_full, i - 1)
            mbarriers.wait(barriers.factors_full, i)
            gate, beta = _by_row(tiles, i, _GATE), _by_row(tiles, i, _BETA)
            last = _vector(tiles, i, _GATE).slice(63, 1).load(gl.SliceLayout(1, SQUARE))
            key_norm = _norm(tiles, i, _KEY_NORM, C)
            read_query = gl.exp2(gate) * _norm(tiles, i, _QUERY_NORM, C) * scale
            read_key, write = gl.exp2(gate) * key_norm * -1.0, gl.exp2(last - gate) * key_norm

            mbarriers.wait(barriers.values_full, i)
            mbarriers.wait(barriers.state_full, i)
            read = _through(tiles.d_out, i, tiles.state, HALF)
            mbarriers.wait(barriers.keys_full, task)
            d_query = add_now(d_query, read, read_query[:, None])
            by_query = _dot(read, queries)

            mbarriers.wait(barriers.d_state_full, i)
            carried = _by_thread(_overlap(tiles, HALF))
            read = _through(tiles.dv, i, tiles.state, HALF)
            mbarriers.arrive(barriers.state_empty, i)
            d_key = add_now(d_key, read, read_key[:, None])
            by_key = _dot(read, keys)

            written = _through(tiles.errors, i, tiles.d_state, HALF)
            mbarriers.arrive(barriers.d_state_empty, i)
            d_key = add_now(d_key, written, (write * beta)[:, None])
            feeds = _across_threads(_dot(written, keys)) * write
            reads = _across_threads(by_query) * read_query + _across_threads(by_key) * read_key
            carried = _across_threads(carried)
            _vector(tiles, i, _FEEDS_STATE + HALF).store(feeds)
            _vector(tiles, i, _READS_STATE + HALF).store(reads)
            _vector(tiles, i, _CARRIED + HALF).store(carried)

        i = (task + 1) * C.group - 1  # whose tiles are not yet given up
        mbarriers.wait(barriers.grams_full, task)
        own_queries, own_keys = _unhoisted(tiles.query, HALF), _unhoisted(tiles.key, HALF)
        d_key_query, d_key_key = _unhoisted(tiles.d_grams, 0), _unhoisted(tiles.d_grams, 1)
        d_query = wgmma.start_add(transposed(d_key_query), own_keys, d_query)
        d_key = wgmma.start_add(d_key_query, own_queries, d_key)
        d_key = wgmma.start_add(d_key_key, own_keys, d_key)
        d_key = wgmma.start_add(transposed(d_key_key), own_keys, d_key)
        d_query, d_key = wgmma.finish_both(d_query, d_key)
        if C.normalize:
            by_query, by_key = _dot(d_query, queries), _dot(d_key, keys)
            by_query, by_key = _across_threads(by_query), _across_threads(by_key)
            tiles.dots.index(HALF).store(by_query)
            tiles.dots.index(2 + HALF).store(by_key)
            mbarriers.arrive(barriers.dots_full, task)
            mbarriers.wait(barriers.dots_full, task)
            d_query -= _along_rows(tiles, queries, i, _QUERY_NORM, 0)
            _half_of(tiles.d_out, i, HALF).store(d_query.to(keys.dtype))
            d_key -= _along_rows(tiles, keys, i, _KEY_NORM, 2)
            mbarriers.arrive(barriers.keys_empty, task)
        else:
            mbarriers.arrive(barriers.keys_empty, task)
            mbarriers.wait(barriers.d_state_empty, i)  # so the other half is done with dO and dV
            _half_of(tiles.d_out, i, HALF).store(d_query.to(keys.dtype))
        _half_of(tiles.dv, i, HALF).store(d_key.to(keys.dtype))
        mbarriers.fence_and_arrive(barriers.sums_full, i)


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
    tiles, barriers = _new_tiles(k.data.dtype.element_ty), _new_barriers()
    fence_async_shared()
    gl.warp_specialize(
        [
            (_pair_tokens, (tiles, barriers, roster, scale, C)),
            (_meet_states, (tiles, barriers, roster, slab, scale, _FIRST, C)),
            (_meet_states, (tiles, barriers, roster, slab, scale, _SECOND, C)),
            (_load, (tiles, barriers, roster, q, k, d_out, even_errors, odd_errors, dv, states,
                     d_states, sequences, slab, C)),
            (_weigh, (tiles, barriers, roster, gates, norms, sequences, slab, C)),
            (_finish, (tiles, barriers, roster, gates, sequences, slab, dq, dk, dg, d_beta,
                       d_parameters, _FIRST, C)),
            (_finish, (tiles, barriers, roster, gates, sequences, slab, dq, dk, dg, d_beta,
                       d_parameters, _SECOND, C)),
        ],
        [4, 4, 1, 1, 1, 1],
        [136, 136, 40, 40, 40, 40],
    )  # fmt: skip
