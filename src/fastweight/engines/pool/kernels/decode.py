"""The kernel that takes a whole mixer through a token, and only reads the state to do so.

With the pending keys W, decayed to the present, and their updates U, a row x reads
`Sᵀ x = S₀ᵀ (exp(G) ⊙ x) + Uᵀ W x`.
"""

import triton
import triton.language as tl

from fastweight.engines.pool.kernels.layer import (
    Weights,
    convolve,
    gated_norm,
    key_rows,
    load_log_gates,
    move_window,
    value_channels,
)
from fastweight.engines.pool.kernels.slots import (
    DRAFTED_MARK,
    MOST_PENDING,
    PENDING_MARK,
    SIDE_MARK,
    Place,
    find_place,
    fold_if_due,
    gate_window,
    mark,
    pending_keys,
    prefetch_state,
    step_window,
    window_of,
)
from fastweight.engines.pool.storage import Storage
from fastweight.runtime.constants import NORM_EPSILON
from fastweight.tiles.decay import exp
from fastweight.tiles.gates import Gates, load_beta
from fastweight.tiles.layouts import unfused
from fastweight.tiles.pools import Indices
from fastweight.tiles.sequences import Sequences, Span, sequence_span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile, token_window

_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _read_state(
    pool: Storage, place: Place, query: tl.tensor, key: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """What two rows read of the written state, joined, a block at a time.

    Lines of 32 keys put a row of the state into 8 threads, so that its sums take few shuffles. A
    pipelined load would lose that layout.
    """
    BLOCKS: tl.constexpr = C.value_width // C.value_block
    LINES: tl.constexpr = C.key_block // 32
    query, key = query.reshape(LINES, 1, 32), key.reshape(LINES, 1, 32)
    lines, blocks = tl.arange(0, LINES * C.value_block)[:, None], tl.arange(0, BLOCKS)[None, :]
    rows, keys = lines % C.value_block, lines // C.value_block * 32 + tl.arange(0, 32)[None, :]
    cells = pool.states + place.index * (C.value_dim * C.key_dim) + (rows * C.key_dim + keys)
    by_query = tl.zeros([C.value_block, BLOCKS], tl.float32)
    by_key = tl.zeros_like(by_query)
    for first in tl.range(0, C.value_dim, C.value_block, num_stages=1):
        inside = (keys < C.key_dim) & (first + rows < C.value_dim)
        state = tl.load(cells + first * C.key_dim, inside, 0.0).to(tl.float32)
        state, is_here = state.reshape(LINES, C.value_block, 32), blocks == first // C.value_block
        by_query = tl.where(is_here, tl.sum(tl.sum(state * query, 0), 1)[:, None], by_query)
        by_key = tl.where(is_here, tl.sum(tl.sum(state * key, 0), 1)[:, None], by_key)
    return tl.join(by_query.T.reshape(1, C.value_width), by_key.T.reshape(1, C.value_width))


@triton.jit
def _step(
    pool: Storage,
    place: Place,
    pending: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gates: Gates,
    span: Span,
    row: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Add a token's step to the pending ones, and return its output. Tiles have one row.

    A sum across warps holds up every later load, so loads come first, and sums are joined.
    """
    earlier = step_window(pool.updates, place, pending, C.value_dim, MOST_PENDING, C.value_width, C)
    updates = load_tile(earlier, 0, 0)
    beta = load_beta(gates, span, place.head, row, C.beta_ceiling)[0][:, None]
    gate = load_log_gates(gates, span, place.head, row, C)
    writers, total = pending_keys(pool, place, 0, pending, MOST_PENDING, C)
    SHARE: tl.constexpr = _EPSILON / C.key_block  # added here, it keeps the squares `unfused`
    of_query, of_key = query * query + SHARE, key * key + SHARE
    squares = tl.join(tl.join(of_query, of_key), tl.join(unfused(query * key), of_key))
    squares, products = tl.sum(squares, 1, keep_dims=True).split()
    query_norm, key_norm = tl.rsqrt(squares).split()
    own = products.split()[0] * query_norm * key_norm
    query, key = query * query_norm, key * key_norm

    writers, decay = writers * exp(gate), exp(total + gate)
    query_scores, key_scores = tl.sum(writers * query, 1), tl.sum(writers * key, 1)
    recent = tl.join(query_scores[:, None] * updates, key_scores[:, None] * updates)
    recent = tl.sum(recent, 0, keep_dims=True)
    by_query, by_key = (recent + _read_state(pool, place, query * decay, key * decay, C)).split()
    update, end = (value - by_key) * beta, pending + 1
    store_tile(step_window(pool.keys, place, end, C.key_dim, 1, C.key_block, C), pending, 0, key)
    new = step_window(pool.updates, place, end, C.value_dim, 1, C.value_width, C)
    store_tile(new, pending, 0, update)
    store_tile(gate_window(pool, place, end, 1, C), pending, 0, gate)
    return by_query + update * own


@triton.jit
def decode_mixer(
    qkv: Strided,
    z: Strided,
    gates: Gates,
    weights: Weights,
    sequences: Sequences,
    scale: float,
    eps: float,
    out: Strided,
    pool: Storage,
    slots: Indices,
    slot_count,
    C: tl.constexpr,
) -> None:
    """One program per sequence and head."""
    place = find_place(slots, slot_count, C)
    span, head = sequence_span(sequences, place.sequence, 1), place.head
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    if (span.length == 0) | (C.one_token & (span.length > 1)):
        return
    outputs = token_window(out, span, head, C.value_dim, 1, C.value_width)
    if not place.is_real:
        for token in range(span.length):
            store_tile(outputs, token, 0, tl.zeros([1, C.value_width], tl.float32))
        return

    pending, side = tl.load(mark(pool, place, PENDING_MARK)), tl.load(mark(pool, place, SIDE_MARK))
    prefetch_state(pool, place, pending, C)
    window = window_of(pool, place, side, C)
    move_window(window_of(pool, place, 1 - side, C), qkv, window, place, span, C)
    channels, exists = value_channels(place, tl.arange(0, C.value_width), C)
    for token in tl.range(1 if C.one_token else span.length, num_stages=1, disable_licm=True):
        pending, row = fold_if_due(pool, place, pending, C), token + tl.arange(0, 1)
        query = key_rows(qkv, weights, window, place, span, row, 0, C)
        key = key_rows(qkv, weights, window, place, span, row, 1, C)
        value = convolve(qkv, weights, window, None, place, span, row, channels, exists, C)
        opening = load_tile(token_window(z, span, head, C.value_dim, 1, C.value_width), token, 0)
        o = _step(pool, place, pending, query, key, value, gates, span, row, C) * scale
        store_tile(outputs, token, 0, gated_norm(o, opening, weights, eps, C))
        pending += 1
        tl.debug_barrier()  # the next token reads this step, and all threads have read the marks

    tl.store(mark(pool, place, PENDING_MARK), pending)
    tl.store(mark(pool, place, SIDE_MARK), 1 - side)
    tl.store(mark(pool, place, DRAFTED_MARK), 0)
