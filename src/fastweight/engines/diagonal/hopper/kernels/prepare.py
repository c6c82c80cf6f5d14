"""The work on the channels that decay, for all chunks in parallel."""

import triton.language as tl

from fastweight.engines.diagonal.hopper.kernels.pairs import (
    fetch_inputs,
    find_factors,
    load_bonus,
    new_inputs,
)
from fastweight.engines.diagonal.kernels.workspace import Prepared
from fastweight.tiles.hopper.ascent import store_rows
from fastweight.tiles.hopper.instructions import widened
from fastweight.tiles.hopper.names import async_copy, gl, jit, role_barrier
from fastweight.tiles.hopper.squares import BY_ROWS, square_at
from fastweight.tiles.hopper.wgmma import SQUARE, column_index, row_index
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import workspace_index, workspace_row


@jit
def _store_scores(buffer, row: gl.tensor, span: Span, scores: gl.tensor) -> None:
    """Without the quarter that is all zeros."""
    has_scores = (row_index(BY_ROWS)[:, None] >= 32) | (column_index(64, BY_ROWS)[None, :] < 32)
    rounded = gl.convert_layout(scores.to(buffer.dtype.element_ty), BY_ROWS)
    cells, exists = square_at(buffer, row, span)
    gl.store(cells, rounded, exists & has_scores)


@jit
def prepare_decay_runs(
    q: Strided,
    k: Strided,
    g: Strided,
    bonus,
    sequences: Sequences,
    prepared: Prepared,
    is_fused,
    scale: float,
    C: gl.constexpr,
) -> None:
    """One CTA per place and query head, with the results of `prepare_decays`."""
    SLICES: gl.constexpr = C.key_dim // 64
    if is_fused is not None:
        if gl.load(is_fused):
            return
    place, head = gl.program_id(0) // C.query_heads, gl.program_id(0) % C.query_heads
    for lap in tl.range(count_laps(sequences, place, 64), disable_licm=True):
        span = lap_chunk(sequences, place, lap, 64)
        if span.length > 0:
            index = workspace_index(sequences, head, span.entry)
            row = workspace_row(sequences, head, span)
            inputs = new_inputs(q, k, g, C.stages)
            fetch_inputs(inputs, 0, q, k, g, span, head, 0, C)
            async_copy.commit_group()
            scores = gl.zeros([64, 64], gl.float32, SQUARE)
            for part in range(SLICES):
                weights = load_bonus(bonus, head, 64 * part, C)
                async_copy.wait_group(0)
                role_barrier()
                if SLICES > 1:
                    if part + 1 < SLICES:
                        fetch_inputs(inputs, ~part & 1, q, k, g, span, head, 64 * (part + 1), C)
                        async_copy.commit_group()
                found = find_factors(inputs, part & 1, weights, scale, C)
                corner = row * C.key_dim + 64 * part
                store_rows(prepared.queries + corner, C.key_dim, found.reader, span)
                store_rows(prepared.keys + corner, C.key_dim, found.writer, span)
                LAYOUT: gl.constexpr = found.carry.type.layout
                channels = 64 * part + gl.arange(0, 64, LAYOUT)
                gl.store(prepared.carries + index * C.key_dim + channels, found.carry)
                scores += found.scores
            _store_scores(prepared.scores, row, span, scores)
            if prepared.residuals is not None:
                residuals = scores - widened(scores.to(gl.bfloat16))
                _store_scores(prepared.residuals, row, span, residuals)
