"""The output of a problem whose values decay."""

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.channels import (
    count_works,
    find_work,
    halving_level,
    load_carry,
    load_channels,
    store_channels,
    sum_over_values,
)
from fastweight.tiles.bands import (
    decay_by_channel,
    finite_gates,
    read_band,
    turns,
    write_band,
    writes_before,
)
from fastweight.tiles.decay import exp
from fastweight.tiles.layouts import widened
from fastweight.tiles.matmul import diagonal, pair_product, rounded
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import ChunkStates


@triton.jit
def read_transposed(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    sequences: Sequences,
    carries,
    states: ChunkStates,
    out: Strided,
    scale: float,
    C: tl.constexpr,
) -> None:
    """`scale * S q`, the gradient of a query whose cotangent is q. In one tile, its softmax."""
    clear_spare_tokens(out, sequences, C.query_heads, C.key_dim)
    for lap in tl.range(count_works(sequences, C), disable_licm=True):
        work = find_work(sequences, lap, C)
        if work.span.length > 0:
            key = load_channels(k, work, work.owner, C)
            gate = load_channels(g, work, work.owner, C)
            carry, mild = load_carry(carries, sequences, work, C)
            sums = sum_over_values(v, q, sequences, states, None, work, scale, C)
            gate, key = finite_gates(gate), widened(key, sums.scores, 0)
            weights = rounded(tl.where(writes_before(C), sums.scores, 0.0), C)
            writer = (
                key
                * decay_by_channel(gate, write_band(0, sums.scores, C), C)
                * tl.where(mild, 1 / carry, 0.0)
            )
            result = pair_product(rounded(writer, C), weights.T, sums.readers, C)
            result *= decay_by_channel(gate, read_band(0, sums.scores, C), C)
            result += diagonal(sums.scores)[None, :] * key
            if not mild:
                for level in tl.range(C.levels, num_stages=1):
                    _, factor, _, read = halving_level(
                        1 << level, sums.scores, weights, key, gate, C
                    )
                    is_reader = (turns(C) >> level & 1)[None, :] != 0
                    result = tl.where(is_reader, result + read * factor, result)
            if C.key_dim <= C.key_slice:
                exists = tl.arange(0, C.key_slice)[:, None] < C.key_dim
                result = tl.where(exists, result, -float("inf"))
                result = exp(result - tl.max(result, 0)[None, :])
                result *= (1 / tl.sum(result, 0))[None, :]
            store_channels(out, work, result, C)
