"""The kernels that take a whole mixer through a draft tree, and that commit one of its paths.

These are the chunk equations, with a token's ancestors in place of the tokens before it. Products
would spread a stale token's NaN over its tree, so it is taken out before each, and then put back.
"""

import triton
import triton.language as tl

from fastweight.engines.pool.kernels.layer import (
    Weights,
    convolve,
    gated_norm,
    keep_inputs,
    key_rows,
    load_log_gates,
    own_channels,
    token_before,
    value_channels,
)
from fastweight.engines.pool.kernels.slots import (
    DRAFTED_MARK,
    PENDING_MARK,
    SIDE_MARK,
    Place,
    find_place,
    fold_if_due,
    gate_window,
    mark,
    pending_keys,
    state_window,
    step_rows,
    step_window,
    window_of,
)
from fastweight.engines.pool.storage import Storage
from fastweight.runtime.constants import LARGEST_VALUE
from fastweight.tiles.decay import RunningSum, decay_between, decay_from_start, exp, path_sum
from fastweight.tiles.gates import Gates, load_beta
from fastweight.tiles.inverse import invert_unit_lower, split_lower
from fastweight.tiles.matmul import matmul, tf32_operand
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.pools import Indices, load_index
from fastweight.tiles.sequences import Sequences, sequence_span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.trees import ancestry, is_on, path_to
from fastweight.tiles.windows import load_tile, store_tile, token_window

_LARGEST = tl.constexpr(LARGEST_VALUE)


@triton.jit
def _without_nan(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, 0.0)


