"""The kernel that takes convolved drafts through the rule and the norm.

These are the chunk equations, with a token's ancestors in place of the tokens before it. *Readers*
are each token's query and key in turn, so that one product serves both.
"""

import triton
import triton.language as tl

from fastweight.engines.pool.kernels.layer import Weights, gated_norm, load_log_gates
from fastweight.engines.pool.kernels.slots import (
    DRAFTED_MARK,
    MOST_PENDING,
    PENDING_MARK,
    Place,
    find_place,
    fold_if_due,
    gate_window,
    mark,
    pending_keys,
    prefetch_state,
    state_window,
    step_rows,
    step_window,
)
from fastweight.engines.pool.storage import Storage
from fastweight.runtime.constants import LARGEST_VALUE
from fastweight.tiles.decay import RunningSum, decay_between, decay_from_start, exp, path_sum
from fastweight.tiles.gates import Gates, load_beta
from fastweight.tiles.inverse import invert_unit_lower, split_lower
from fastweight.tiles.layouts import arrived, unfused
from fastweight.tiles.matmul import matmul, tf32_operand
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.pools import Indices
from fastweight.tiles.sequences import Sequences, sequence_span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.trees import is_on, paths_of
from fastweight.tiles.windows import load_tile, store_tile, token_window

_LARGEST = tl.constexpr(LARGEST_VALUE)


