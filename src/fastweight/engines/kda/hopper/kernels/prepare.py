"""The part of each chunk that does not depend on the state, by one warpgroup.

Going up the levels of halving, the rows gain their decays in place, and end as the scans' readers
and writers.
"""

from typing import NamedTuple

import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    WEIGHTS,
    WRITE,
    Vectors,
    open_prepared,
    store_vector,
)
from fastweight.engines.kda.hopper.kernels.gates import activated, load_bias
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    BETA_SLOPE,
    FEEDS_STATE,
    KEY_NORM,
    QUERY_NORM,
)
from fastweight.runtime.constants import NORM_EPSILON
from fastweight.tiles.decay import exp
from fastweight.tiles.gates import Gates, load_beta
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.ascent import (
    BLOCK_EACH,
    PLAIN,
    by_channel,
    store_operand,
    store_rows,
    straddles,
)
from fastweight.tiles.hopper.instructions import add_where, pinned, widened
from fastweight.tiles.hopper.inverse import invert_blocks, join_blocks, new_scratch
from fastweight.tiles.hopper.names import (
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    jit,
    role_barrier,
)
from fastweight.tiles.hopper.runs import LEVELS, halve
from fastweight.tiles.hopper.squares import (
    BY_ROWS,
    apart,
    by_token,
    locate,
    shared_vector,
    store_square,
    token_index,
)
from fastweight.tiles.hopper.wgmma import SQUARE, TILE, Shared, transposed
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided, row_address
from fastweight.tiles.workspaces import workspace_index, workspace_row

_ROW_EACH = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_EPSILON = gl.constexpr(NORM_EPSILON)


class _Vectors(NamedTuple):
    """In shared memory, with a number for each token."""

    query_norm: Shared  # with the scale
    key_norm: Shared
    own: Shared  # what a query reads of its own token
    beta: Shared


@jit
def _fetch(x: Strided, span: Span, head: gl.tensor):
    """Start a group of copies, of the two halves of its channels."""
    halves = gl.allocate_shared_memory(x.data.dtype.element_ty, [2, 64, 64], PLAIN)
    for half in gl.static_range(2):
        cells, exists = locate(x, span, head, 64 * half, token_index(x))
        async_load(halves.index(half), cells, exists)
    async_copy.commit_group()
    return halves


@jit
def _weigh_tokens(
    queries,
    keys,
    gates: Gates,
    span: Span,
    head: gl.tensor,
    weights,
    kept,
    keep: gl.tensor,
    scale: gl.tensor,
    C: gl.constexpr,
) -> _Vectors:
    """It also fills the chunk's `weights`, and if asked its `kept` vectors."""
    token = gl.arange(0, 64, gl.SliceLayout(1, _ROW_EACH))
    beta, slope = load_beta(gates, span, head, token, C.beta_ceiling)
    async_copy.wait_group(1)
    role_barrier()
    query, key = widened(queries.index(0).load(_ROW_EACH)), widened(keys.index(0).load(_ROW_EACH))
    far_query = widened(queries.index(1).load(_ROW_EACH))
    far_key = widened(keys.index(1).load(_ROW_EACH))
    own = gl.sum(query * key + far_query * far_key, 1)
    query_norm, key_norm = gl.zeros_like(own) + scale, gl.zeros_like(own) + 1
    if C.normalize:
        query_norm *= gl.rsqrt(gl.sum(query * query + far_query * far_query, 1) + _EPSILON)
        key_norm = gl.rsqrt(gl.sum(key * key + far_key * far_key, 1) + _EPSILON)
    store_vector(Vectors(weights, token, span.length), WRITE, beta)
    if keep != 0:
        vectors = Vectors(kept, token, span.length)
        store_vector(vectors, QUERY_NORM, query_norm)
        store_vector(vectors, KEY_NORM, key_norm)
        store_vector(vectors, BETA, beta)
        store_vector(vectors, BETA_SLOPE, gl.zeros_like(beta) + slope)
    own *= query_norm * key_norm
    return _Vectors(
        shared_vector(query_norm),
        shared_vector(key_norm),
        shared_vector(own),
        shared_vector(beta),
    )


@jit
def _store_rows(
    x: Strided, span: Span, head: gl.tensor, column: gl.tensor, tile: gl.tensor, C: gl.constexpr
) -> None:
    """`x` is contiguous."""
    origin = row_address(x, span.batch, span.start, head) + column
    store_rows(origin, C.value_heads * 128, tile, span)


