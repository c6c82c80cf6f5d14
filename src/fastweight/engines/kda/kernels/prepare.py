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
    store_row,
)
from fastweight.engines.kda.kernels.tables import HALVES, READS, WRITES, look_up
from fastweight.engines.kda.kernels.workspace import (
    BETA,
    BETA_SLOPE,
    KEY_NORM,
    QUERY_NORM,
    is_keys_pair,
    is_reader,
    pair_betas,
    pair_norms,
    straddles,
    vectors_of,
)
from fastweight.tiles.bands import (
    decay_by_token,
    finite_gates,
)
from fastweight.tiles.gates import Gates, activate_channel_gates, load_beta
from fastweight.tiles.inverse import invert_unit_lower, split_lower
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import pair_product, rounded
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.sequences import Sequences, Span, chunk_span, workspace_index
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import Window, load_tile, store_tile, token_window


@triton.jit
def _slices(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> Window:
    return token_window(x, span, head, C.key_dim, C.chunk, C.key_slice)


@triton.jit
def _norms(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    rows = load_tile(token_window(x, span, head, C.key_dim, C.chunk, C.key_block), 0, 0)
    return norm_factor(rows, C.normalize)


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
    """One program per entry and value head.

    Both passes share one compiled kernel, so another buffer stands in for `kept_pairs` if need be.
    """
    head = tl.program_id(0) % C.value_heads
    span = chunk_span(sequences, tl.program_id(0) // C.value_heads, C.chunk)
    if span.length == 0:
        return
    index, token = workspace_index(sequences, head, span.entry), tl.arange(0, C.chunk)
    key_head, present = head // C.group, (token < span.length)[:, None]
    query_norm, key_norm = _norms(q, span, key_head, C) * scale, _norms(k, span, key_head, C)
    beta, beta_slope = load_beta(gates, span, head, token, C.beta_ceiling)

    pairs, own = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk], tl.float32)
    for column in tl.range(0, C.key_block, C.key_slice, num_stages=1):
        channels = column + tl.arange(0, C.key_slice)
        stored = load_tile(_slices(g, span, head, C), 0, column)
        query = load_tile(_slices(q, span, key_head, C), 0, column)
        key = load_tile(_slices(k, span, key_head, C), 0, column)
        gate = finite_gates(
            activate_channel_gates(gates, stored, head, channels[None, :], present, C)[0]
        )
        total = tl.sum(gate.to(tl.float32), 0)
        tl.store(carries + index * C.key_block + channels, total if C.split_gate else tl.exp(total))

        read = decay_by_token(gate, look_up(table, READS, C), C)
        query, key = tied(query, read).to(tl.float32), tied(key, read).to(tl.float32)
        store_tile(
            _slices(query_readers, span, head, C), 0, column, query * query_norm[:, None] * read
        )
        store_tile(_slices(key_readers, span, head, C), 0, column, key * -key_norm[:, None] * read)
        write = decay_by_token(gate, look_up(table, WRITES, C), C)
        store_tile(_slices(writers, span, head, C), 0, column, key * key_norm[:, None] * write)
        own += tl.sum(query * key, 1)
        for level in tl.range(C.levels, num_stages=1):
            factor = decay_by_token(gate, look_up(table, 2 * level + HALVES, C), C)
            both = rounded(tl.where(is_reader(level, C)[:, None], query, key) * factor, C)
            product = pair_product(rounded(key * factor, C), both.T, None, C)
            pairs += tl.where(straddles(level, C), product, 0.0)

    pairs = tl.where(token[:, None] == token[None, :], own[:, None], pairs)
    pairs *= pair_norms(query_norm, key_norm, C)
    if keep_pairs != 0:
        store_tile(square_window(kept_pairs, index, 1, C), 0, 0, pairs)
        rows = vectors_of(vectors, index, C)
        store_row(rows, QUERY_NORM, query_norm)
        store_row(rows, KEY_NORM, key_norm)
        store_row(rows, BETA, beta)
        store_row(rows, BETA_SLOPE, beta_slope)
    prepared, reach = open_prepared(workspace, sequences, C), pairs * pair_betas(beta, C)
    store_row(open_vectors(prepared.weights, index, WEIGHTS, C), WRITE, beta)
    scores = tl.where(is_keys_pair(C), 0.0, reach)
    store_tile(square_window(prepared.scores, index, 1, C), 0, 0, scores.T)
    inverse = invert_unit_lower(split_lower(reach, prepared.inverse.dtype.element_ty))
    store_tile(square_window(prepared.inverse, index, 1, C), 0, 0, inverse)
