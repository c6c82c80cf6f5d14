"""One CTA of a scan: a segment of one head, by warp-specialised roles.

    load_keys ─────── k ───┐
    weigh ──────── weights ┼→ solve ─ P, B → carriers ⇄ values, results, states ⇄ load_and_store
    load_and_store ── q ───┘

Iteration `i` takes one chunk. Roles hand it on through rings of stages in shared memory, and signal
by the mbarriers of `Barriers`. Every wait and every arrive of the scan is in this file.
"""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.maps import (
    ScanWork,
    first_state,
    head_of,
    keep_last_state,
    store_state,
)
from fastweight.engines.delta.hopper.kernels.norms import norms_at
from fastweight.engines.delta.hopper.kernels.segments import segment_span
from fastweight.engines.delta.kernels.workspace import (
    BETA,
    GATE_COARSE,
    KEY_NORM,
    QUERY_NORM,
    Vectors,
    store_row,
)
from fastweight.tiles.decay import base_2_gate
from fastweight.tiles.gates import Gates, activate_beta, activate_gate
from fastweight.tiles.hopper import bands, mbarriers, wgmma
from fastweight.tiles.hopper.instructions import magnitude, pinned, times_now, widened
from fastweight.tiles.hopper.inverse import Scratch, invert_blocks, join_blocks, new_scratch
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, tma, tma_load, tma_store
from fastweight.tiles.hopper.tma import describe_rows, describe_span
from fastweight.tiles.hopper.vectors import VECTOR, load_columns, store_columns
from fastweight.tiles.hopper.wgmma import SQUARE, WIDE, Shared, operand, shared_tiles, transposed
from fastweight.tiles.inverse import fp16_scales
from fastweight.tiles.scalars import load_scalars
from fastweight.tiles.sequences import Sequences, Span, workspace_index
from fastweight.tiles.slots import Rows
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


class Tiles(NamedTuple):
    queries: Shared
    keys: Shared
    scores: Shared
    inverses: Shared
    value_tiles: Shared  # the values of an iteration and carrier, which its results replace
    states: Shared  # on their way out, one per carrier


class Barriers(NamedTuple):
    """Rings of mbarriers, each with the roles that arrive at it and those that wait."""

    keys_full: Shared  # q, k and the weights: `load_keys`, `load_and_store`, `weigh` → `solve`
    solution_full: Shared  # the scores and the inverse: `solve` → carriers
    values_full: Shared  # `load_and_store` → carriers
    # Carriers → all others. The last chunk's stages are empty, its results have replaced its
    # values, and this chunk's state is ready to be stored.
    begun: Shared
    states_empty: Shared  # that state has left: `load_and_store` → carriers


class Pipeline(NamedTuple):
    tiles: Tiles
    weights: Shared
    barriers: Barriers
    chunks: gl.tensor


@jit
def _new_tiles(dtype: gl.constexpr, QUERIES: gl.constexpr, C: gl.constexpr) -> Tiles:
    """The keys stand in for rings that are never used."""
    keys = shared_tiles(dtype, C.stages, 64, 128)
    queries, scores, states = keys, keys, keys
    if QUERIES:
        queries = shared_tiles(dtype, C.stages, 64, 128)
        scores = shared_tiles(dtype, C.solutions, 64, 64)
    if C.stores_states:
        states = shared_tiles(dtype, C.carriers, 64, 128)
    value_tiles = shared_tiles(dtype, C.value_stages * C.carriers, 64, 64)
    inverses = shared_tiles(gl.float16, C.solutions, 64, 64)
    return Tiles(queries, keys, scores, inverses, value_tiles, states)


@jit
def _new_barriers(QUERIES: gl.constexpr, C: gl.constexpr) -> Barriers:
    return Barriers(
        keys_full=mbarriers.new_ring(C.stages, 3 if QUERIES else 2),
        solution_full=mbarriers.new_ring(C.solutions, 1),
        values_full=mbarriers.new_ring(C.value_stages, 1),
        begun=mbarriers.new_ring(4, C.carriers),
        states_empty=mbarriers.new_ring(2, 1),
    )


@jit
def new_pipeline(
    dtype: gl.constexpr, chunks: gl.tensor, QUERIES: gl.constexpr, C: gl.constexpr
) -> Pipeline:
    weights = gl.allocate_shared_memory(gl.float32, [C.stages * _WEIGHTS, 64], VECTOR)
    return Pipeline(_new_tiles(dtype, QUERIES, C), weights, _new_barriers(QUERIES, C), chunks)


