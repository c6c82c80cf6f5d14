"""The work on the channels that decay, for all chunks in parallel."""

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.pairs import factors_of, pair_scores, with_own_scores
from fastweight.engines.diagonal.kernels.workspace import (
    Prepared,
    cells,
    load_bonus,
    load_keys,
    row_window,
    store_scores,
)
from fastweight.tiles.bands import finite_gates, unknown_zero
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.layouts import tied
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import store_tile
from fastweight.tiles.workspaces import workspace_index, workspace_row


@triton.jit
def prepare_decays(
    q: Strided | None,
    k: Strided,
    g: Strided,
    bonus,
    sequences: Sequences,
    prepared: Prepared,
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per place and query head. Without `q`, only what the state needs."""
    place, head = tl.program_id(0) // C.query_heads, tl.program_id(0) % C.query_heads
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            index = workspace_index(sequences, head, span.entry)
            row = workspace_row(sequences, head, span)
            scores, own = tl.zeros([C.chunk, C.chunk], tl.float32), tl.zeros([C.chunk], tl.float32)
            for column in tl.range(0, C.key_block, C.key_slice, num_stages=1):
                weights = load_bonus(bonus, head, column, C.key_slice, C)
                stored = load_keys(g, span, head // C.group, column, C)
                key = load_keys(k, span, head // C.group, column, C)
                if q is None:
                    query = key  # a stand-in, whose uses are dropped
                else:
                    query = load_keys(q, span, head, column, C)
                    key = tied(key, query)
                    own += tl.sum(query * weights[None, :] * key, 1)
                gate = finite_gates(stored)
                zeros = tl.zeros([C.chunk, 16], tl.bfloat16)
                like = tl.dot(zeros, tl.zeros([16, C.chunk], tl.bfloat16))
                f = factors_of(query, key, gate, scale, unknown_zero(column), like, C)
                total = tl.sum(gate.to(tl.float32), 0)
                carries = cells(prepared.carries, index, 1, C.key_block, C.key_slice)
                carry = total if C.precision == "fp32" else tl.exp(total)
                tl.store(carries + column, carry[None, :])
                keys = row_window(prepared.keys, row, span.length, C.key_slice, C)
                store_tile(keys, 0, column, f.writer)
                if q is not None:
                    queries = row_window(prepared.queries, row, span.length, C.key_slice, C)
                    store_tile(queries, 0, column, f.reader)
                    scores += pair_scores(f, total, scale, C)
            if q is not None:
                scores = with_own_scores(scores, own * scale)
                if prepared.residuals is not None:
                    high = scores.to(tl.bfloat16)
                    store_scores(prepared.residuals, row, span.length, scores - high, C)
                    scores = high
                store_scores(prepared.scores, row, span.length, scores, C)
