"""The gradients of q, k and g. Channels do not meet here, so each warp takes a few by itself.

Tiles are `[channels, tokens]` of one block. Between blocks, a pair's decay is the writer's to its
block's end, those of the whole blocks between, and the reader's from its block's start. The states
come before the first block and after the last, so their gradients start the same sums.

A gate's gradient is the sum of the paths that cross it, and so nothing cancels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import Vectors, load_vector, store_vector
from fastweight.engines.kda.kernels.blocks import (
    BLOCK,
    bf16_parts,
    gate_parts,
    half_band,
    read_band,
    straddles,
    write_band,
)
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    D_OWN,
    FEEDS_STATE,
    Work,
    parameter_shares,
    vectors_of,
)
from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.decay import is_reset
from fastweight.tiles.gates import Gates, activate_channel_gates
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.layouts import arrived, tied
from fastweight.tiles.matmul import pair_product, rounded
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, open_window, store_tile, token_window
from fastweight.tiles.workspaces import workspace_index, workspace_row


class _Block(NamedTuple):
    """What the other blocks need of one. The last two have a number for each channel."""

    query_readers: tl.tensor
    key_readers: tl.tensor
    writers: tl.tensor
    decay: tl.tensor
    passing: tl.tensor  # the paths from before it to the outgoing state, decayed to its end


@triton.jit
def _as_product(x: tl.tensor) -> tl.tensor:
    """In the layout of one. Its transpose is then a right operand, with no thread's help."""
    left, right = tl.zeros([x.shape[0], BLOCK], tl.bfloat16), tl.zeros([BLOCK, BLOCK], tl.bfloat16)
    return tied(x, tl.dot(left, right))