@jit
def weight(weights, i: gl.tensor, ROW: gl.constexpr):
    stage = gl.cast(i, gl.uint32) % (weights.shape[0] // _WEIGHTS)
    return weights.index(stage.to(gl.int32) * _WEIGHTS + ROW)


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
def chunk_at(i: gl.tensor, chunks: gl.tensor, REVERSE: gl.constexpr) -> gl.tensor:
    return chunks - 1 - i if REVERSE else i


@jit
def value_tile(tiles: Tiles, i: gl.tensor, CARRIER: gl.constexpr, C: gl.constexpr):
    return mbarriers.stage_of(tiles.value_tiles, i * C.carriers + CARRIER)


@jit
def _load_rows(pipeline: Pipeline, source, ring, i: gl.tensor, REVERSE: gl.constexpr) -> None:
    """The q or k of iteration i, if the segment is that long."""
    if i < pipeline.chunks:
        mbarrier = mbarriers.expect_bytes(pipeline.barriers.keys_full, i, 16384)
        coordinates = [64 * chunk_at(i, pipeline.chunks, REVERSE), 0]
        tma_load(source, coordinates, mbarrier, mbarriers.stage_of(ring, i))


@jit
def load_keys(
    pipeline: Pipeline,
    k: Strided,
    span: Span,
    key_head: gl.tensor,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A TMA warp. A descriptor takes over a microsecond to build, so q is left to the other."""
    keys = describe_span(k, span, key_head, 128)
    for i in range(pipeline.chunks):
        mbarriers.wait(pipeline.barriers.begun, i + 1 - C.stages)
        _load_rows(pipeline, keys, pipeline.tiles.keys, i, REVERSE)


class Route(NamedTuple):
    """Where a CTA's tiles lie in the tensors."""

    span: Span
    column: gl.tensor  # the first carrier's first value channel
    head: gl.tensor
    result_head: gl.tensor
    first_state: gl.tensor  # its index among the kept states


@jit
def _load_values(
    pipeline: Pipeline, source, route: Route, i: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr
) -> None:
    if i < pipeline.chunks:
        row = 64 * chunk_at(i, pipeline.chunks, REVERSE)
        mbarrier = mbarriers.expect_bytes(pipeline.barriers.values_full, i, 8192 * C.carriers)
        for carrier in gl.static_range(C.carriers):
            tile = value_tile(pipeline.tiles, i, carrier, C)
            tma_load(source, [row, route.column + 64 * carrier], mbarrier, tile)


@jit
def load_and_store(
    pipeline: Pipeline,
    q: Strided,
    values: Strided,
    out: Strided,
    states,
    route: Route,
    QUERIES: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A TMA warp. The values are v or dO, and the results are the outputs, the errors or dv."""
    tiles, _, barriers, chunks = pipeline
    if QUERIES:
        queries = describe_span(q, route.span, route.head // C.group, 128)
        for early in gl.static_range(C.stages - 1):
            _load_rows(pipeline, queries, tiles.queries, gl.to_tensor(early), REVERSE)
    source = describe_span(values, route.span, route.head, 64)
    for early in gl.static_range(C.value_stages - 1):
        _load_values(pipeline, source, route, gl.to_tensor(early), REVERSE, C)
    results = source if C.maps else describe_span(out, route.span, route.result_head, 64)
    if C.stores_states:
        kept = describe_rows(states + route.first_state * (128 * 128), 128, 128 * chunks, 128)
    for i in range(chunks + 1):
        mbarriers.wait(barriers.begun, i)
        if QUERIES:
            _load_rows(pipeline, queries, tiles.queries, i + (C.stages - 1), REVERSE)
        fence_async_shared()
        for carrier in gl.static_range(C.carriers):
            column = route.column + 64 * carrier
            if not C.maps:
                if i > 0:
                    coordinates = [64 * chunk_at(i - 1, chunks, REVERSE), column]
                    tma_store(results, coordinates, value_tile(tiles, i - 1, carrier, C))
            if C.stores_states:
                if i < chunks:
                    row = 128 * chunk_at(i, chunks, REVERSE) + column
                    tma_store(kept, [row, 0], tiles.states.index(carrier))
        tma.store_wait(0)
        if C.stores_states:
            mbarriers.arrive(barriers.states_empty, i)
        _load_values(pipeline, source, route, i + (C.value_stages - 1), REVERSE, C)


_PAIRS = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # two tokens to a thread


@jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@jit
def _store_reach(weights, i: gl.tensor, total: gl.tensor, writer: gl.tensor) -> None:
    """The solver's factors. Between blocks, the decay factors around the reader's anchor."""
    token = gl.arange(0, 64, _PAIRS)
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
    factors,
    sequences: Sequences,
    span: Span,
    head: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp, for every other chunk: its loads and shuffles take longer than a carrier does.

    In a scan that runs backwards it also leaves the `factors` for the gradients kernel.
    """
    _, weights, barriers, chunks = pipeline
    token = gl.arange(0, 64, _PAIRS)
    for i in range(FIRST, chunks, 2):
        chunk = chunk_at(i, chunks, REVERSE)
        rows = 64 * chunk + token
        present = rows < span.length
        gate = load_scalars(gates.g, span, head, rows, present)
        beta = load_scalars(gates.beta, span, head, rows, present)
        query_norm, key_norm = 1.0, 1.0
        if C.normalize:
            address = norms_at(norms, sequences, span, head // C.group, C) + 2 * rows
            query_norm, key_norm = (
                gl.load(address, present, 0.0),
                gl.load(address + 1, present, 0.0),
            )
        gate, beta = (
            activate_gate(gates, gate, head, present)[0],
            activate_beta(beta, C.beta_ceiling)[0],
        )
        total = gl.associative_scan(base_2_gate(gate), 0, _add)
        last = gl.gather(total, gl.full([64], 63, gl.int32, _PAIRS), 0)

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

        if REVERSE and not C.maps:
            index = workspace_index(sequences, head, span.entry + chunk)
            kept = Vectors(factors + index * (C.factors * 64), token)
            store_row(kept, GATE_COARSE, total)
            store_row(kept, BETA, beta)
            if C.normalize:
                store_row(kept, KEY_NORM, key_norm)
                store_row(kept, QUERY_NORM, query_norm)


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
    FIRST: gl.constexpr,
    QUERIES: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A warpgroup. It writes the inverse B and, with `QUERIES`, the scores P."""
    tiles, weights, barriers, chunks = pipeline
    for i in range(FIRST, chunks, C.solvers):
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
            mbarriers.stage_of(tiles.queries, i) if QUERIES else key, transposed(key)
        )
        reach = pinned(_reach(factors))
        if QUERIES:
            scores = pinned((wgmma.finish(started) * reach * query_factor).to(key.dtype))
            started = wgmma.start(key, transposed(key))
            if C.solvers == 1:  # two have the registers to hold the scores, and less time to wait
                mbarriers.wait(barriers.begun, i + 1 - C.solutions)
                mbarriers.stage_of(tiles.scores, i).store(scores)
        system = pinned((wgmma.finish(started) * reach * key_factor).to(gl.float16))

        invert_blocks(system, scratch)
        if C.solvers == 2 or not QUERIES:
            mbarriers.wait(barriers.begun, i + 1 - C.solutions)
            if QUERIES:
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
    if C.stores_states:
        mbarriers.wait(barriers.states_empty, i - 1)
        tiles.states.index(CARRIER).store(rounded)
    mbarriers.arrive(barriers.begun, i)
    return carry, left, started


@jit
def _in_fp16(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """`x` as an operand for the inverse, and the factors that restore the product's rows."""
    down, up = fp16_scales(gl.sum(magnitude(x), 1))  # sums issue twice as fast as maxima
    return operand(x * down[:, None], gl.float16, SQUARE), up[:, None]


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

    It returns the last state, and its results are outputs or, in a backward pass, errors. This is
    the kernel's serial path, so wgmmas run beside arithmetic that does not need them. A read of
    shared memory waits for the wgmmas before it, so reads come well ahead of their use.
    """
    tiles, weights, barriers, _ = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    OUTPUTS: gl.constexpr = not (C.backward or C.maps)
    for i in range(first, end):
        tile = transposed(value_tile(tiles, i, CARRIER, C))
        mbarriers.wait(barriers.solution_full, i)
        if OUTPUTS:  # each order of the reads and the wgmma is the quicker one in its case
            carry, rounded, read = _meet_keys(state, pipeline, i, CARRIER, C)
        mbarriers.wait(barriers.values_full, i)
        value, read_key = tile.load(SQUARE), by_column(weights, i, READ_KEY)
        if not OUTPUTS:
            carry, rounded, read = _meet_keys(state, pipeline, i, CARRIER, C)
        state = times_now(state, carry)
        residual = widened(value) - wgmma.finish(read) * read_key

        if OUTPUTS:
            outputs = wgmma.start(rounded, transposed(mbarriers.stage_of(tiles.queries, i)))
            residual, up = _in_fp16(residual)
            outputs = wgmma.finish(outputs)  # which frees the registers for the weights
            read_query = by_column(weights, i, READ_QUERY)
            write = by_column(weights, i, WRITE)
        else:
            write = by_column(weights, i, WRITE)
            residual, up = _in_fp16(residual)
        errors = wgmma.start(residual, transposed(mbarriers.stage_of(tiles.inverses, i)))
        if OUTPUTS:
            outputs = times_now(outputs, read_query)
        errors = wgmma.finish(errors) * up

        if OUTPUTS:
            scores = transposed(mbarriers.stage_of(tiles.scores, i))
            outputs = wgmma.start_add(operand(errors, dtype, SQUARE), scores, outputs)
        written = operand(pinned((errors * write).to(dtype)), dtype, WIDE)
        results = wgmma.finish(outputs) if OUTPUTS else errors
        advanced = wgmma.start_add(written, mbarriers.stage_of(tiles.keys, i), state)
        if not C.maps:
            tile.store(results.to(dtype))
        state = wgmma.finish(advanced)
    return state


@jit
def carry_gradient(
    d_state: gl.tensor, pipeline: Pipeline, CARRIER: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """A carrier of the state's gradient, which it returns. Its results are dv."""
    tiles, weights, barriers, chunks = pipeline
    dtype: gl.constexpr = tiles.keys.dtype
    for i in range(chunks):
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
        d_errors, up = _in_fp16(d_errors)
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


_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)


@jit
def _carry(
    pipeline: Pipeline,
    given: Strided | None,
    wanted: Strided | None,
    rows: Rows | None,
    checkpoints: Strided | None,
    work: ScanWork,
    CARRIER: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    column = work.column + 64 * CARRIER
    state = first_state(given, rows, work, column, C)
    if REVERSE:
        state = carry_gradient(state, pipeline, CARRIER, C)
    elif checkpoints is None or rows is None:
        state = carry_state(state, pipeline, 0, pipeline.chunks, CARRIER, C)
    else:  # in two runs, so that the loop over chunks needs no registers for the store
        is_kept = (rows.checkpoint >= 0) & (rows.checkpoint < pipeline.chunks)
        first, end = rows.checkpoint * 0, gl.where(is_kept, rows.checkpoint, pipeline.chunks)
        for run in range(1 + is_kept.to(gl.int32)):
            if run == 1:
                store_state(checkpoints, work.segment.sequence, state, work, column, C)
            state = carry_state(state, pipeline, first, end, CARRIER, C)
            first, end = end, pipeline.chunks
    mbarriers.arrive(pipeline.barriers.begun, pipeline.chunks)
    keep_last_state(state, wanted, rows, work, column, C)


@jit
def _carry_or_solve(
    pipeline: Pipeline,
    scratch: Scratch,
    scale: gl.tensor,
    given: Strided | None,
    wanted: Strided | None,
    rows: Rows | None,
    checkpoints: Strided | None,
    work: ScanWork,
    QUERIES: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A wide CTA's second carrier, or a narrow one's second solver."""
    if C.carriers == 2:
        _carry(pipeline, given, wanted, rows, checkpoints, work, 1, REVERSE, C)
    else:
        solve(pipeline, scratch, scale, 1, QUERIES, C)


@jit
def run_roles(
    q: Strided,
    k: Strided,
    values: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    scale: gl.tensor,
    work: ScanWork,
    given: Strided | None,
    wanted: Strided | None,
    out: Strided,
    states,
    factors,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
    rows: Rows | None = None,
    checkpoints: Strided | None = None,
) -> None:
    """From the state `given` to the one `wanted`. In reverse, the values are dO and `out` is dv."""
    QUERIES: gl.constexpr = REVERSE or not (C.backward or C.maps)
    span, head = segment_span(sequences, work.segment, REVERSE, C), head_of(work)
    first_kept = workspace_index(sequences, work.member, span.entry)
    result_head = work.member // 2 if C.backward and not REVERSE else head
    route = Route(span, work.column, head, result_head, first_kept)
    pipeline = new_pipeline(work.maps.dtype.element_ty, gl.cdiv(span.length, 64), QUERIES, C)
    scratch = new_scratch()
    second = new_scratch() if C.solvers == 2 else scratch
    fence_async_shared()
    gl.warp_specialize(
        [
            (_carry, (pipeline, given, wanted, rows, checkpoints, work, _FIRST, REVERSE, C)),
            (_carry_or_solve, (pipeline, second, scale, given, wanted, rows, checkpoints, work,
                               QUERIES, REVERSE, C)),
            (solve, (pipeline, scratch, scale, _FIRST, QUERIES, C)),
            (load_keys, (pipeline, k, span, head // C.group, REVERSE, C)),
            (weigh, (pipeline, gates, norms, factors, sequences, span, head, scale,
                     _FIRST, REVERSE, C)),
            (weigh, (pipeline, gates, norms, factors, sequences, span, head, scale,
                     _SECOND, REVERSE, C)),
            (load_and_store, (pipeline, q, values, out, states, route, QUERIES, REVERSE, C)),
        ],
        [4, 4, 1, 1, 1, 1],
        C.role_registers,
    )  # fmt: skip
