"""The gradients of q, k and g: `prepare_runs` in reverse, down the levels of halving.

A thread holds two channels of a block of tokens. That is a wgmma's layout for another order of the
tokens, so no tile leaves its threads. A gate's gradient sums the paths that cross its runs.
"""

from typing import NamedTuple

from fastweight.engines.kda.hopper.kernels.runs import (
    LEVELS,
    crossings,
    doubled,
    halve,
    partners,
    spread,
    within_runs,
)
from fastweight.engines.kda.hopper.kernels.tiles import (
    BY_ROWS,
    activated,
    apart,
    by_token,
    load_bias,
    locate,
    shared_vector,
    square_at,
    token_index,
)
from fastweight.engines.kda.kernels.blocks import BLOCK_LEVELS
from fastweight.engines.kda.kernels.workspace import BETA, D_OWN, FEEDS_STATE, KEY_NORM, QUERY_NORM
from fastweight.tiles.decay import exp, is_reset
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.instructions import once, pinned, select_pairs, widened
from fastweight.tiles.hopper.names import (
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    jit,
    role_barrier,
    warpgroup_mma_wait,
)
from fastweight.tiles.hopper.wgmma import SQUARE, TILE, Shared, operand, transposed
from fastweight.tiles.sequences import Sequences, Span, chunk_span, workspace_index
from fastweight.tiles.strided import Strided

_CHANNELS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [0, 8]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)
_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


class _Gradients(NamedTuple):
    """Of the rows as a level has decayed them, and a table of those of its runs' gates."""

    querier: gl.tensor
    reader: gl.tensor
    writer: gl.tensor
    gate: gl.tensor


class _Inputs(NamedTuple):
    """They wait in shared memory, and each level reads them again."""

    query: Shared
    key: Shared
    decays: Shared


