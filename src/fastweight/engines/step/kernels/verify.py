"""The kernel that finds a draft tree's outputs from one read of the state.

These are the chunk equations, with a token's ancestors in place of the tokens before it. With
`W = P B`, the outputs are `(read ⊙ Q - W (read ⊙ K)) S + W V`, so S meets a single product.

Products spread a NaN or an overflow in one token to all of a tree, and servers pad drafts with
stale memory. So a tree that has such an output is done again, a token at a time.
"""

import triton
import triton.language as tl

from fastweight.engines.step.kernels.walk import walk_block
from fastweight.engines.step.kernels.work import StepWork, find_work
from fastweight.tiles.decay import (
    RunningSum,
    base_2_gate,
    decay_between,
    decay_from_start,
    path_sum,
)
from fastweight.tiles.gates import Gates, activate_channel_gates, load_beta, load_gate
from fastweight.tiles.inverse import invert_unit_lower, split_lower
from fastweight.tiles.matmul import matmul, nearest_tf32, tf32_matmul
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.pools import Indices, Pool, state_addresses
from fastweight.tiles.scalars import load_scalars, per_channel
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.trees import ancestry
from fastweight.tiles.windows import load_tile, store_tile, token_window


@triton.jit
def _by_head(
    query: tl.tensor,
    key: tl.tensor,
    token: tl.tensor,
    gates: Gates,
    scale: tl.tensor,
    span: Span,
    head: tl.tensor,
    parents: Indices | None,
    sequence: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """W, and what multiplies S."""
    gate = load_gate(gates, span, head, token)[0]
    beta = load_beta(gates, span, head, token, C.beta_ceiling)[0]
    related = ancestry(parents, sequence, C.tokens)

    total = path_sum(gate, related)
    later = RunningSum(total.coarse[:, None], total.fine[:, None])
    decay = decay_between(later, RunningSum(total.coarse[None, :], total.fine[None, :]), True)
    query_norm = norm_factor(query, C.normalize)[:, None] * scale
    key_norm = norm_factor(key, C.normalize)
    reach = tl.where(related, decay * (beta * key_norm)[None, :], 0.0)
    system = matmul(key, key.T) * reach * key_norm[:, None]
    inverse = invert_unit_lower(split_lower(system, tl.float16))
    mixing = matmul(matmul(query, key.T) * reach * query_norm, inverse.to(tl.float32))
    read = decay_from_start(total, True)
    reader = query.to(tl.float32) * (read[:, None] * query_norm)
    reader = tf32_matmul(mixing * (read * -key_norm)[None, :], key, reader)
    return mixing, reader


@triton.jit
def _by_channel(
    query: tl.tensor,
    key: tl.tensor,
    token: tl.tensor,
    gates: Gates,
    scale: tl.tensor,
    span: Span,
    head: tl.tensor,
    parents: Indices | None,
    sequence: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same for a gate per channel. Pairs are summed over channels, a writer at a time."""
    channels = tl.arange(0, C.key_block)[None, :]
    present = token[:, None] < span.length
    source = per_channel(gates.g, channels)
    stored = load_scalars(source, span, head, token[:, None], present & (channels < C.key_dim))
    gate = activate_channel_gates(gates, stored, head, channels, present, C)[0]
    related = ancestry(parents, sequence, C.tokens)
    total = matmul(tl.where(related, 1.0, 0.0), base_2_gate(gate.to(tl.float32)))
    query = query * (norm_factor(query, C.normalize) * scale)[:, None]
    key = key * norm_factor(key, C.normalize)[:, None]
    scores = tl.zeros([C.tokens, C.tokens], tl.float32)
    system = tl.zeros_like(scores)
    for writer in tl.range(tl.minimum(span.length, C.tokens), num_stages=1):
        is_writer = token == writer
        since = total - tl.sum(tl.where(is_writer[:, None], total, 0.0), 0)[None, :]
        written = tl.sum(tl.where(is_writer[:, None], key, 0.0), 0)[None, :] * tl.exp2(since)
        is_pair = related & is_writer[None, :]
        scores = tl.where(is_pair, tl.sum(query * written, 1)[:, None], scores)
        system = tl.where(is_pair, tl.sum(key * written, 1)[:, None], system)
    beta = load_beta(gates, span, head, token, C.beta_ceiling)[0][None, :]
    inverse = invert_unit_lower(split_lower(system * beta, tl.float16))
    mixing, read = matmul(scores * beta, inverse.to(tl.float32)), tl.exp2(total)
    return mixing, tf32_matmul(-mixing, nearest_tf32(key * read), query * read)


@triton.jit
def verify_tree(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    sequences: Sequences,
    scale: float,
    out: Strided,
    pool: Pool,
    slots: Indices,
    parents: Indices | None,
    C: tl.constexpr,
) -> None:
    """One program per sequence and head."""
    sequence, head, _, span, slot, is_real = find_work(sequences, pool, slots, None, C.value_dim, C)
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    token, keys = tl.arange(0, C.tokens), tl.arange(0, C.key_block)[:, None]
    query = load_tile(
        token_window(q, span, head // C.group, C.key_dim, C.tokens, C.key_block), 0, 0
    )
    key = load_tile(token_window(k, span, head // C.group, C.key_dim, C.tokens, C.key_block), 0, 0)
    if C.channel_gate:
        mixing, reader = _by_channel(
            query, key, token, gates, scale, span, head, parents, sequence, C
        )
    else:
        mixing, reader = _by_head(query, key, token, gates, scale, span, head, parents, sequence, C)

    values = token_window(v, span, head, C.value_dim, C.tokens, C.value_block)
    outputs = token_window(out, span, head, C.value_dim, C.tokens, C.value_block)
    totals = tl.zeros([C.tokens], tl.float32)
    for first in tl.range(0, C.value_dim, C.value_block, num_stages=2):
        columns = first + tl.arange(0, C.value_block)[None, :]
        inside = (keys < C.key_dim) & (columns < C.value_dim) & is_real
        state = tl.load(state_addresses(pool, slot, 0, head, keys, columns), inside, 0.0)
        output = tf32_matmul(reader, state, tf32_matmul(mixing, load_tile(values, 0, first)))
        store_tile(outputs, 0, first, output)
        totals += tl.sum(output, 1)

    if (span.length > 0) & ~(tl.abs(tl.sum(totals)) < float("inf")):
        tl.debug_barrier()  # other threads have stored what this one now replaces
        length = tl.minimum(span.length, C.tokens)
        for column in tl.range(0, C.value_dim, C.value_block, num_stages=1, disable_licm=True):
            work = StepWork(sequence, head, column, span, slot, is_real)
            walk_block(q, k, v, gates, scale, out, pool, None, None, parents, work, length, C)
