"""How much each token of a chunk reads of each earlier one.

A score is `Σ_c q[i,c] k[j,c] decay[j→i,c]`. Where the chunk's whole decay is mild, it splits into
a factor for the reader and one for the writer, and all scores are one product. Otherwise they are
taken by halving: pairs that straddle the middle of a block decay through that middle, so neither
factor is above 1.

The one product is always taken: with products in both arms of a branch, ptxas 12.8 derives one
arm's addresses from registers that only the other sets.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.bands import (
    decay_by_token,
    half_band,
    read_band,
    turns,
    write_band,
    writes_before,
)
from fastweight.tiles.decay import exp
from fastweight.tiles.layouts import tied
from fastweight.tiles.matmul import pair_product, rounded


class Factors(NamedTuple):
    """Some channels of one chunk, as `[tokens, channels]`."""

    query: tl.tensor
    key: tl.tensor
    gate: tl.tensor
    reader: tl.tensor  # the query, scaled, and decayed from the incoming state
    writer: tl.tensor  # the key, decayed to the outgoing state
    zero: tl.tensor  # an `unknown_zero`


@triton.jit
def factors_of(
    query: tl.tensor,
    key: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    like: tl.tensor,
    C: tl.constexpr,
) -> Factors:
    """Load and decay some channels. `like` is any product, whose layout the bands take."""
    read = decay_by_token(gate, read_band(zero, like, C), C)
    write = decay_by_token(gate, write_band(zero, like, C), C)
    query, key = tied(query, read), tied(key, read)
    return Factors(query, key, gate, query * (read * scale), key * write, zero)


@triton.jit
def _straddling(scores: tl.tensor, f: Factors, half: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Scores of pairs that straddle a block's middle. Later levels replace more distant ones."""
    turn = turns(C)
    factor = decay_by_token(f.gate, half_band(half, f.zero, f.writer, C), C)
    both = rounded(tl.where((turn & half)[:, None] != 0, f.query, f.key) * factor, C)
    earlier = turn[None, :] < (turn & -half)[:, None]
    return tl.where(earlier, pair_product(both, both.T, None, C), scores)


@triton.jit
def pair_scores(f: Factors, total: tl.tensor, scale: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Over these channels, whose gates sum to `total`. The diagonal, and all beyond it, is zero."""
    # A reader's and a writer's decay together count the whole chunk once too often.
    writer = rounded(f.writer * exp(-total)[None, :], C)
    scores = tl.where(writes_before(C), pair_product(rounded(f.reader, C), writer.T, None, C), 0.0)
    if tl.min(total) < C.mild_limit:
        scores = tl.zeros_like(scores)
        for level in tl.range(C.levels, num_stages=1):
            scores = _straddling(scores, f, 1 << level, C)
        scores *= scale
    return scores


@triton.jit
def with_own_scores(scores: tl.tensor, own: tl.tensor) -> tl.tensor:
    token = tl.arange(0, scores.shape[0])
    return tl.where(token[:, None] == token[None, :], own[:, None], scores)
