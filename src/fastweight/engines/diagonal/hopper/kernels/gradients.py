"""The gradients of all that is as wide as k, down the levels of halving.

A gate's gradient sums the paths that cross its runs. The products are in fp16, with each channel
and the scores' gradient moved to the top of its range.
"""

# mypy takes a tuple that grows in an unrolled loop to stay empty.
# mypy: disable-error-code=misc

from typing import NamedTuple

import triton.language as tl

from fastweight.engines.diagonal.kernels.channels import (
    ChunkWork,
    add_bonus_shares,
    count_works,
    find_work,
)
from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.decay import exp
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.descent import (
    CHANNELS,
    fetch,
    fetch_state,
    left,
    of_result,
    stage_levels,
    stash,
    store_channels,
    token_at,
    unstash,
)
from fastweight.tiles.hopper.instructions import magnitude, once, select_pairs, widened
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
from fastweight.tiles.hopper.squares import apart, by_token, locate, shared_vector, token_index
from fastweight.tiles.hopper.wgmma import (
    SQUARE,
    Shared,
    column_index,
    row_index,
    shared_tiles,
    transposed,
)
from fastweight.tiles.inverse import fp16_scales
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.spare import clear_tokens, first_spare_token
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import ChunkStates, state_index

_LANES = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


class _Gradients(NamedTuple):
    """Of the rows as a level has decayed them, and a table of those of its runs' gates."""

    reader: gl.tensor
    writer: gl.tensor
    gate: gl.tensor


class _Inputs(NamedTuple):
    """They wait in shared memory, and each level reads them again."""

    query: Shared
    key: Shared
    decays: Shared


class _Scales(NamedTuple):
    """For each channel: those of the operands, and those that restore their products."""

    query_down: gl.tensor
    key_down: gl.tensor
    query_up: gl.tensor
    key_up: gl.tensor


@jit
def _fetch_block(
    tiles: gl.tuple,
    block: gl.tensor,
    v: Strided,
    d_out: Strided,
    state,
    d_state,
    work: ChunkWork,
    C: gl.constexpr,
) -> None:
    """Start a group of copies, for 64 value channels."""
    if block < C.value_dim // 64:
        stage, row = block % C.stages, 64 * block
        fetch(tiles[0].index(stage), v, work.span, work.owner, row)
        fetch(tiles[1].index(stage), d_out, work.span, work.head, row)
        fetch_state(tiles[2].index(stage), state + row * C.key_dim, C.key_dim)
        fetch_state(tiles[3].index(stage), d_state + row * C.key_dim, C.key_dim)
    async_copy.commit_group()


@jit
def _load(x: Strided, work: ChunkWork, head: gl.tensor) -> gl.tensor:
    cells, exists = locate(x, work.span, head, work.column, token_index(x))
    return gl.load(cells, exists, 0.0)


@jit
def _by_channel(loaded: gl.tensor) -> gl.tensor:
    return gl.convert_layout(loaded.permute(1, 0), CHANNELS)


@jit
def _beside_diagonal(square: gl.tensor, APART: gl.constexpr):
    """Each row's element in the column `row ^ APART`, as a shared vector in the tokens' order."""
    picked = gl.sum(gl.where(apart()[0] == apart()[1] ^ APART, square, 0.0), 1)
    return shared_vector(picked.reshape(8, 4, 2).permute(1, 0, 2).reshape(64))


@jit
def _symmetric(square: gl.tensor) -> gl.tensor:
    """Of its pairs from level 1 on, with a later token's row and an earlier one's column."""
    rows, columns = row_index(SQUARE)[:, None], column_index(64, SQUARE)[None, :]
    turned = gl.convert_layout(square.permute(1, 0), SQUARE)
    return select_pairs(token_at(rows) >> 1 > token_at(columns) >> 1, square, turned)


@jit
def _descend(
    d: _Gradients, inputs: _Inputs, scales: _Scales, tile, LEVEL: gl.constexpr, C: gl.constexpr
) -> _Gradients:
    """From the gradients of the next level's rows to those of this one's."""
    decays = unstash(inputs.decays)
    table, since, until = within_runs(decays, LEVEL)
    if not C.exclusive:
        since *= decays
    level = halve(table, since, LEVEL)[0]
    is_reader = level.is_reader
    query, key = widened(unstash(inputs.query)), widened(unstash(inputs.key))
    both = gl.where(is_reader, query * since, key * until)
    if LEVEL > 0:
        down = gl.where(is_reader, scales.query_down[:, None], scales.key_down[:, None])
        started = wgmma.start(left(both * down, gl.float16), tile)
    d_reader, d_writer = d.reader * level.before, d.writer * level.after
    paths = gl.where(is_reader, d_reader, d_writer) * both
    d_gate = d.gate + spread(crossings(paths, LEVEL), d.gate)
    if LEVEL == 0:  # a token has one partner, in its own thread
        weights = by_token(tile, both).broadcast_to(64, 64)
        d_both, factor = partners(both, 0), gl.where(is_reader, weights, partners(weights, 0))
    else:
        d_both = of_result(wgmma.finish(started))
        factor = gl.where(is_reader, scales.key_up[:, None], scales.query_up[:, None])
    return _Gradients(
        gl.where(is_reader, d_reader + d_both * factor, d_reader),
        gl.where(is_reader, d_writer, d_writer + d_both * factor),
        d_gate,
    )


