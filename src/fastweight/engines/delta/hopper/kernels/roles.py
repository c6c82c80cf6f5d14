"""One CTA of a scan: the works of its roster, by warp-specialised roles.

    load ────── q, k ──┬→ solve ─ P, B ─┬→ carriers ─ results, states → store
    weigh ─── weights ─┘   load ─ values ┘

Iteration `i` takes one chunk, and counts on from work to work. Roles hand it on through rings of
stages in shared memory, and signal by the mbarriers of `Barriers`. Every wait and every arrive of
the scan is in this file.
"""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.factors import PAIRS, load_factors
from fastweight.engines.delta.hopper.kernels.rosters import (
    MAPS,
    NEVER,
    SCANS,
    Leaving,
    Roster,
    chunk_of,
    count_chunks,
    leaving_row,
    load_work,
    open_roster,
)
from fastweight.engines.delta.hopper.kernels.states import (
    Share,
    describe_leaving,
    first_state,
    given_state,
    leave_last_state,
    pass_state,
    prefetch_state,
    store_state,
)
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import bands, mbarriers, wgmma
from fastweight.tiles.hopper.instructions import pinned, times_now, widened
from fastweight.tiles.hopper.inverse import (
    Scratch,
    in_fp16,
    invert_blocks,
    join_blocks,
    new_scratch,
)
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, tma, tma_store
from fastweight.tiles.hopper.tma import describe_chunks, load_chunk, store_chunk
from fastweight.tiles.hopper.vectors import load_columns, new_vectors, store_columns, vector_of
from fastweight.tiles.hopper.wgmma import (
    SQUARE,
    WIDE,
    Shared,
    operand,
    row_index,
    shared_tiles,
    transposed,
)
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Slots, find_rows
from fastweight.tiles.strided import Strided

# A chunk's weights: rows of one fp32 number per token, with the norms and the scale folded in.
GATE = gl.constexpr(0)  # the running sum G, in base 2
SINCE_ANCHOR = gl.constexpr(1)  # the decay since the token's anchor: the first of its block of 16
KEY_FACTOR = gl.constexpr(2)  # the norm factor alone
QUERY_FACTOR = gl.constexpr(3)
CARRY = gl.constexpr(4)  # exp(G_last), for every token
# These are kept in the order of `store_columns`.
READ_KEY = gl.constexpr(5)  # exp(G)
READ_QUERY = gl.constexpr(6)
WRITE = gl.constexpr(7)  # beta exp(G_last - G)
WRITTEN_AT = gl.constexpr(8)  # G
WRITER = gl.constexpr(9)  # beta
# One row for each block but the last. Element `16 i + j` is the reach of its token j at the anchor
# of a later block i, or 0.
TO_ANCHORS = gl.constexpr(10)
_WEIGHTS = gl.constexpr(13)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # of two roles that share a job


class Tiles(NamedTuple):
    queries: Shared
    keys: Shared
    scores: Shared
    inverses: Shared
    value_tiles: Shared  # the values of an iteration and carrier, which its results replace
    states: Shared  # on their way out, one per carrier


class Barriers(NamedTuple):
    """Rings of mbarriers, each with the roles that arrive at it and those that wait."""

    keys_full: Shared  # q, k and the weights: `load`, `weigh` → `solve`
    solution_full: Shared  # the scores and the inverse: `solve` → carriers
    values_full: Shared  # `load` → carriers
    # Carriers → all others. The last chunk's stages are empty, its results have replaced its
    # values, and this chunk's state is ready to be stored.
    begun: Shared
    stored: Shared  # those results and that state have left: `store` → `load`, carriers


class Pipeline(NamedTuple):
    tiles: Tiles
    weights: Shared
    barriers: Barriers
    roster: Roster


@jit
def _new_tiles(dtype: gl.constexpr, C: gl.constexpr) -> Tiles:
    """The keys stand in for rings that are never used."""
    keys = shared_tiles(dtype, C.stages, 64, 128)
    queries, scores, states = keys, keys, keys
    if C.reads_queries:
        queries = shared_tiles(dtype, C.stages, 64, 128)
        scores = shared_tiles(dtype, C.solutions, 64, 64)
    if C.backward and not C.maps:
        states = shared_tiles(dtype, C.carriers, 64, 128)
    value_tiles = shared_tiles(dtype, C.value_stages * C.carriers, 64, 64)
    inverses = shared_tiles(gl.float16, C.solutions, 64, 64)
    return Tiles(queries, keys, scores, inverses, value_tiles, states)


