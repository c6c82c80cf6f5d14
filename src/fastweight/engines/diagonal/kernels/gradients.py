"""The gradients of all that is as wide as k. A gate's is the sum of the paths that cross it.

The kernel runs twice, compiled for mild and for hard decay, and each takes its own chunks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.channels import (
    ChunkWork,
    Sums,
    add_bonus_shares,
    count_works,
    find_work,
    halving_level,
    load_carry,
    load_channels,
    store_channels,
    sum_over_values,
)
from fastweight.engines.diagonal.kernels.workspace import load_bonus
from fastweight.tiles.bands import (
    add_crossings,
    decay_by_channel,
    finite_gates,
    read_band,
    turns,
    write_band,
    writes_before,
)
from fastweight.tiles.layouts import tied, widened
from fastweight.tiles.matmul import diagonal, pair_product, rounded
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import ChunkStates


class _Chunk(NamedTuple):
    query: tl.tensor
    key: tl.tensor
    gate: tl.tensor
    carry: tl.tensor
    d_own: tl.tensor  # of each token's score with itself
    bonus: tl.tensor


@triton.jit
def _by_one_product(
    x: _Chunk,
    sums: Sums,
    work: ChunkWork,
    dq: Strided | None,
    dk: Strided,
    dg: Strided,
    C: tl.constexpr,
) -> None:
    """To fit in registers, each result is stored as soon as it is known."""
    d_scores = rounded(tl.where(writes_before(C), sums.scores, 0.0), C)
    reads, writes, undo = read_band(0, sums.scores, C), write_band(0, sums.scores, C), 1 / x.carry
    key = widened(x.key, sums.scores, 1)
    writer = rounded(key * decay_by_channel(x.gate, writes, C) * undo, C)
    d_reader = pair_product(writer, d_scores.T, sums.readers, C)
    read = decay_by_channel(x.gate, reads, C)
    if dq is not None:
        store_channels(
            dq, work, d_reader * read + x.d_own * x.bonus * widened(x.key, sums.scores, 2), C
        )
    reader = rounded(widened(x.query, sums.scores, 1) * read, C)

    # A path that starts after a gate must cancel, so both of its ends use the rounded tiles.
    d_writer = pair_product(reader, d_scores, None, C)
    started = d_writer * writer
    d_gate = tl.broadcast_to(sums.carry * x.carry, started.shape)
    d_gate = d_gate - started if C.exclusive else d_gate
    d_gate = add_crossings(d_gate, d_reader * reader - started, reads, C, True)
    d_gate = add_crossings(d_gate, sums.writers * x.carry * writer, writes, C)
    store_channels(dg, work, d_gate, C)
    d_key = (sums.writers + d_writer * undo) * decay_by_channel(x.gate, writes, C, 1)
    store_channels(dk, work, d_key + x.d_own * x.bonus * widened(x.query, sums.scores, 2), C)


@triton.jit
def _by_halving(
    x: _Chunk,
    sums: Sums,
    work: ChunkWork,
    dq: Strided | None,
    dk: Strided,
    dg: Strided,
    C: tl.constexpr,
) -> None:
    d_scores = rounded(sums.scores, C)
    d_scores = tl.where(writes_before(C), d_scores, tied(d_scores.T, sums.scores))
    reads, writes = read_band(0, sums.scores, C), write_band(0, sums.scores, C)
    d_query = sums.readers * decay_by_channel(x.gate, reads, C)
    d_key = sums.writers * decay_by_channel(x.gate, writes, C)
    d_gate = tl.broadcast_to(sums.carry * x.carry, d_key.shape)
    d_gate = add_crossings(d_gate, d_query * widened(x.query, sums.scores, 1), reads, C)
    key = widened(x.key, sums.scores, 1)
    d_query += x.d_own * x.bonus * key
    d_gate = add_crossings(d_gate, d_key * key, writes, C)
    d_key += x.d_own * x.bonus * widened(x.query, sums.scores, 2)
    for level in tl.range(C.levels, num_stages=1, disable_licm=True):
        is_reader = (turns(C) >> level & 1)[None, :] != 0
        both = tl.where(is_reader, widened(x.query, sums.scores, 3), widened(x.key, sums.scores, 3))
        band, factor, decayed, d_decayed = halving_level(
            1 << level, sums.scores, d_scores, both, x.gate, C
        )
        d_query = tl.where(is_reader, d_query + d_decayed * factor, d_query)
        d_key = tl.where(is_reader, d_key, d_key + d_decayed * factor)
        d_gate = add_crossings(d_gate, d_decayed * decayed, band, C, C.pairs != "bf16")
    store_channels(dg, work, d_gate, C)
    store_channels(dk, work, d_key, C)
    if dq is not None:
        store_channels(dq, work, d_query, C)


@triton.jit
def decay_gradients(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    bonus,
    d_out: Strided,
    sequences: Sequences,
    carries,
    states: ChunkStates,
    d_states: ChunkStates,
    dq: Strided | None,
    dk: Strided,
    dg: Strided,
    bonus_shares,
    scale: float,
    C: tl.constexpr,
) -> None:
    if not C.halves:
        clear_spare_tokens(dq, sequences, C.query_heads, C.key_dim)
        clear_spare_tokens(dk, sequences, C.query_heads, C.key_dim)
        clear_spare_tokens(dg, sequences, C.query_heads, C.key_dim)
    for lap in tl.range(count_works(sequences, C), disable_licm=True):
        work = find_work(sequences, lap, C)
        carry, mild = load_carry(carries, sequences, work, C)
        if (work.span.length > 0) & (mild != C.halves):
            query, key = load_channels(q, work, work.head, C), load_channels(k, work, work.owner, C)
            weights = load_bonus(bonus, work.head, work.column, C.key_slice, C)[:, None]
            gate = load_channels(g, work, work.owner, C)
            sums = sum_over_values(v, d_out, sequences, states, d_states, work, scale, C)
            gate = tied(gate, sums.readers)
            d_own = diagonal(sums.scores)[None, :]
            if bonus is not None:
                paths = d_own * widened(query, sums.scores, 0) * widened(key, sums.scores, 0)
                channels = work.column + tl.arange(0, C.key_slice)
                add_bonus_shares(bonus_shares, channels, tl.sum(paths, 1), C.key_block, C)
            chunk = _Chunk(query, key, finite_gates(gate), carry, d_own, weights)
            if C.halves:
                _by_halving(chunk, sums, work, dq, dk, dg, C)
            else:
                _by_one_product(chunk, sums, work, dq, dk, dg, C)
