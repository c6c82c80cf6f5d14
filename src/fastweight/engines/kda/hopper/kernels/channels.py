"""The gradients of q, k and g: `prepare_runs` in reverse, down the levels of halving.

A gate's gradient sums the paths that cross its runs.
"""

from typing import NamedTuple

import triton.language as tl

from fastweight.engines.delta.kernels.workspace import Vectors, load_vector, store_vector
from fastweight.engines.kda.hopper.kernels.gates import activated, load_bias
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    D_OWN,
    FEEDS_STATE,
    KEY_NORM,
    QUERY_NORM,
    parameter_shares,
)
from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.decay import exp, is_reset
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.descent import (
    CHANNELS,
    by_channel,
    fetch,
    fetch_state,
    left,
    new_square,
    of_result,
    stage_levels,
    stash,
    store_channels,
    unstash,
)
from fastweight.tiles.hopper.instructions import once, widened
from fastweight.tiles.hopper.names import (
    async_copy,
    fence_async_shared,
    gl,
    jit,
    role_barrier,
    warpgroup_mma_wait,
)
from fastweight.tiles.hopper.runs import (
    LEVELS,
    crossings,
    doubled,
    halve,
    partners,
    spread,
    within_runs,
)
from fastweight.tiles.hopper.squares import (
    apart,
    by_token,
    locate,
    shared_vector,
    square_at,
    token_index,
)
from fastweight.tiles.hopper.wgmma import SQUARE, Shared, transposed
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import ChunkStates, state_index, workspace_row

_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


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
def _store_feeds(vectors: Vectors, column: gl.tensor, feeds: gl.tensor) -> None:
    """A vector for each warp's channels."""
    sums = gl.sum(feeds.reshape(4, 16, 64), 1)
    rows = gl.arange(0, 4, gl.SliceLayout(1, sums.type.layout))[:, None] + column // 16
    tokens = gl.arange(0, 64, gl.SliceLayout(0, sums.type.layout))[None, :]
    store_vector(Vectors(vectors.origin, tokens, vectors.length), FEEDS_STATE + rows, sums)


