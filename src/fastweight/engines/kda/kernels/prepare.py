"""The part of each chunk that does not depend on the state. All chunks run in parallel.

Pairs are taken by halving, whatever the gates. At each level a token is a reader or a writer, so
one product of the keys with "queries for readers, keys for writers" serves both kinds of pair.
"""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    WEIGHTS,
    WRITE,
    open_prepared,
    open_vectors,
    square_window,
    store_vector,
)
from fastweight.engines.kda.kernels.blocks import (
    BLOCK,
    gate_parts,
    half_band,
    is_reader,
    straddles,
)
from fastweight.engines.kda.kernels.tables import HALVES, READS, WRITES, look_up
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    BETA_SLOPE,
    KEY_NORM,
    QUERY_NORM,
    is_keys_pair,
    pair_betas,
    pair_norms,
    vectors_of,
)
from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.gates import Gates, activate_channel_gates, load_beta
from fastweight.tiles.inverse import invert_unit_lower, split_lower, with_blocks
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.layouts import tied, unfused
from fastweight.tiles.matmul import pair_product, rounded
from fastweight.tiles.norms import factor_of_squares
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import Window, load_tile, store_tile, token_window
from fastweight.tiles.workspaces import workspace_index, workspace_row

_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _slices(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> Window:
    return token_window(x, span, head, C.key_dim, C.chunk, C.key_slice)


@triton.jit
def _load_for_norms(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A slice at a time, which leaves each row in few threads."""
    slices = ()
    for column in tl.static_range(0, C.key_block if C.normalize else 0, C.key_slice):
        slices += (load_tile(_slices(x, span, head, C), 0, column),)
    return slices


@triton.jit
def _norms(slices: tl.tuple, C: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([C.chunk, C.key_slice], tl.float32)
    for n in tl.static_range(len(slices)):
        rows = slices[n].to(tl.float32)
        squares += rows * rows
    return factor_of_squares(squares, C.normalize)


@triton.jit
def _decay(band: tl.tensor, gate: tl.tuple) -> tl.tensor:
    """For a band of a chunk, or one for each of its blocks."""
    total = None
    for n in tl.static_range(len(gate)):
        part = gate[n]
        if len(band.shape) == 3:
            part = part.reshape(band.shape[0], BLOCK, part.shape[1])
        total = tl.dot(band, part, total)
    return tl.exp2(total).reshape(gate[0].shape[0], gate[0].shape[1])


@triton.jit
def _operands(
    query: tl.tensor, key: tl.tensor, factor: tl.tensor, LEVEL: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys, and the queries for readers with the keys for writers."""
    both = tl.where(is_reader(LEVEL, C.chunk)[:, None], query, key)
    return rounded(key * factor, C), rounded(both * factor, C)


@triton.jit
def _add_within_blocks(
    levels: tl.tuple, query: tl.tensor, key: tl.tensor, gate: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    token, added = tl.arange(0, BLOCK), ()
    for level in tl.static_range(BLOCK_LEVELS):
        band = half_band(token[None, :, None], token[None, None, :], level)
        band = tl.where(band, 1.0, 0.0).to(tl.bfloat16).broadcast_to(levels[level].shape)
        factor = _decay(band, gate)
        operands = _operands(query, key, factor, level, C)
        keys = operands[0].reshape(C.blocks, BLOCK, C.key_slice)
        both = operands[1].reshape(C.blocks, BLOCK, C.key_slice).permute(0, 2, 1)
        added += (pair_product(keys, both, levels[level], C),)
    return added


@triton.jit
def _straddling(levels: tl.tuple, FIRST: tl.constexpr, total: tl.tensor) -> tl.tensor:
    """Add what is valid of each level's products."""
    for n in tl.static_range(len(levels)):
        total += levels[n] * tl.where(straddles(FIRST + n, total.shape[-1]), 1.0, 0.0)
    return total


@triton.jit(do_not_specialize=["keep_pairs"])
def prepare_channels(
    q: Strided,
    k: Strided,
    g: Strided,
    gates: Gates,
    sequences: Sequences,
    table,
    query_readers: Strided,
    key_readers: Strided,
    writers: Strided,
    carries,
    workspace,
    vectors,
    kept_pairs,
    keep_pairs: int,
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per place and value head.

    Both passes share one compiled kernel, so another buffer stands in for `kept_pairs` if need be.
    """
    place, head = tl.program_id(0) // C.value_heads, tl.program_id(0) % C.value_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            index, token = workspace_index(sequences, head, span.entry), tl.arange(0, C.chunk)
            key_head, present = head // C.group, (token < span.length)[:, None]
            of_q = _load_for_norms(q, span, key_head, C)
            of_k = _load_for_norms(k, span, key_head, C)
            beta, beta_slope = load_beta(gates, span, head, token, C.beta_ceiling)
            bands = ()
            for square in tl.static_range(C.bands):
                bands += (look_up(table, square, C),)
            query_norm, key_norm = _norms(of_q, C) * scale, _norms(of_k, C)

            pairs, own = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk], tl.float32)
            blocks = tl.zeros([C.blocks, BLOCK, BLOCK], tl.float32)
            within, between = (), ()  # a sum for each level
            for _ in tl.static_range(BLOCK_LEVELS):
                within += (blocks,)
            for _ in tl.static_range(C.bands - HALVES):
                between += (pairs,)
            for column in tl.range(0, C.key_block, C.key_slice, num_stages=C.slice_stages):
                channels = column + tl.arange(0, C.key_slice)
                stored = load_tile(_slices(g, span, head, C), 0, column)
                query = load_tile(_slices(q, span, key_head, C), 0, column)
                key = load_tile(_slices(k, span, key_head, C), 0, column)
                columns = channels[None, :]
                log_gate = activate_channel_gates(gates, stored, head, columns, present, C)[0]
                whole, gate = gate_parts(log_gate, C)
                total = tl.sum(unfused(whole), 0)
                carry = total * _LN_2 if C.split_gate else tl.exp2(total)
                tl.store(carries + index * C.key_block + channels, carry)

                read = _decay(bands[READS], gate)
                query, key = tied(query, read).to(tl.float32), tied(key, read).to(tl.float32)
                own += tl.sum(unfused(query * key), 1)
                store_tile(
                    _slices(query_readers, span, head, C),
                    0,
                    column,
                    query * query_norm[:, None] * read,
                )
                unit_key = key * key_norm[:, None]
                store_tile(_slices(key_readers, span, head, C), 0, column, unit_key * read * -1.0)
                store_tile(
                    _slices(writers, span, head, C),
                    0,
                    column,
                    unit_key * _decay(bands[WRITES], gate),
                )
                within, added = _add_within_blocks(within, query, key, gate, C), ()
                for above in tl.static_range(C.bands - HALVES):
                    factor = _decay(bands[HALVES + above], gate)
                    keys, both = _operands(query, key, factor, BLOCK_LEVELS + above, C)
                    added += (pair_product(keys, both.T, between[above], C),)
                between = added

            pairs = _straddling(between, BLOCK_LEVELS, pairs)
            pairs = with_blocks(pairs, _straddling(within, 0, blocks))
            pairs = tl.where(token[:, None] == token[None, :], own[:, None], pairs)
            pairs *= pair_norms(query_norm, key_norm, C)
            row = workspace_row(sequences, head, span)
            if keep_pairs != 0:
                store_tile(square_window(kept_pairs, row, span.length, C), 0, 0, pairs)
                rows = vectors_of(vectors, row, span, C)
                store_vector(rows, QUERY_NORM, query_norm)
                store_vector(rows, KEY_NORM, key_norm)
                store_vector(rows, BETA, beta)
                store_vector(rows, BETA_SLOPE, beta_slope)
            prepared, reach = open_prepared(workspace, sequences, C), pairs * pair_betas(beta, C)
            store_vector(open_vectors(prepared.weights, row, span.length, WEIGHTS, C), WRITE, beta)
            scores = tl.where(is_keys_pair(C), 0.0, reach)
            store_tile(square_window(prepared.scores, row, span.length, C), 0, 0, scores.T)
            inverse = invert_unit_lower(split_lower(reach, prepared.inverse.dtype.element_ty))
            store_tile(square_window(prepared.inverse, row, span.length, C), 0, 0, inverse)