@triton.jit
def _operand(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of `_product`, which would truncate it."""
    return tf32_operand(x) if C.coarse and x.dtype == tl.float32 else x


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, C: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32") if C.coarse else matmul(a, b, total)


@triton.jit
def _in_turn(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Their rows."""
    return tl.join(even, odd).permute(0, 2, 1).reshape(2 * even.shape[0], even.shape[1])


@triton.jit
def _apart(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its even and odd columns."""
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _by_channel(
    query: tl.tensor, key: tl.tensor, gate: tl.tensor, paths: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What each query and key, a column, reads of each token, and the decays from the root."""
    scores = tl.zeros([key.shape[0], key.shape[0]], tl.float32)
    system, since = tl.zeros_like(scores), tl.zeros_like(gate)
    for back in tl.range(length, num_stages=1):
        writer = length - 1 - back
        is_writer = (tl.arange(0, key.shape[0]) == writer)[:, None]
        written = tl.sum(tl.where(is_writer, key, 0.0), 0)[None, :] * exp(since)
        scores = tl.where(is_writer, tl.sum(unfused(query * written), 1)[None, :], scores)
        system = tl.where(is_writer, tl.sum(unfused(key * written), 1)[None, :], system)
        own = tl.sum(tl.where(is_writer, gate, 0.0), 0)[None, :]
        since += tl.where(is_on(paths, writer)[:, None], own, 0.0)
    return scores, system, exp(since)


@triton.jit
def _decays(gate: tl.tensor, paths: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a gate per head: from each token to each, a column, and from the root."""
    token = tl.arange(0, paths.shape[0])
    total = path_sum(gate.reshape(paths.shape[0]), is_on(paths[:, None], token[None, :]))
    later = RunningSum(total.coarse[None, :], total.fine[None, :])
    earlier = RunningSum(total.coarse[:, None], total.fine[:, None])
    return decay_between(later, earlier, True), decay_from_start(later, True)


@triton.jit
def _read_state(pool: Storage, place: Place, readers: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`[value channels, readers]`, a block of the written state at a time."""
    BLOCKS: tl.constexpr = C.value_width // C.draft_block
    states, blocks = state_window(pool, place, C.draft_block, C), tl.arange(0, BLOCKS)
    read = tl.zeros([C.draft_block, BLOCKS, readers.shape[0]], tl.float32)
    readers = _operand(readers, C)
    if readers.dtype != pool.states.dtype.element_ty:
        readers = readers.to(tl.float32)
    for block in tl.range(BLOCKS, num_stages=2):
        state = load_tile(states, block * C.draft_block, 0).to(readers.dtype)
        if readers.shape[0] < 16:  # too few for a wgmma
            product = _product(readers, state.T, None, C).T
        else:
            product = _product(state, readers.T, None, C)
        read = tl.where(blocks[None, :, None] == block, product[:, None, :], read)
    return read.permute(1, 0, 2).reshape(C.value_width, readers.shape[0])


@triton.jit
def _pending_updates(pool: Storage, place: Place, pending: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each twice, for `_pending_scores`."""
    steps = tl.arange(0, 2 * MOST_PENDING)[:, None] // 2
    columns = tl.arange(0, C.value_width)[None, :]
    cells = step_rows(pool.updates, place, steps, C.value_dim, C) + columns
    return tl.load(cells, (steps < pending) & (columns < C.value_dim), 0.0)


@triton.jit
def _pending_scores(writers: tl.tensor, readers: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A product has room for twice the writers, so each comes rounded and as its remainder."""
    high = _operand(writers.to(readers.dtype), C)
    writers = _in_turn(high, (writers - high).to(readers.dtype))
    return _operand(_product(writers, _operand(readers, C).T, None, C), C)


@triton.jit
def _substitute(
    updates: tl.tensor, o: tl.tensor, scores: tl.tensor, system: tl.tensor, paths: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`_solve` a token at a time, for tiles that are too short for products."""
    for writer in tl.static_range(paths.shape[0]):
        is_writer, reads = tl.arange(0, paths.shape[0]) == writer, is_on(paths[None, :], writer)
        update = tl.sum(tl.where(is_writer[None, :], updates, 0.0), 1)[:, None]
        score = tl.sum(tl.where(is_writer[:, None], scores, 0.0), 0)[None, :]
        o = tl.where(reads, o + update * score, o)
        if writer < paths.shape[0] - 1:
            score = tl.sum(tl.where(is_writer[:, None], system, 0.0), 0)[None, :]
            updates = tl.where(reads & ~is_writer[None, :], updates - update * score, updates)
    return updates, o


@triton.jit
def _solve(
    residual: tl.tensor,
    o: tl.tensor,
    scores: tl.tensor,
    system: tl.tensor,
    paths: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The updates, and the outputs with them.

    Products would spread a stale token's NaN over its tree, so it is taken out, and then put back.
    """
    related = is_on(paths[None, :], tl.arange(0, C.tokens)[:, None])
    system = tl.where(related & (system == system), system, 0.0).T
    inverse = invert_unit_lower(split_lower(system, tl.float16 if C.coarse else tl.float32))
    is_kept = tl.abs(residual) < _LARGEST
    residual = _operand(tl.where(is_kept, residual, 0.0), C)
    updates = _product(residual, inverse.to(tl.float32).T, None, C)
    lost = tl.dot(tl.where(is_kept, 0.0, 1.0).to(tl.float16), related.to(tl.float16)) > 0
    o = _product(_operand(updates, C), _operand(tl.where(related, scores, 0.0), C), o, C)
    return tl.where(lost, float("nan"), updates), tl.where(lost, float("nan"), o)


@triton.jit
def draft_mixer(
    q: Strided,
    k: Strided,
    v: Strided,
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
    """One program per sequence and head."""
    place = find_place(slots, slot_count, C)
    span, head = sequence_span(sequences, place.sequence, 1), place.head
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    if span.length == 0:
        return
    outputs = token_window(out, span, head, C.value_dim, C.tokens, C.value_width)
    if (not place.is_real) | (span.length > C.max_draft):
        for first in range(0, span.length, C.tokens):
            store_tile(outputs, first, 0, tl.zeros([C.tokens, C.value_width], tl.float32))
        return

    pending = tl.load(mark(pool, place, PENDING_MARK))
    prefetch_state(pool, place, pending, C)
    pending, key_head = fold_if_due(pool, place, pending, C), head // C.group
    token, end = tl.arange(0, C.tokens), pending + span.length
    query = load_tile(token_window(q, span, key_head, C.key_dim, C.tokens, C.key_block), 0, 0)
    key = load_tile(token_window(k, span, key_head, C.key_dim, C.tokens, C.key_block), 0, 0)
    writers, earlier = pending_keys(pool, place, 0, pending, MOST_PENDING, C)
    beta = load_beta(gates, span, head, token, C.beta_ceiling)[0][None, :]
    gate = load_log_gates(gates, span, head, token, C)
    paths = paths_of(parents, place.sequence, C.tokens)

    query_norm, key_norm = norm_factor(query, True) * scale, norm_factor(key, True)
    unit_key = key * key_norm[:, None]
    keys = step_window(pool.keys, place, end, C.key_dim, C.tokens, C.key_block, C)
    store_tile(keys, pending, 0, unit_key)
    store_tile(gate_window(pool, place, end, C.tokens, C), pending, 0, gate)
    if C.channel_gate:
        query *= query_norm[:, None]
        scores, system, read = _by_channel(query, unit_key, gate, paths, span.length)
        readers = _in_turn(query * read, unit_key * read)
        recent = _pending_scores(writers, readers, C)
        held, of_query, of_key = _read_state(pool, place, readers * exp(earlier), C), 1.0, 1.0
    else:  # the rows stay as they are given, and their factors follow the products
        decay, read = _decays(gate, paths)
        readers = _in_turn(query, key)
        scores, system = _apart(_product(key, readers.T, None, C))
        decay *= key_norm[:, None]
        scores, system = scores * decay * query_norm[None, :], system * decay * key_norm[None, :]
        recent = _pending_scores(writers, readers, C)
        held = _read_state(pool, place, readers, C) * exp(earlier)
        of_query, of_key = read * query_norm[None, :], read * key_norm[None, :]

    value = load_tile(token_window(v, span, head, C.value_dim, C.tokens, C.value_width), 0, 0)
    opening = load_tile(token_window(z, span, head, C.value_dim, C.tokens, C.value_width), 0, 0)
    o, held = _apart(_product(_pending_updates(pool, place, pending, C).T, recent, held, C))
    residual = (arrived(value).T - held * of_key) * beta
    if C.tokens < 16:
        updates, o = _substitute(residual, o * of_query, scores, system * beta, paths)
    else:
        updates, o = _solve(residual, o * of_query, scores, system * beta, paths, C)
    new = step_window(pool.updates, place, end, C.value_dim, C.tokens, C.value_width, C)
    store_tile(new, pending, 0, updates.T)
    store_tile(outputs, 0, 0, gated_norm(o.T, arrived(opening), weights, eps, C))
    tl.debug_barrier()  # all threads have read the marks
    tl.store(mark(pool, place, PENDING_MARK), pending)
    tl.store(mark(pool, place, DRAFTED_MARK), span.length)