@jit
def _descend(d: _Gradients, inputs: _Inputs, tile, LEVEL: gl.constexpr) -> _Gradients:
    """From the gradients of the next level's rows to those of this one's."""
    decays = unstash(inputs.decays)
    table, since, until = within_runs(decays, LEVEL)
    since *= decays
    level = halve(table, since, LEVEL)[0]
    is_reader = level.is_reader
    queries = by_channel(inputs.query) * since
    keys = by_channel(inputs.key) * gl.where(is_reader, since, until)
    d_querier, d_reader = d.querier * level.before, d.reader * level.before
    d_writer = d.writer * level.after
    paths = gl.where(is_reader, d_querier * queries + d_reader * keys, d_writer * keys)
    d_gate = d.gate + spread(crossings(paths, LEVEL), d.gate)
    both = gl.where(is_reader, queries, keys)
    if LEVEL == 0:  # a token has one partner, in its own thread
        weights = by_token(tile, keys)
        d_keys, d_both = partners(both, 0) * weights, partners(keys * weights, 0)
    else:
        both, keys = left(both, tile.dtype), left(keys, tile.dtype)
        d_keys = wgmma.start(both, transposed(tile))
        d_keys, d_both = wgmma.finish_both(d_keys, wgmma.start(keys, tile))
        d_keys, d_both = of_result(d_keys), of_result(d_both)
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
    states: ChunkStates,
    d_states: ChunkStates,
    query_shares: Strided,
    key_shares: Strided,
    dg: Strided,
    d_parameters,
    C: gl.constexpr,
) -> None:
    """One CTA per place, value head and 64 channels. It goes on from `pair_gradients`."""
    pair, column = gl.program_id(0) // 2, gl.program_id(0) % 2 * 64
    place, head = pair // C.value_heads, pair % C.value_heads
    dtype: gl.constexpr = q.data.dtype.element_ty
    for lap in tl.range(count_laps(sequences, place, 64), disable_licm=True):
        span = lap_chunk(sequences, place, lap, 64)
        if span.length > 0:
            index = state_index(states, sequences, head, span, False, 64)
            d_index = state_index(d_states, sequences, head, span, True, 64)
            state, d_state = states.data + index * 128 * 128, d_states.data + d_index * 128 * 128
            halves = ()
            for row in gl.static_range(0, 128, 64):
                corner = row * 128 + column
                halves += (
                    (
                        fetch_state(new_square(dtype), state + corner, 128),
                        fetch_state(new_square(dtype), d_state + corner, 128),
                        fetch(new_square(dtype), d_out, span, head, row),
                        fetch(new_square(dtype), dv, span, head, row),
                        fetch(new_square(dtype), errors, span, head, row),
                    ),
                )
                async_copy.commit_group()
            query = fetch(new_square(dtype), q, span, head // C.group, column)
            key = fetch(new_square(dtype), k, span, head // C.group, column)
            async_copy.commit_group()
            top, token = workspace_row(sequences, head, span), gl.arange(0, 64, _TOKENS)
            cells, exists = locate(g, span, head, column, token_index(g))
            stored = gl.load(cells, exists, 0.0)
            cells, exists = square_at(d_pairs, top, span)
            square = gl.load(cells, exists, 0.0)
            channels = column + gl.arange(0, 64, gl.SliceLayout(1, CHANNELS))
            bias = load_bias(gates, head, channels)
            kept = Vectors(vectors + top * (FEEDS_STATE + C.slices), token, span.length)
            beta, d_own = load_vector(kept, BETA), load_vector(kept, D_OWN)
            beside = d_pairs + top * 64 + (token * 64 + (token ^ 1))
            d_next = gl.load(beside, token < span.length, 0.0)
            query_norm, key_norm = load_vector(kept, QUERY_NORM), load_vector(kept, KEY_NORM)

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

            stored = gl.convert_layout(stored.permute(1, 0), CHANNELS)
            tiles = (shared_vector(d_next.to(gl.float32)),)
            square = square.reshape(4, 8, 2, 4, 8, 2).permute(1, 0, 2, 4, 3, 5).reshape(64, 64)
            tiles += stage_levels(gl.convert_layout(square, SQUARE))
            betas, d_owns = shared_vector(beta), shared_vector(d_own)
            query_norms, key_norms = shared_vector(query_norm), shared_vector(key_norm)
            gate, slope, by_rate = activated(stored, gates, span, head, bias)
            decays = exp(gate)
            inputs = _Inputs(query, key, stash(decays))
            if d_parameters is not None:
                slopes = stash(slope)
                by_rates = stash(gl.where(is_reset(gate), 0.0, by_rate).to(gl.bfloat16))
            fence_async_shared()
            role_barrier()

            carries, _, until = within_runs(decays, LEVELS)
            key_norms = by_token(key_norms, decays)
            d_writer = of_result(d_writer) * key_norms
            _store_feeds(kept, column, d_writer * by_channel(key) * until)
            d = _Gradients(
                of_result(d_querier) * by_token(query_norms, decays),
                of_result(d_reader) * -key_norms,
                d_writer * by_token(betas, decays),
                gl.convert_layout(overlap[:, None].broadcast_to(64, 4), carries.type.layout)
                * carries,
            )
            for n in gl.static_range(LEVELS - 1, -1, -1):
                if n < BLOCK_LEVELS:
                    d = _Gradients(d.querier, d.reader, d.writer, doubled(d.gate))
                for _ in range(once()):
                    d = _descend(d, inputs, tiles[n], n)

            decays, own = unstash(inputs.decays), by_token(d_owns, stored)
            query, key = by_channel(query), by_channel(key)
            d_querier, d_reader = d.querier * decays, d.reader * decays
            d_gate = spread(d.gate, stored) + d_querier * query + d_reader * key
            role_barrier()  # other warps may still read tiles whose memory the stores take
            store_channels(query_shares, span, head, column, d_querier + own * key)
            store_channels(key_shares, span, head, column, d_reader + d.writer + own * query)
            if d_parameters is not None:
                cells = parameter_shares(d_parameters, 2, C) + channels
                gl.atomic_add(cells, gl.sum(d_gate * widened(unstash(by_rates)), 1), sem="relaxed")
                d_gate *= unstash(slopes)
                gl.atomic_add(cells + 128, gl.sum(d_gate, 1), sem="relaxed")
            store_channels(dg, span, head, column, d_gate)
