"""How much each token of a chunk reads of each earlier one, and the gradients of that.

A score is `Σ_c q[i,c] k[j,c] decay[j→i,c]`. Where the chunk's whole decay is mild, it splits into
a factor for the reader and one for the writer, and all scores are one product. Otherwise they are
taken by halving: pairs that straddle the middle of a block decay through that middle, so neither
factor is above 1.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fastweight.engines.diagonal.kernels.bands import (
    Decay,
    add_crossings,
    band,
    decay_in_half,
    rounded,
    turns,
)
from fastweight.tiles.decay import exp
from fastweight.tiles.matmul import matmul


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.precision == "fp16" and is_cuda():
        product = tl.dot(a, b, input_precision="tf32")
    else:
        product = matmul(a, b)
    return product


@triton.jit
def writes_before(C: tl.constexpr) -> tl.tensor:
    """Whether the column's token comes before the row's."""
    return turns(C)[None, :] < turns(C)[:, None]


@triton.jit
def _is_mild(decay: Decay, C: tl.constexpr) -> tl.tensor:
    return tl.min(decay.total) > C.mild_limit


@triton.jit
def _undo_total(decay: Decay) -> tl.tensor:
    """A reader's and a writer's decay together count the whole chunk once too often."""
    return exp(-decay.total)[None, :]


@triton.jit
def pair_scores(
    query: tl.tensor, key: tl.tensor, decay: Decay, scale: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Over these channels. The diagonal, and all beyond it, is zero."""
    reader, writer = rounded(query * (decay.read * scale), C), key * decay.write
    if _is_mild(decay, C):
        scores = _product(reader, rounded(writer * _undo_total(decay), C).T, C)
        scores = tl.where(writes_before(C), scores, 0.0)
    else:
        scores, turn = tl.zeros([C.chunk, C.chunk], tl.float32), turns(C)
        for level in tl.range(C.levels, num_stages=1):
            half = 1 << level
            reads = (turn & half) != 0
            factor = decay_in_half(decay.gate, half, reads, decay.read, C)
            both = rounded(tl.where(reads[:, None], query, key) * factor, C)
            # This is wrong for pairs that lie further apart, and their own level replaces it.
            earlier = turn[None, :] < (turn & -half)[:, None]
            scores = tl.where(earlier, _product(both, both.T, C), scores)
        scores *= scale
    return scores


@triton.jit
def add_pair_gradients(
    d_query: tl.tensor,
    d_key: tl.tensor,
    d_gate: tl.tensor,
    d_scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    decay: Decay,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`d_scores` is `rounded`, and mirrored so that a writer's row holds its readers."""
    turn = turns(C)
    if _is_mild(decay, C):
        write = decay.write * _undo_total(decay)
        reader, writer = rounded(query * decay.read, C), rounded(key * write, C)
        d_reader = _product(tl.where(writes_before(C), d_scores, 0.0), writer, C)
        d_query += d_reader * decay.read
        d_writer = _product(tl.where(turn[None, :] > turn[:, None], d_scores, 0.0), reader, C)
        d_key += d_writer * write
        # A path that starts after a gate must cancel, so both of its ends use the rounded tiles.
        started = d_writer * writer
        if C.exclusive:
            d_gate -= started
        d_gate = add_crossings(d_gate, d_reader * reader - started, C.chunk, True, C, True)
    else:
        for level in tl.range(C.levels, num_stages=1):
            half = 1 << level
            reads, opposite = (turn & half) != 0, (turn & -half) ^ half
            factor = decay_in_half(decay.gate, half, reads, decay.read, C)
            both = tl.where(reads[:, None], query, key)
            straddling = tl.where(band(opposite, opposite + half, C), d_scores, 0.0)
            d_both = _product(straddling, rounded(both * factor, C), C) * factor
            d_query += tl.where(reads[:, None], d_both, 0.0)
            d_key += tl.where(reads[:, None], 0.0, d_both)
            d_gate = add_crossings(d_gate, d_both * both, half, reads, C)
    return d_query, d_key, d_gate