@jit
def _stash(x: gl.tensor):
    """Each thread's registers in shared memory, 16 bytes at a time."""
    WIDTH: gl.constexpr = 128 // x.dtype.primitive_bitwidth
    stash = gl.allocate_shared_memory(x.dtype, [32 // WIDTH, 128, WIDTH], _PLAIN)
    by_thread = x.reshape(4, 2, 8, 4, 16).permute(0, 2, 3, 1, 4)
    stash.store(by_thread.reshape(128, 32 // WIDTH, WIDTH).permute(1, 0, 2))
    return stash


@jit
def _unstash(stash) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, stash.shape[2]], [1, 32, 1], [1, 4, 1], [2, 1, 0]
    )
    x = stash.load(LAYOUT).permute(1, 0, 2).reshape(4, 8, 4, 2, 16).permute(0, 3, 1, 2, 4)
    return gl.convert_layout(x.reshape(64, 64), _CHANNELS, assert_trivial=True)


@jit
def _left(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return operand(x.reshape(64, 4, 8, 2).permute(0, 2, 1, 3).reshape(64, 64), dtype, SQUARE)


@jit
def _of_result(x: gl.tensor) -> gl.tensor:
    x = x.reshape(64, 8, 4, 2).permute(0, 2, 1, 3).reshape(64, 64)
    return gl.convert_layout(x, _CHANNELS, assert_trivial=True)


@jit
def _token_at(position: gl.tensor) -> gl.tensor:
    """In the order of `_left`."""
    return (position & 6) << 3 | position >> 2 & 14 | position & 1


@jit
def _fetch(x: Strided, span: Span, head: gl.tensor, column: gl.tensor):
    """Start to copy 64 channels, with their tokens in that order."""
    tile = gl.allocate_shared_memory(x.data.dtype.element_ty, [64, 64], TILE)
    cells, exists = locate(x, span, head, column, _token_at(token_index(x)))
    async_load(tile, cells, exists)
    return tile


@jit
def _fetch_state(states, index: gl.tensor, row: gl.tensor, column: gl.tensor):
    tile = gl.allocate_shared_memory(states.dtype.element_ty, [64, 64], TILE)
    rows = gl.arange(0, 64, gl.SliceLayout(1, BY_ROWS))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, BY_ROWS))[None, :]
    async_load(tile, states + (index * 128 + row) * 128 + column + (rows * 128 + columns))
    return tile


@jit
def _by_channel(tile) -> gl.tensor:
    return widened(_of_result(transposed(tile).load(SQUARE)))


@jit
def _store(x: Strided, span: Span, head: gl.tensor, column: gl.tensor, tile: gl.tensor) -> None:
    cells, exists = locate(x, span, head, column, pinned(token_index(x)))
    LAYOUT: gl.constexpr = cells.type.layout
    rows = tile.to(x.data.dtype.element_ty).permute(1, 0)
    gl.store(cells, gl.convert_layout(rows, LAYOUT), exists)


@jit
def _add_products(totals: gl.tuple, tiles: gl.tuple) -> gl.tuple:
    """What the states give to queries, readers and writers, and to each other."""
    state, d_state, d_result, d_value, error = tiles
    return (
        wgmma.start_add(transposed(state), transposed(d_result), totals[0]),
        wgmma.start_add(transposed(state), transposed(d_value), totals[1]),
        wgmma.start_add(transposed(d_state), transposed(error), totals[2]),
        wgmma.start_add(transposed(state), d_state, totals[3]),
    )


@jit
def _stage_levels(square: gl.tensor) -> gl.tuple:
    """From level 1 on, each one's part of the pairs' gradient, with its tokens in that order."""
    square = square.reshape(4, 8, 2, 4, 8, 2).permute(1, 0, 2, 4, 3, 5).reshape(64, 64)
    square = gl.convert_layout(square, SQUARE)
    of_thread, of_register = apart()
    of_thread, of_register, tiles = _token_at(of_thread), _token_at(of_register), ()
    for n in gl.static_range(1, LEVELS):
        is_valid = of_thread >> n == of_register >> n ^ 1
        tiles += (gl.allocate_shared_memory(square.dtype, [64, 64], TILE),)
        tiles[n - 1].store(select_pairs(is_valid, square, gl.zeros_like(square)))
    return tiles


@jit
def _store_feeds(vectors, column: gl.tensor, feeds: gl.tensor) -> None:
    """A row for each warp's channels."""
    sums = gl.sum(feeds.reshape(4, 16, 64), 1)
    rows = gl.arange(0, 4, gl.SliceLayout(1, sums.type.layout))[:, None] + column // 16
    tokens = gl.arange(0, 64, gl.SliceLayout(0, sums.type.layout))[None, :]
    gl.store(vectors + (FEEDS_STATE + rows) * 64 + tokens, sums)


@jit
def _descend(d: _Gradients, inputs: _Inputs, tile, LEVEL: gl.constexpr) -> _Gradients:
    """From the gradients of the next level's rows to those of this one's."""
    table, since, until = within_runs(_unstash(inputs.decays), LEVEL)
    level = halve(table, since, LEVEL)[0]
    is_reader = level.is_reader
    queries = _by_channel(inputs.query) * since
    keys = _by_channel(inputs.key) * gl.where(is_reader, since, until)
    d_querier, d_reader = d.querier * level.before, d.reader * level.before
    d_writer = d.writer * level.after
    paths = gl.where(is_reader, d_querier * queries + d_reader * keys, d_writer * keys)
    d_gate = d.gate + spread(crossings(paths, LEVEL), d.gate)
    both = gl.where(is_reader, queries, keys)
    if LEVEL == 0:  # a token has one partner, in its own thread
        weights = by_token(tile, keys)
        d_keys, d_both = partners(both, 0) * weights, partners(keys * weights, 0)
    else:
        both, keys = _left(both, tile.dtype), _left(keys, tile.dtype)
        d_keys = wgmma.start(both, transposed(tile))
        d_keys, d_both = wgmma.finish_both(d_keys, wgmma.start(keys, tile))
        d_keys, d_both = _of_result(d_keys), _of_result(d_both)
    return _Gradients(
        gl.where(is_reader, d_querier + d_both, d_querier),
        gl.where(is_reader, d_reader + d_keys, d_reader),
        gl.where(is_reader, d_writer, d_writer + d_keys + d_both),
        d_gate,
    )


@jit
def run_gradients(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    sequences: Sequences,
    vectors,
    d_pairs,
    d_out: Strided,
    errors: Strided,
    dv: Strided,
    states,
    d_states,
    query_shares: Strided,
    key_shares: Strided,
    dg: Strided,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One CTA per entry, value head and 64 channels. It goes on from `pair_gradients`."""
    pair, column = gl.program_id(0) // 2, gl.program_id(0) % 2 * 64
    head = pair % C.value_heads
    span = chunk_span(sequences, pair // C.value_heads, 64)
    if span.length == 0:
        return
    index = workspace_index(sequences, head, span.entry)
    vectors += index * ((FEEDS_STATE + C.slices) * 64)
    halves = ()
    for row in gl.static_range(0, 128, 64):
        halves += (
            (
                _fetch_state(states, index, row, column),
                _fetch_state(d_states, index, row, column),
                _fetch(d_out, span, head, row),
                _fetch(dv, span, head, row),
                _fetch(errors, span, head, row),
            ),
        )
        async_copy.commit_group()
    query, key = _fetch(q, span, head // C.group, column), _fetch(k, span, head // C.group, column)
    async_copy.commit_group()
    cells, exists = locate(g, span, head, column, token_index(g))
    stored, square = gl.load(cells, exists, 0.0), gl.load(square_at(d_pairs, index, BY_ROWS))
    channels = column + gl.arange(0, 64, gl.SliceLayout(1, _CHANNELS))
    token, bias = gl.arange(0, 64, _TOKENS), load_bias(gates, head, channels)
    beta, d_own = gl.load(vectors + BETA * 64 + token), gl.load(vectors + D_OWN * 64 + token)
    d_next = gl.load(d_pairs + index * 4096 + (token * 64 + (token ^ 1)))
    query_norm = gl.load(vectors + QUERY_NORM * 64 + token)
    key_norm = gl.load(vectors + KEY_NORM * 64 + token)

    zeros = gl.zeros([64, 64], gl.float32, SQUARE)
    totals = zeros, zeros, zeros, zeros
    for half in gl.static_range(2):
        async_copy.wait_group(2 - half)
        fence_async_shared()
        role_barrier()
        totals = _add_products(totals, halves[half])
    d_querier, d_reader, d_writer, overlaps = warpgroup_mma_wait(0, totals)
    overlap = gl.sum(gl.where(apart()[0] == apart()[1], overlaps, 0.0), 1)
    async_copy.wait_group(0)
    role_barrier()

    stored = gl.convert_layout(stored.permute(1, 0), _CHANNELS)
    tiles = (shared_vector(d_next.to(gl.float32)),) + _stage_levels(square)
    betas, d_owns = shared_vector(beta), shared_vector(d_own)
    query_norms, key_norms = shared_vector(query_norm), shared_vector(key_norm)
    gate, slope, by_rate = activated(stored, gates, span, head, bias)
    decays = exp(gate)
    inputs = _Inputs(query, key, _stash(decays))
    if d_parameters is not None:
        slopes = _stash(slope)
        by_rates = _stash(gl.where(is_reset(gate), 0.0, by_rate).to(gl.bfloat16))
    fence_async_shared()
    role_barrier()

    carries, _, until = within_runs(decays, LEVELS)
    key_norms = by_token(key_norms, decays)
    d_writer = _of_result(d_writer) * key_norms
    _store_feeds(vectors, column, d_writer * _by_channel(key) * until)
    d = _Gradients(
        _of_result(d_querier) * by_token(query_norms, decays),
        _of_result(d_reader) * -key_norms,
        d_writer * by_token(betas, decays),
        gl.convert_layout(overlap[:, None].broadcast_to(64, 4), carries.type.layout) * carries,
    )
    for n in gl.static_range(LEVELS - 1, -1, -1):
        if n < BLOCK_LEVELS:
            d = _Gradients(d.querier, d.reader, d.writer, doubled(d.gate))
        for _ in range(once()):
            d = _descend(d, inputs, tiles[n], n)

    decays, own = _unstash(inputs.decays), by_token(d_owns, stored)
    query, key = _by_channel(query), _by_channel(key)
    d_querier, d_reader = d.querier * decays, d.reader * decays
    d_gate = spread(d.gate, stored) + d_querier * query + d_reader * key
    _store(query_shares, span, head, column, d_querier + own * key)
    _store(key_shares, span, head, column, d_reader + d.writer + own * query)
    if d_parameters is not None:
        cells = d_parameters + index * 256 + channels
        gl.store(cells, gl.sum(d_gate * widened(_unstash(by_rates)), 1))
        d_gate *= _unstash(slopes)
        gl.store(cells + 128, gl.sum(d_gate, 1))
    _store(dg, span, head, column, d_gate)
