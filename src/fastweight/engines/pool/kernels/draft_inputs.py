"""The kernel that convolves each draft token with its ancestors, and keeps what a commit needs."""

import triton
import triton.language as tl

from fastweight.engines.pool.kernels.layer import Weights, convolve, load_inputs, token_before
from fastweight.engines.pool.kernels.slots import SIDE_MARK, find_place, mark, window_of
from fastweight.engines.pool.storage import Storage
from fastweight.tiles.pools import Indices
from fastweight.tiles.sequences import Sequences, sequence_span
from fastweight.tiles.strided import Strided, row_address

TOKENS, CHANNELS = tl.constexpr(4), tl.constexpr(256)  # of a program


@triton.jit
def convolve_drafts(
    qkv: Strided,
    weights: Weights,
    sequences: Sequences,
    convolved: Strided,
    pool: Storage,
    slots: Indices,
    slot_count,
    parents: Indices | None,
    C: tl.constexpr,
) -> None:
    """One program per sequence and block of channels. The grid's second axis is over tokens."""
    BLOCKS: tl.constexpr = (C.channels + CHANNELS - 1) // CHANNELS
    place, block = find_place(slots, slot_count, C, BLOCKS), tl.program_id(0) % BLOCKS
    span, first = sequence_span(sequences, place.sequence, 1), tl.program_id(1) * TOKENS
    if (not place.is_real) | (span.length > C.max_draft) | (first >= span.length):
        return
    tokens, channels = first + tl.arange(0, TOKENS), block * CHANNELS + tl.arange(0, CHANNELS)
    window = window_of(pool, place, tl.load(mark(pool, place, SIDE_MARK)), C)
    exists, present = channels < C.channels, tokens < span.length
    inputs = load_inputs(qkv, window, span, tokens, channels, exists, C)
    x = convolve(qkv, weights, window, parents, place, span, tokens, channels, exists, C)

    rows, columns, inside = tokens[:, None], channels[None, :], present[:, None] & exists[None, :]
    tl.store(row_address(convolved, span.batch, span.start + rows, 0) + columns, x, inside)
    kept = place.slot * C.max_draft
    tl.store(pool.draft_inputs + (kept + rows) * C.channels + columns, inputs, inside)
    if block == 0:
        before = token_before(parents, place.sequence, tokens)
        tl.store(pool.draft_parents + kept + tokens, before, present)