@triton.jit
def _summed(parts: tl.tuple, band: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """Each row of the band has what one column of the result sums."""
    ones = _as_product(tl.where(band, 1.0, 0.0)).T.to(tl.bfloat16)
    for n in tl.static_range(len(parts)):
        total = tl.dot(parts[n], ones, total)
    return total


@triton.jit
def _load(x: Strided, work: Work, head: tl.tensor, block: tl.tensor, C: tl.constexpr) -> tl.tensor:
    window = token_window(x, work.span, head, C.key_dim, BLOCK, C.lane_slice)
    return load_tile(window, block * BLOCK, work.column)


@triton.jit
def _load_inputs(
    q: Strided,
    k: Strided,
    g: Strided,
    d_writers: Strided,
    work: Work,
    block: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    key_head = work.head // C.group
    query, key = _load(q, work, key_head, block, C), _load(k, work, key_head, block, C)
    return (
        query,
        key,
        _load(g, work, work.head, block, C),
        _load(d_writers, work, work.head, block, C),
    )


@triton.jit
def _turned(loaded: tl.tensor) -> tl.tensor:
    return _as_product(arrived(loaded).T).to(tl.float32)


@triton.jit
def _store(x: Strided, work: Work, block: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> None:
    window = token_window(x, work.span, work.head, C.key_dim, BLOCK, C.lane_slice)
    store_tile(window, block * BLOCK, work.column, tile.to(window.origin.dtype.element_ty).T)


@triton.jit
def _vectors(vectors, work: Work, block: tl.tensor, C: tl.constexpr) -> Vectors:
    """A block's part of them."""
    whole = vectors_of(vectors, work.row, work.span, C)
    return Vectors(whole.origin, block * BLOCK + tl.arange(0, BLOCK), whole.length)


@triton.jit
def _pairs(d_pairs, work: Work, row: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A block of the square."""
    corner = d_pairs + work.row * C.chunk + (row * C.chunk + column) * BLOCK
    height = work.span.length - row * BLOCK
    return load_tile(open_window(corner, C.chunk, height, BLOCK, BLOCK, BLOCK), 0, 0)


@triton.jit
def _activated(
    stored: tl.tensor, gates: Gates, work: Work, block: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    channels = (work.column + tl.arange(0, C.lane_slice))[:, None]
    present = (tl.arange(0, BLOCK) + block * BLOCK < work.span.length)[None, :]
    return activate_channel_gates(gates, stored, work.head, channels, present, C)


@triton.jit
def _decays(gate: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """From the block's start, and to its end."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    read = tl.exp2(_summed(gate, read_band(rows, columns), None))
    return read, tl.exp2(_summed(gate, write_band(rows, columns), None))


@triton.jit
def _by_channel(paths: tl.tensor) -> tl.tensor:
    return tl.sum(paths, 1, keep_dims=True)


@triton.jit
def _summarise(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    vectors,
    d_writers: Strided,
    passing: tl.tensor,
    work: Work,
    C: tl.constexpr,
) -> tl.tuple:
    """The fields of each `_Block`. `passing` has the paths from the incoming state."""
    loaded, blocks = (), ()
    for n in tl.static_range(C.blocks):
        loaded += (_load_inputs(q, k, g, d_writers, work, n, C),)
    for n in tl.static_range(C.blocks):
        query, key = _turned(loaded[n][0]), _turned(loaded[n][1])
        stored, d_writer = _turned(loaded[n][2]), _turned(loaded[n][3])
        read, write = _decays(gate_parts(_activated(stored, gates, work, n, C)[0], C)[1])
        decay = _by_channel(tl.where(tl.arange(0, BLOCK)[None, :] == BLOCK - 1, read, 0.0))
        passing *= decay
        readers = rounded(query * read, C), rounded(key * read, C)
        blocks += (readers + (rounded(key * write, C), decay, passing),)
        beta = load_vector(_vectors(vectors, work, n, C), BETA)[None, :]
        passing += _by_channel(d_writer * beta * (key * write))
    return blocks


@triton.jit
def _add_crossings(
    d_gate: tl.tensor, paths: tl.tensor, band: tl.tensor, FINE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Add the paths through a decay to the gates of its band. `FINE` ones make up most of dg."""
    FEWEST: tl.constexpr = 2 if FINE or C.precision == "fp16" else 1
    return _summed(bf16_parts(paths, 3 if C.precision == "fp32" else FEWEST), band, d_gate)


@triton.jit
def _add_within_block(
    gradients: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    gate: tl.tuple,
    d_pairs: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The levels of halving. `gradients` are those of the query, the key and the gate."""
    d_query, d_key, d_gate = gradients
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    d_pairs = arrived(d_pairs)
    d_pairs, turned = _as_product(d_pairs), _as_product(d_pairs.T)
    zero = tl.zeros_like(d_pairs)
    for level in tl.static_range(BLOCK_LEVELS):
        above = straddles(level, BLOCK) & (rows < columns)
        below = straddles(level, BLOCK) & (rows > columns)
        factor = tl.exp2(_summed(gate, half_band(rows, columns, level), None))
        queries, keys = query * factor, key * factor
        of_keys = tl.where(above, turned, tl.where(below, d_pairs, zero)).T
        d_queries = pair_product(rounded(keys, C), tl.where(below, turned, zero).T, None, C)
        d_keys = pair_product(rounded(keys, C), of_keys, None, C)
        d_keys = pair_product(rounded(queries, C), tl.where(above, d_pairs, zero).T, d_keys, C)
        d_query, d_key = d_query + d_queries * factor, d_key + d_keys * factor
        paths = d_queries * queries + d_keys * keys
        d_gate = _add_crossings(d_gate, paths, half_band(columns, rows, level), False, C)
    return d_query, d_key, d_gate


@triton.jit
def _chunk_gradients(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    vectors,
    d_pairs,
    query_shares: Strided,
    key_shares: Strided,
    d_writers: Strided,
    overlap: tl.tensor,
    dg: Strided,
    work: Work,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """It returns the shares for `A_log` and `dt_bias`."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    blocks = _summarise(q, k, g, gates, vectors, d_writers, overlap, work, C)

    zero = tl.zeros_like(overlap)
    crossings = (zero,) * C.blocks  # the paths over each whole block, to the blocks done so far
    d_rate, d_bias = zero, zero
    for block in tl.range(C.blocks - 1, -1, -1, num_stages=1):
        inputs = _load_inputs(q, k, g, d_writers, work, block, C)
        d_query = _load(query_shares, work, work.head, block, C)
        d_key = _load(key_shares, work, work.head, block, C)
        own_pairs, across, down = _pairs(d_pairs, work, block, block, C), (), ()
        for n in tl.static_range(C.blocks - 1):  # the other blocks
            other = tl.where(n < block, n, n + 1)
            across += (_pairs(d_pairs, work, block, other, C),)
            down += (_pairs(d_pairs, work, other, block, C),)
        beta = load_vector(_vectors(vectors, work, block, C), BETA)
        d_own = load_vector(_vectors(vectors, work, block, C), D_OWN)[None, :]
        query, key, d_writer = _turned(inputs[0]), _turned(inputs[1]), _turned(inputs[3])
        d_query, d_key = _turned(d_query), _turned(d_key)
        log_gate, slope, by_rate = _activated(_turned(inputs[2]), gates, work, block, C)
        gate = gate_parts(log_gate, C)[1]
        read, write = _decays(gate)

        over = (zero,) * C.blocks
        for n in tl.static_range(C.blocks - 1):
            if n < block:
                earlier = _Block(*blocks[n])
                reached = _by_channel((d_query * query + d_key * key) * read)
                scaled = ()
                for m in tl.static_range(C.blocks):
                    scaled += ((reached if m == n else over[m]) * earlier.decay,)
                over = scaled
                d_query = pair_product(
                    earlier.writers, arrived(down[n]), d_query * earlier.decay, C
                )
                d_key = pair_product(
                    earlier.writers, arrived(across[n]).T, d_key * earlier.decay, C
                )
        d_query, d_key = d_query * read, d_key * read

        feeds, d_writer, to_end = d_writer * (key * write), d_writer * beta[None, :], zero + 1
        for n in tl.static_range(C.blocks - 1, 0, -1):
            if n > block:
                later = _Block(*blocks[n])
                d_writer = pair_product(
                    later.key_readers, arrived(down[n - 1]), d_writer * later.decay, C
                )
                d_writer = pair_product(later.query_readers, arrived(across[n - 1]).T, d_writer, C)
                to_end *= later.decay
        store_vector(
            _vectors(vectors, work, block, C),
            FEEDS_STATE + work.column // C.lane_slice,
            tl.sum(feeds * to_end, 0),
        )
        d_writer *= write

        crossing, totals = zero, ()
        for n in tl.static_range(C.blocks):
            own = crossings[n] + _Block(*blocks[n]).passing * to_end
            crossing = tl.where(n == block, own, crossing)
            totals = totals + (crossings[n] + over[n],)
        crossings, d_gate = totals, crossing.broadcast_to(read.shape)
        paths = d_query * query + d_key * key
        d_gate = _add_crossings(d_gate, paths, read_band(columns, rows), True, C)
        d_gate = _add_crossings(d_gate, d_writer * key, write_band(columns, rows), True, C)
        gradients = d_query + d_own * key, d_key + d_writer + d_own * query, d_gate
        d_query, d_key, d_gate = _add_within_block(gradients, query, key, gate, own_pairs, C)
        _store(query_shares, work, block, d_query, C)
        _store(key_shares, work, block, d_key, C)

        live = (columns + block * BLOCK < work.span.length) & ~is_reset(log_gate)
        d_stored = tl.where(live, d_gate * slope, 0.0)
        _store(dg, work, block, d_stored, C)
        d_rate += _by_channel(tl.where(live, d_gate * by_rate, 0.0))
        d_bias += _by_channel(d_stored)
    return d_rate, d_bias


@triton.jit
def channel_gradients(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    sequences: Sequences,
    vectors,
    d_pairs,
    query_shares: Strided,
    key_shares: Strided,
    d_writers: Strided,
    overlaps,
    dg: Strided,
    d_parameters,
    C: tl.constexpr,
) -> None:
    """One program per place, value head and slice of channels. It completes the shares in place."""
    pair, column = tl.program_id(0) // C.slices, tl.program_id(0) % C.slices * C.lane_slice
    place, head = pair // C.value_heads, pair % C.value_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            work = Work(span, head, workspace_row(sequences, head, span), column)
            channels = (column + tl.arange(0, C.lane_slice))[:, None]
            index, exists = workspace_index(sequences, head, span.entry), channels < C.key_dim
            overlap = tl.load(overlaps + index * C.key_block + channels, exists, 0.0)
            d_rate, d_bias = _chunk_gradients(
                q, k, g, gates, vectors, d_pairs, query_shares, key_shares, d_writers, overlap, dg,
                work, C,
            )  # fmt: skip
            if d_parameters is not None:
                cells = parameter_shares(d_parameters, C.slices, C) + channels
                tl.atomic_add(cells, d_rate, exists, sem="relaxed")
                tl.atomic_add(cells + C.key_dim, d_bias, exists, sem="relaxed")