@jit
def _new_barriers(C: gl.constexpr) -> Barriers:
    return Barriers(
        keys_full=mbarriers.new_ring(C.stages, 2),
        solution_full=mbarriers.new_ring(C.solutions, 1),
        values_full=mbarriers.new_ring(C.value_stages, 1),
        begun=mbarriers.new_ring(8 if C.carriers == C.solvers else 4, C.carriers),
        stored=mbarriers.new_ring(4, 1),
    )


@jit
def new_pipeline(dtype: gl.constexpr, roster: Roster, C: gl.constexpr) -> Pipeline:
    weights = new_vectors(C.stages, _WEIGHTS)
    return Pipeline(_new_tiles(dtype, C), weights, _new_barriers(C), roster)


@jit
def weight(weights, i: gl.tensor, ROW: gl.constexpr):
    return vector_of(weights, i, ROW, _WEIGHTS)


@jit
def by_row(weights, i: gl.tensor, ROW: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return weight(weights, i, ROW).load(gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def first_weight(weights, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    """As a row factor of a state. Every thread reads the same address, which takes no register."""
    return weight(weights, i, ROW).slice(0, 1).load(gl.SliceLayout(1, WIDE))[:, None]


@jit
def by_column(weights, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return load_columns(weight(weights, i, ROW))[None, :]


@jit
def chunk_at(i: gl.tensor, chunks: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return chunks - 1 - i if C.backward else i


@jit
def value_tile(tiles: Tiles, i: gl.tensor, CARRIER: gl.constexpr, C: gl.constexpr):
    return mbarriers.stage_of(tiles.value_tiles, i * C.carriers + CARRIER)


@jit
def load(
    pipeline: Pipeline,
    q: Strided,
    k: Strided,
    values: Strided,
    sequences: Sequences,
    C: gl.constexpr,
) -> None:
    """A TMA warp. The values are v or dO."""
    tiles, _, barriers, roster = pipeline
    keys, source = describe_chunks(k, 128), describe_chunks(values, 64)
    queries = describe_chunks(q, 128) if C.reads_queries else keys
    i = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        head = work.head
        for turn in range(count_chunks(work)):
            span = chunk_of(work, chunk_at(turn, count_chunks(work), C))
            mbarriers.wait(barriers.begun, i + 1 - C.stages)
            mbarrier = mbarriers.expect_bytes(
                barriers.keys_full, i, 32768 if C.reads_queries else 16384
            )
            load_chunk(keys, span, head // C.group, 0, mbarrier, mbarriers.stage_of(tiles.keys, i))
            if C.reads_queries:
                tile = mbarriers.stage_of(tiles.queries, i)
                load_chunk(queries, span, head // C.group, 0, mbarrier, tile)
            mbarriers.wait(barriers.begun if C.maps else barriers.stored, i + 1 - C.value_stages)
            mbarrier = mbarriers.expect_bytes(barriers.values_full, i, 8192 * C.carriers)
            for carrier in gl.static_range(C.carriers):
                tile = value_tile(tiles, i, carrier, C)
                load_chunk(source, span, head, work.column + 64 * carrier, mbarrier, tile)
            i += 1


@jit
def store(
    pipeline: Pipeline,
    out: Strided,
    leaving: Leaving | None,
    inverses: Strided | None,
    given: Strided | None,
    slots: Slots | None,
    sequences: Sequences,
    C: gl.constexpr,
) -> None:
    """A TMA warp. As it keeps in step with the carriers, it also prefetches their next state."""
    tiles, _, barriers, roster = pipeline
    if not C.maps:
        results = describe_chunks(out, 64)
        if C.backward:
            states = describe_leaving(leaving, 64, C)
            squares = describe_chunks(inverses, 64, 64)
        mbarriers.wait(barriers.begun, gl.to_tensor(0))
        i = 0
        for index in range(roster.works):
            work = load_work(roster, index, sequences)
            for turn in range(count_chunks(work)):
                chunk = chunk_at(turn, count_chunks(work), C)
                span = chunk_of(work, chunk)
                if given is not None:  # any sooner, and a short work's would leave the cache again
                    if (turn == count_chunks(work) - 1) & (index + 1 < roster.works):
                        following = load_work(roster, index + 1, sequences)
                        prefetch_state(given, slots, sequences, following)
                if C.backward:
                    row = leaving_row(leaving, sequences, work, chunk, C) + work.column
                    fence_async_shared()
                    for carrier in gl.static_range(C.carriers):
                        tma_store(states, [row + 64 * carrier, 0], tiles.states.index(carrier))
                    if work.column == 0:
                        inverse = mbarriers.stage_of(tiles.inverses, i)
                        store_chunk(squares, span, work.head, 0, inverse)
                tma.store_wait(0)
                mbarriers.arrive(barriers.stored, i)
                mbarriers.wait(barriers.begun, i + 1)
                fence_async_shared()
                for carrier in gl.static_range(C.carriers):
                    tile = value_tile(tiles, i, carrier, C)
                    store_chunk(results, span, work.head, work.column + 64 * carrier, tile)
                i += 1
        tma.store_wait(0)


@jit
def _store_reach(weights, i: gl.tensor, total: gl.tensor, writer: gl.tensor) -> None:
    """The solver's factors. Between blocks, the decay factors around the reader's anchor."""
    token = gl.arange(0, 64, PAIRS)
    anchor = gl.gather(total, token & 48, 0)
    weight(weights, i, SINCE_ANCHOR).store(gl.exp2(total - anchor))
    store_columns(weight(weights, i, WRITTEN_AT), total)
    store_columns(weight(weights, i, WRITER), writer)
    for block in gl.static_range(3):
        source = 16 * block + (token & 15)
        reach = gl.exp2(anchor - gl.gather(total, source, 0)) * gl.gather(writer, source, 0)
        store_columns(
            weight(weights, i, TO_ANCHORS + block), gl.where(token // 16 > block, reach, 0.0)
        )


@jit
def weigh(
    pipeline: Pipeline,
    gates: Gates,
    norms,
    sequences: Sequences,
    scale: gl.tensor,
    TURN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp, for every other chunk: its loads and shuffles take longer than a carrier does."""
    _, weights, barriers, roster = pipeline
    before = 0
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        head = work.head
        for turn in range((before ^ TURN) & 1, count_chunks(work), 2):
            i, span = before + turn, chunk_of(work, chunk_at(turn, count_chunks(work), C))
            total, beta, query_norm, key_norm = load_factors(gates, norms, sequences, span, head, C)
            last = gl.gather(total, gl.full([64], 63, gl.int32, PAIRS), 0)

            mbarriers.wait(barriers.begun, i + 1 - C.stages)
            weight(weights, i, GATE).store(total)
            _store_reach(weights, i, total, beta * key_norm)
            weight(weights, i, CARRY).store(gl.exp2(last))
            store_columns(weight(weights, i, READ_KEY), gl.exp2(total) * key_norm)
            store_columns(weight(weights, i, READ_QUERY), gl.exp2(total) * (query_norm * scale))
            store_columns(weight(weights, i, WRITE), gl.exp2(last - total) * (beta * key_norm))
            if C.normalize:
                weight(weights, i, KEY_FACTOR).store(key_norm)
                weight(weights, i, QUERY_FACTOR).store(query_norm * scale)
            mbarriers.arrive(barriers.keys_full, i)
        before += count_chunks(work)


class _Factors(NamedTuple):
    """A warp's reach. Left of its diagonal block it is a row factor times a column factor."""

    own: gl.tensor  # the diagonal block
    rows: gl.tensor
    first: gl.tensor  # the columns of three bands, which are 0 from the diagonal on
    second: gl.tensor
    third: gl.tensor


@jit
def _columns(weights, i: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return bands.own_columns(weight(weights, i, ROW))


@jit
def _factors(weights, i: gl.tensor) -> _Factors:
    decay = gl.exp2(bands.own_rows(weight(weights, i, GATE)) - _columns(weights, i, WRITTEN_AT))
    return _Factors(
        pinned(gl.where(bands.below_diagonal(0), decay * _columns(weights, i, WRITER), 0.0)),
        bands.own_rows(weight(weights, i, SINCE_ANCHOR)),
        _columns(weights, i, TO_ANCHORS),
        _columns(weights, i, TO_ANCHORS + 1),
        _columns(weights, i, TO_ANCHORS + 2),
    )


@jit
def _reach(factors: _Factors) -> gl.tensor:
    own, rows, first, second, third = factors
    warp = bands.block_indices()[0]
    return bands.square_of(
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
    TURN: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A warpgroup. It writes the inverse B and, with `C.reads_queries`, the scores P."""
    tiles, weights, barriers, roster = pipeline
    for i in range(TURN, roster.chunks, C.solvers):
        mbarriers.wait(barriers.keys_full, i)
        # Behind the wgmmas, which fill the shared-memory pipe, these loads would stall.
        factors = _factors(weights, i)
        key_factor, query_factor = -1.0, scale
        if C.normalize:
            key_factor = -by_row(weights, i, KEY_FACTOR, SQUARE)
            query_factor = by_row(weights, i, QUERY_FACTOR, SQUARE)
        key = mbarriers.stage_of(tiles.keys, i)

        # Beside the reach there is room for one wgmma at a time.
        started = wgmma.start(
            mbarriers.stage_of(tiles.queries, i) if C.reads_queries else key, transposed(key)
        )
        reach = _reach(factors) if C.carriers == C.solvers else pinned(_reach(factors))
        if C.reads_queries:
            scores = pinned((wgmma.finish(started) * reach * query_factor).to(key.dtype))
            started = wgmma.start(key, transposed(key))
            if C.solvers == 1:  # two have the registers to hold the scores, and less time to wait
                mbarriers.wait(barriers.begun, i + 1 - C.solutions)
                mbarriers.stage_of(tiles.scores, i).store(scores)
        system = pinned((wgmma.finish(started) * reach * key_factor).to(gl.float16))

        invert_blocks(system, scratch)
        if C.solvers == 2 or not C.reads_queries:
            mbarriers.wait(barriers.begun, i + 1 - C.solutions)
            if C.reads_queries:
                mbarriers.stage_of(tiles.scores, i).store(scores)
        join_blocks(system, scratch, mbarriers.stage_of(tiles.inverses, i))
        mbarriers.fence_and_arrive(barriers.solution_full, i)


@jit
def _meet_keys(
    state: gl.tensor, pipeline: Pipeline, i: gl.tensor, CARRIER: gl.constexpr, C: gl.constexpr
):
    """Begin a chunk: its decay, the state as an operand, and the state's started wgmma with k."""
    tiles, weights, barriers, _ = pipeline
    carry, rounded = first_weight(weights, i, CARRY), state.to(tiles.keys.dtype)
    left = operand(rounded, rounded.dtype, SQUARE)
    started = wgmma.start(left, transposed(mbarriers.stage_of(tiles.keys, i)))
    if C.backward and not C.maps:
        mbarriers.wait(barriers.stored, i - 1)
        tiles.states.index(CARRIER).store(rounded)
    mbarriers.arrive(barriers.begun, i)
    return carry, left, started


@jit
def carry_state(
    state: gl.tensor,
    pipeline: Pipeline,
    first: gl.tensor,
    end: gl.tensor,
    CARRIER: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """A carrier: a warpgroup that holds 64 value channels of the state as `[values, keys]`.

    It returns the last state, and its results are outputs. This is the kernel's serial path, so
    wgmmas run beside arithmetic that does not need them. A read of shared memory waits for the
    wgmmas before it, so reads come well ahead of their use.
    """
    tiles, weights, barriers, _ = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    for i in range(first, end):
        tile = transposed(value_tile(tiles, i, CARRIER, C))
        mbarriers.wait(barriers.solution_full, i)
        carry, rounded, read = _meet_keys(state, pipeline, i, CARRIER, C)
        mbarriers.wait(barriers.values_full, i)
        value, read_key = tile.load(SQUARE), by_column(weights, i, READ_KEY)
        state = times_now(state, carry)
        residual = widened(value) - wgmma.finish(read) * read_key

        outputs = wgmma.start(rounded, transposed(mbarriers.stage_of(tiles.queries, i)))
        residual, up = in_fp16(residual)
        outputs = wgmma.finish(outputs)  # which frees the registers for the weights
        read_query, write = by_column(weights, i, READ_QUERY), by_column(weights, i, WRITE)
        errors = wgmma.start(residual, transposed(mbarriers.stage_of(tiles.inverses, i)))
        outputs = times_now(outputs, read_query)
        errors = wgmma.finish(errors) * up

        scores = transposed(mbarriers.stage_of(tiles.scores, i))
        outputs = wgmma.start_add(operand(errors, dtype, SQUARE), scores, outputs)
        written = operand(pinned((errors * write).to(dtype)), dtype, WIDE)
        outputs = wgmma.finish(outputs)
        advanced = wgmma.start_add(written, mbarriers.stage_of(tiles.keys, i), state)
        tile.store(outputs.to(dtype))
        state = wgmma.finish(advanced)
    return state


@jit
def carry_map(
    state: gl.tensor,
    pipeline: Pipeline,
    first: gl.tensor,
    end: gl.tensor,
    CARRIER: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """`carry_state` without results, in so few registers that a second solver fits."""
    tiles, weights, barriers, _ = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    for i in range(first, end):
        key = mbarriers.stage_of(tiles.keys, i)
        mbarriers.wait(barriers.solution_full, i)
        low, high = state.reshape(64, 2, 64).permute(0, 2, 1).split()
        read = wgmma.start(operand(low, dtype, SQUARE), transposed(key.slice(0, 64, dim=1)))
        mbarriers.arrive(barriers.begun, i)
        mbarriers.wait(barriers.values_full, i)
        read = wgmma.finish(read)
        high = operand(high, dtype, SQUARE)
        read = wgmma.finish(wgmma.start_add(high, transposed(key.slice(64, 64, dim=1)), read))
        value = transposed(value_tile(tiles, i, CARRIER, C)).load(SQUARE)
        residual, up = in_fp16(widened(value) - read * by_column(weights, i, READ_KEY))

        carry = first_weight(weights, i, CARRY)
        errors = wgmma.start(residual, transposed(mbarriers.stage_of(tiles.inverses, i)))
        state = times_now(state, carry)
        errors = wgmma.finish(errors) * up
        written = operand(errors * by_column(weights, i, WRITE), dtype, WIDE)
        state = wgmma.finish(wgmma.start_add(written, key, state))
    return state


@jit
def carry_gradient(
    d_state: gl.tensor,
    pipeline: Pipeline,
    first: gl.tensor,
    end: gl.tensor,
    CARRIER: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """A carrier of the state's gradient, which it returns. Its results are dv."""
    tiles, weights, barriers, _ = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    for i in range(first, end):
        mbarriers.wait(barriers.solution_full, i)
        mbarriers.wait(barriers.values_full, i)
        write = by_column(weights, i, WRITE)
        carry, _rounded, d_errors = _meet_keys(d_state, pipeline, i, CARRIER, C)
        d_state = times_now(d_state, carry)
        d_errors = wgmma.finish(d_errors) * write

        tile = transposed(value_tile(tiles, i, CARRIER, C))
        d_out, read_query = tile.load(SQUARE), by_column(weights, i, READ_QUERY)
        d_errors = wgmma.start_add(tile, mbarriers.stage_of(tiles.scores, i), d_errors)
        read = operand(widened(d_out) * read_query, dtype, WIDE)
        d_errors = wgmma.finish(d_errors)

        read_key = by_column(weights, i, READ_KEY)
        moved = wgmma.start_add(read, mbarriers.stage_of(tiles.queries, i), d_state)
        d_errors, up = in_fp16(d_errors)
        d_state, d_values = wgmma.finish_both(
            moved, wgmma.start(d_errors, mbarriers.stage_of(tiles.inverses, i))
        )
        d_values *= up

        read = operand(d_values * read_key * -1.0, dtype, WIDE)
        moved = wgmma.start_add(read, mbarriers.stage_of(tiles.keys, i), d_state)
        if not C.maps:
            tile.store(d_values.to(dtype))
        d_state = wgmma.finish(moved)
    return d_state


@jit
def _leave(
    state: gl.tensor,
    roster: Roster,
    index: gl.tensor,
    sequences: Sequences,
    table,
    passed,
    wanted: Strided | None,
    slots: Slots | None,
    CARRIER: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work = load_work(roster, index, sequences)
    share, row = Share(work, work.column + 64 * CARRIER, row_index(WIDE)), work.sequence
    if slots is not None:
        row = find_rows(slots, sequences, work.sequence, work.span, 64).target
    leave_last_state(state, wanted, row, table, passed, share, C)


@jit
def _carry(
    pipeline: Pipeline,
    sequences: Sequences,
    table,
    passed,
    given: Strided | None,
    wanted: Strided | None,
    slots: Slots | None,
    checkpoints: Strided | None,
    kept,
    CARRIER: gl.constexpr,
    C: gl.constexpr,
) -> None:
    roster, first = pipeline.roster, gl.to_tensor(0)
    state = gl.zeros([64, 128], gl.float32, WIDE)
    for index in range(roster.works):
        work = load_work(roster, index, sequences)
        share = Share(work, work.column + 64 * CARRIER, row_index(WIDE))
        source, end = work.sequence, first + count_chunks(work)
        pause, spacing = work.pause, work.spacing
        if slots is not None:
            source, _target, pause = find_rows(slots, sequences, work.sequence, work.span, 64)
            pause, spacing = gl.where(pause < 0, NEVER, pause), NEVER
        fresh = given_state(given, source, share, C)
        if not C.maps and index > 0:  # behind that load, if there are registers for two states
            _leave(state, roster, index - 1, sequences, table, passed, wanted, slots, CARRIER, C)
        state = first_state(fresh, table, passed, share, C)
        if C.backward:
            state = carry_gradient(state, pipeline, first, end, CARRIER, C)
        elif C.maps:
            state = carry_map(state, pipeline, first, end, CARRIER, C)
        elif checkpoints is None and kept is None:
            state = carry_state(state, pipeline, first, end, CARRIER, C)
        else:  # in runs, so that the loop over chunks needs no registers for the stores
            pause, index_kept, goes_on = first + pause, work.on_the_way, first >= 0
            while goes_on:
                state = carry_state(state, pipeline, first, gl.minimum(pause, end), CARRIER, C)
                goes_on = pause < end
                if goes_on:
                    if kept is None:
                        store_state(checkpoints, work.sequence, state, share, C)
                    else:
                        pass_state(kept, index_kept, state, share)
                first, pause, index_kept = pause, pause + spacing, index_kept + C.gang
        if C.maps:
            _leave(state, roster, index, sequences, table, passed, None, None, CARRIER, C)
        first = end
    mbarriers.arrive(pipeline.barriers.begun, first)
    if not C.maps:
        _leave(state, roster, roster.works - 1, sequences, table, passed, wanted, slots, CARRIER, C)


@jit
def _carry_or_solve(
    pipeline: Pipeline,
    scratch: Scratch,
    scale: gl.tensor,
    sequences: Sequences,
    table,
    passed,
    given: Strided | None,
    wanted: Strided | None,
    slots: Slots | None,
    checkpoints: Strided | None,
    kept,
    C: gl.constexpr,
) -> None:
    """A wide CTA's second carrier, or a narrow one's second solver."""
    if C.carriers == 2:
        _carry(pipeline, sequences, table, passed, given, wanted, slots, checkpoints, kept, 1, C)
    else:
        solve(pipeline, scratch, scale, 1, C)


@jit
def run_roles(
    q: Strided,
    k: Strided,
    values: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    table,
    passed,
    scale: gl.tensor,
    given: Strided | None,
    wanted: Strided | None,
    out: Strided,
    C: gl.constexpr,
    slots: Slots | None = None,
    checkpoints: Strided | None = None,
    kept=None,
    leaving: Leaving | None = None,
    inverses: Strided | None = None,
) -> None:
    """From the states `given` to those `wanted`. Backwards, the values are dO and `out` is dv."""
    roster = open_roster(table, MAPS if C.maps else SCANS, C)
    if roster.works > 0:
        pipeline = new_pipeline(k.data.dtype.element_ty, roster, C)
        scratch = new_scratch()
        second = new_scratch() if C.solvers == 2 else scratch
        fence_async_shared()
        if C.carriers == C.solvers:  # crowded
            gl.warp_specialize(
                [
                    (_carry, (pipeline, sequences, table, passed, given, wanted, slots,
                              checkpoints, kept, FIRST, C)),
                    (_carry, (pipeline, sequences, table, passed, given, wanted, slots,
                              checkpoints, kept, SECOND, C)),
                    (solve, (pipeline, scratch, scale, FIRST, C)),
                    (solve, (pipeline, second, scale, SECOND, C)),
                    (load, (pipeline, q, k, values, sequences, C)),
                    (weigh, (pipeline, gates, norms, sequences, scale, FIRST, C)),
                    (weigh, (pipeline, gates, norms, sequences, scale, SECOND, C)),
                ],
                [4, 4, 4, 1, 1, 1],
                C.role_registers,
            )  # fmt: skip
        else:
            gl.warp_specialize(
                [
                    (_carry, (pipeline, sequences, table, passed, given, wanted, slots,
                              checkpoints, kept, FIRST, C)),
                    (_carry_or_solve, (pipeline, second, scale, sequences, table, passed, given,
                                       wanted, slots, checkpoints, kept, C)),
                    (solve, (pipeline, scratch, scale, FIRST, C)),
                    (load, (pipeline, q, k, values, sequences, C)),
                    (weigh, (pipeline, gates, norms, sequences, scale, FIRST, C)),
                    (weigh, (pipeline, gates, norms, sequences, scale, SECOND, C)),
                    (store, (pipeline, out, leaving, inverses, given, slots, sequences, C)),
                ],
                [4, 4, 1, 1, 1, 1],
                C.role_registers,
            )  # fmt: skip