@jit
def _clear_spare_tokens(x: Strided | None, sequences: Sequences, C: gl.constexpr) -> None:
    if x is not None and sequences.offsets is not None:
        lanes = gl.arange(0, 1024, _LANES)
        clear_tokens(x, sequences, first_spare_token(sequences), lanes, C.query_heads, C.key_dim)


@jit
def decay_run_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    bonus,
    d_out: Strided,
    sequences: Sequences,
    states: ChunkStates,
    d_states: ChunkStates,
    dq: Strided | None,
    dk: Strided,
    dg: Strided,
    bonus_shares,
    scale: float,
    C: gl.constexpr,
) -> None:
    """One CTA per place, query head and 64 channels, with the results of `decay_gradients`."""
    SIZE: gl.constexpr = C.value_dim * C.key_dim
    AHEAD: gl.constexpr = C.stages - (C.stages > 1)
    _clear_spare_tokens(dq, sequences, C)
    _clear_spare_tokens(dk, sequences, C)
    _clear_spare_tokens(dg, sequences, C)
    for lap in tl.range(count_works(sequences, C), disable_licm=True):
        work = find_work(sequences, lap, C)
        span, head, owner, column = work
        if span.length > 0:
            index = state_index(states, sequences, owner, span, False, 64)
            d_index = state_index(d_states, sequences, head, span, True, 64)
            state = states.data + index * SIZE + column
            d_state = d_states.data + d_index * SIZE + column
            blocks = ()
            for _ in gl.static_range(4):
                blocks += (shared_tiles(v.data.dtype.element_ty, C.stages, 64, 64),)
            for block in gl.static_range(AHEAD):
                _fetch_block(blocks, block, v, d_out, state, d_state, work, C)
            query, key, gate = _load(q, work, head), _load(k, work, owner), _load(g, work, owner)
            channels, weights = column + gl.arange(0, 64, gl.SliceLayout(1, CHANNELS)), 1.0
            if bonus is not None:
                weights = gl.load(bonus + head * C.key_dim + channels).to(gl.float32)[:, None]

            zeros = gl.zeros([64, 64], gl.float32, SQUARE)
            d_reader, d_writer, overlaps, d_scores = zeros, zeros, zeros, zeros
            for turn in range(C.value_dim // 64):
                async_copy.wait_group(AHEAD - 1)
                fence_async_shared()
                role_barrier()
                if C.stages > 1:
                    _fetch_block(blocks, turn + AHEAD, v, d_out, state, d_state, work, C)
                value, d_result = blocks[0].index(turn % C.stages), blocks[1].index(turn % C.stages)
                entering = blocks[2].index(turn % C.stages)
                d_leaving = blocks[3].index(turn % C.stages)
                started = (
                    wgmma.start_add(transposed(entering), transposed(d_result), d_reader),
                    wgmma.start_add(transposed(d_leaving), transposed(value), d_writer),
                    wgmma.start_add(transposed(entering), d_leaving, overlaps),
                    wgmma.start_add(d_result, transposed(value), d_scores),
                )
                d_reader, d_writer, overlaps, d_scores = warpgroup_mma_wait(0, started)
            overlap = gl.sum(gl.where(apart()[0] == apart()[1], overlaps, 0.0), 1)
            role_barrier()

            d_scores *= scale
            d_owns, d_nexts = _beside_diagonal(d_scores, 0), _beside_diagonal(d_scores, 1)
            down, up = fp16_scales(gl.max(gl.sum(magnitude(d_scores), 1), 0))
            tiles = (d_nexts,) + stage_levels(_symmetric((d_scores * down).to(gl.float16)))
            query, key = _by_channel(query), _by_channel(key)
            decays = exp(widened(_by_channel(gate)))
            query_down, query_up = fp16_scales(gl.sum(magnitude(widened(query)), 1))
            key_down, key_up = fp16_scales(gl.sum(magnitude(widened(key)), 1))
            scales = _Scales(query_down, key_down, query_up * up, key_up * up)
            inputs = _Inputs(stash(query), stash(key), stash(decays))
            fence_async_shared()
            role_barrier()

            carries = within_runs(decays, LEVELS)[0]
            d_carries = gl.convert_layout(overlap[:, None].broadcast_to(64, 4), carries.type.layout)
            d = _Gradients(of_result(d_reader) * scale, of_result(d_writer), d_carries * carries)
            for n in gl.static_range(LEVELS - 1, -1, -1):
                if n < BLOCK_LEVELS:
                    d = _Gradients(d.reader, d.writer, doubled(d.gate))
                for _ in range(once()):
                    d = _descend(d, inputs, scales, tiles[n], n, C)

            query, key = widened(unstash(inputs.query)), widened(unstash(inputs.key))
            d_query, d_gate, d_own = d.reader, spread(d.gate, query), by_token(d_owns, query)
            if not C.exclusive:
                d_query *= unstash(inputs.decays)
                d_gate += d_query * query
            role_barrier()  # other warps may still read tiles whose memory the stores take
            store_channels(dg, span, head, column, d_gate)
            store_channels(dk, span, head, column, d.writer + d_own * query * weights)
            if dq is not None:
                store_channels(dq, span, head, column, d_query + d_own * key * weights)
            if bonus is not None:
                shares = gl.sum(d_own * query * key, 1)
                add_bonus_shares(bonus_shares, channels, shares, C.key_dim, C)