@triton.jit
def _operand(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of `_product`, which would truncate it."""
    return tf32_operand(x) if C.coarse else x


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, C: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32") if C.coarse else matmul(a, b, total)


@triton.jit
def _pair_scores(
    query: tl.tensor,
    key: tl.tensor,
    gate: tl.tensor,
    related: tl.tensor,
    length: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What each query and key reads of its ancestors' updates, and the decays from the root."""
    if C.channel_gate:
        token, paths = tl.arange(0, C.tokens), tl.where(related, 1.0, 0.0)
        scores = tl.zeros([C.tokens, C.tokens], tl.float32)
        system, read = tl.zeros_like(scores), exp(matmul(paths, gate))
        for writer in tl.range(length, num_stages=1):
            since = matmul(tl.where(token[None, :] > writer, paths, 0.0), gate)
            written = tl.sum(tl.where(token[:, None] == writer, key, 0.0), 0)[None, :] * exp(since)
            is_writer = token[None, :] == writer
            scores = tl.where(is_writer, tl.sum(query * written, 1)[:, None], scores)
            system = tl.where(is_writer, tl.sum(key * written, 1)[:, None], system)
    else:
        total = path_sum(gate.reshape(C.tokens), related)
        later = RunningSum(total.coarse[:, None], total.fine[:, None])
        decay = decay_between(later, RunningSum(total.coarse[None, :], total.fine[None, :]), True)
        query, key = _operand(query, C), _operand(key, C)
        scores, system = _product(query, key.T, None, C), _product(key, key.T, None, C)
        scores, system, read = scores * decay, system * decay, decay_from_start(later, True)
    return tl.where(related, scores, 0.0), tl.where(related, system, 0.0), read


@triton.jit
def draft_mixer(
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
    parents: Indices | None,
    C: tl.constexpr,
) -> None:
    """One program per sequence and head. The rule's outputs wait in `out` for their norm."""
    place = find_place(slots, slot_count, C)
    span, head = sequence_span(sequences, place.sequence, 1), place.head
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    if span.length == 0:
        return
    heads = token_window(out, span, head, C.value_dim, C.tokens, C.value_width)
    if (not place.is_real) | (span.length > C.max_draft):
        for first in range(0, span.length, C.tokens):
            store_tile(heads, first, 0, tl.zeros([C.tokens, C.value_width], tl.float32))
        return

    pending = fold_if_due(pool, place, tl.load(mark(pool, place, PENDING_MARK)), C)
    window = window_of(pool, place, tl.load(mark(pool, place, SIDE_MARK)), C)
    token, end = tl.arange(0, C.tokens), pending + span.length
    inputs = pool.draft_inputs + place.slot * (C.max_draft * C.channels)
    keep_inputs(inputs, token, span.length, qkv, window, place, span, token, C)
    kept_parents = pool.draft_parents + place.slot * C.max_draft + token
    before = token_before(parents, place.sequence, token)
    tl.store(kept_parents, before, (token < span.length) & (head == 0))

    gate = load_log_gates(gates, span, head, token, C)
    beta = load_beta(gates, span, head, token, C.beta_ceiling)[0]
    query = key_rows(qkv, weights, window, parents, place, span, token, 0, C)
    key = key_rows(qkv, weights, window, parents, place, span, token, 1, C)
    query *= norm_factor(query, True)[:, None] * scale
    key = key * norm_factor(key, True)[:, None] + 0.0 * gate
    gate = _without_nan(gate)
    keys = step_window(pool.keys, place, end, C.key_dim, C.tokens, C.key_block, C)
    store_tile(keys, pending, 0, key)
    store_tile(gate_window(pool, place, end, C.tokens, C), pending, 0, gate)
    related = ancestry(parents, place.sequence, C.tokens)
    scores, system, read = _pair_scores(query, key, gate, related, span.length, C)
    lower = split_lower(
        _without_nan(system * beta[:, None]), tl.float16 if C.coarse else tl.float32
    )
    inverse, scores = invert_unit_lower(lower).to(tl.float32), _operand(scores, C)

    writers, earlier = pending_keys(pool, place, 0, pending, 16, C)
    writers, earlier = _operand(writers, C), exp(earlier)
    query, key = _operand(query * read, C), _operand(key * read, C)
    query_scores = _operand(_product(query, writers.T, None, C), C)
    key_scores = _operand(_product(key, writers.T, None, C), C)
    query, key = _operand(query * earlier, C), _operand(key * earlier, C)
    states = state_window(pool, place, C.draft_block, C)
    old = step_window(pool.updates, place, pending, C.value_dim, 16, C.draft_block, C)
    new = step_window(pool.updates, place, end, C.value_dim, C.tokens, C.draft_block, C)
    outputs = token_window(out, span, head, C.value_dim, C.tokens, C.draft_block)
    for column in tl.range(0, C.value_dim, C.draft_block, num_stages=2):
        state, updates = load_tile(states, column, 0).to(tl.float32), load_tile(old, 0, column).T
        channels, exists = value_channels(place, column + tl.arange(0, C.draft_block), C)
        value = convolve(qkv, weights, window, parents, place, span, token, channels, exists, C).T
        held = _product(state, key.T, _product(updates, key_scores.T, None, C), C)
        o = _product(state, query.T, _product(updates, query_scores.T, None, C), C)
        residual = (value - held) * beta[None, :]
        is_kept = tl.abs(residual) < _LARGEST
        updates = _product(_operand(tl.where(is_kept, residual, 0.0), C), inverse.T, None, C)
        lost = tl.dot(tl.where(is_kept, 0.0, 1.0).to(tl.float16), related.to(tl.float16).T) > 0
        o = _product(_operand(updates, C), scores.T, o, C)
        store_tile(new, pending, column, tl.where(lost, float("nan"), updates).T)
        store_tile(outputs, 0, column, tl.where(lost, float("nan"), o).T)

    tl.debug_barrier()  # other threads have stored these outputs, and have read the marks
    opening = load_tile(token_window(z, span, head, C.value_dim, C.tokens, C.value_width), 0, 0)
    y = gated_norm(load_tile(heads, 0, 0).to(tl.float32), opening, weights, eps, C)
    store_tile(heads, 0, 0, y)
    tl.store(mark(pool, place, PENDING_MARK), pending)
    tl.store(mark(pool, place, DRAFTED_MARK), span.length)


@triton.jit
def _move_step(
    table, place: Place, source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> None:
    columns = tl.arange(0, C.key_block if C.key_block > C.value_width else C.value_width)
    row = tl.load(step_rows(table, place, source, WIDTH, C) + columns, columns < WIDTH)
    tl.store(step_rows(table, place, target, WIDTH, C) + columns, row, columns < WIDTH)


@triton.jit
def commit_drafts(
    pool: Storage, slots: Indices, slot_count, parents: Indices, accepted: Indices, C: tl.constexpr
) -> None:
    """One program per slot and head. `parents` are the pool's. The path's steps move together."""
    place = find_place(slots, slot_count, C)
    if not place.is_real:
        return
    last = load_index(accepted, place.sequence, 0)
    drafted = tl.load(mark(pool, place, DRAFTED_MARK))
    pending, side = tl.load(mark(pool, place, PENDING_MARK)), tl.load(mark(pool, place, SIDE_MARK))
    tl.debug_barrier()
    tl.store(mark(pool, place, DRAFTED_MARK), 0)
    if (last < 0) | (last >= drafted):
        return

    token, end = last.to(tl.int32), pending
    path = path_to(parents, place.slot, token)
    for member in range(token + 1):
        if is_on(path, member):
            if end < pending + member:
                _move_step(pool.keys, place, pending + member, end, C.key_dim, C)
                _move_step(pool.updates, place, pending + member, end, C.value_dim, C)
                GATES: tl.constexpr = C.key_dim if C.channel_gate else 1
                _move_step(pool.log_gates, place, pending + member, end, GATES, C)
            end += 1

    window, following = window_of(pool, place, side, C), window_of(pool, place, 1 - side, C)
    inputs = pool.draft_inputs + place.slot * (C.max_draft * C.channels)
    for row in tl.range(C.reach - 1, -1, -1, num_stages=1):
        source = tl.where(token < 0, window + C.reach * C.channels, inputs) + token * C.channels
        for part in tl.static_range(3):
            own = own_channels(place, part, C)
            tl.store(
                following + row * C.channels + own[0], tl.load(source + own[0], own[1]), own[1]
            )
        token = token_before(parents, place.slot, token)
    tl.store(mark(pool, place, PENDING_MARK), end)
    tl.store(mark(pool, place, SIDE_MARK), 1 - side)