@jit
def _solve(pairs: gl.tensor, beta, prepared, row: gl.tensor, span: Span) -> None:
    """Store the scores and the inverse."""
    is_keys_pair = wgmma.on_or_below(1)
    scores = gl.where(is_keys_pair, 0.0, pairs * beta.load(gl.SliceLayout(1, SQUARE))[:, None])
    store_square(
        prepared.scores, row, span, scores.to(prepared.scores.dtype.element_ty).permute(1, 0)
    )
    system = gl.where(is_keys_pair, pairs * -by_token(beta, pairs), 0.0).to(gl.float16)
    scratch, inverse = new_scratch(), gl.allocate_shared_memory(gl.float16, [64, 64], TILE)
    invert_blocks(system, scratch)
    join_blocks(system, scratch, inverse)
    store_square(prepared.inverse, row, span, inverse.load(BY_ROWS))


@jit(do_not_specialize=["keep_pairs"])
def prepare_runs(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    sequences: Sequences,
    query_readers: Strided,
    key_readers: Strided,
    writers: Strided,
    carries,
    workspace,
    vectors,
    kept_pairs,
    keep_pairs: int,
    scale: float,
    C: gl.constexpr,
) -> None:
    """One CTA per place and value head, with the results of `prepare_channels`."""
    place, head = gl.program_id(0) // C.value_heads, gl.program_id(0) % C.value_heads
    for lap in tl.range(count_laps(sequences, place, 64), disable_licm=True):
        span = lap_chunk(sequences, place, lap, 64)
        if span.length > 0:
            queries, keys = _fetch(q, span, head // C.group), _fetch(k, span, head // C.group)
            stored = _fetch(g, span, head)
            channels = gl.arange(0, 64, gl.SliceLayout(0, BLOCK_EACH))
            bias, far_bias = load_bias(gates, head, channels), load_bias(gates, head, 64 + channels)
            index = workspace_index(sequences, head, span.entry)
            row = workspace_row(sequences, head, span)
            prepared = open_prepared(workspace, sequences, C)
            weights = prepared.weights + row * WEIGHTS
            kept = vectors + row * (FEEDS_STATE + C.slices)
            of_tokens = _weigh_tokens(
                queries, keys, gates, span, head, weights, kept, keep_pairs, scale, C
            )
            async_copy.wait_group(0)
            role_barrier()

            tiles = ()  # two stages of two operands
            for _ in gl.static_range(4):
                tiles += (gl.allocate_shared_memory(q.data.dtype.element_ty, [64, 64], TILE),)
            pairs = pinned(gl.zeros([64, 64], gl.float32, SQUARE))
            for half in range(2):
                column = 64 * half
                gate = by_channel(stored.index(half))
                LAYOUT: gl.constexpr = gl.SliceLayout(1, gate.type.layout)
                gate = activated(gate, gates, span, head, gl.convert_layout(bias, LAYOUT))[0]
                bias = far_bias
                # A product of weak decays would round alike in every chunk.
                carry = exp(gl.sum(gate, 1))
                gl.store(carries + index * 128 + column + gl.arange(0, 64, LAYOUT), carry)
                decays = exp(gate)
                query, key = by_channel(queries.index(half)), by_channel(keys.index(half))
                writer = key * by_token(of_tokens.key_norm, key)
                reader = writer * decays
                querier = query * by_token(of_tokens.query_norm, query) * decays
                started = ()
                for n in gl.static_range(LEVELS):
                    level, decays = halve(decays, writer, n)
                    of_keys, both = tiles[n % 2 * 2], tiles[n % 2 * 2 + 1]
                    store_operand(of_keys, gl.where(level.is_reader, reader, writer))
                    store_operand(both, gl.where(level.is_reader, querier, writer))
                    if n > 0:
                        pairs = add_where(straddles(n - 1), pairs, wgmma.finish(started[n - 1]))
                    fence_async_shared()
                    role_barrier()
                    started += (wgmma.start(transposed(of_keys), both),)
                    querier, reader = querier * level.before, reader * level.before
                    writer *= level.after
                _store_rows(query_readers, span, head, column, querier, C)
                _store_rows(key_readers, span, head, column, reader * -1.0, C)
                _store_rows(writers, span, head, column, writer, C)
                pairs = add_where(straddles(LEVELS - 1), pairs, wgmma.finish(started[LEVELS - 1]))

            role_barrier()  # other warps may still read tiles whose memory the stores take
            own = of_tokens.own.load(gl.SliceLayout(1, SQUARE))[:, None]
            pairs = gl.where(apart()[0] == apart()[1], own, pairs)
            if keep_pairs != 0:
                store_square(kept_pairs, row, span, pairs)
            _solve(pairs, of_tokens.beta, prepared, row, span)
            role_barrier()  # or the next lap's copies
