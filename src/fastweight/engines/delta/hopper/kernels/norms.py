"""The L2 norm factors of q and k, as an fp32 `[B, key heads, T, 2]` buffer with q's first.

A scan has no registers to spare for a role that would find them quickly enough.
"""

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, token_window

NORM_TOKENS = tl.constexpr(32)  # of one CTA


@triton.jit
def norms_at(norms, sequences: Sequences, span: Span, key_head: tl.tensor, C: tl.constexpr):
    """The address of the span's first factor."""
    row = span.batch.to(tl.int64) * (C.value_heads // C.group) + key_head
    return norms + 2 * (row * reveal(sequences.tokens) + span.start)


@triton.jit
def _factors(x: Strided, span: Span, key_head: tl.tensor) -> tl.tensor:
    window = token_window(x, span, key_head, 128, NORM_TOKENS, 128)
    return norm_factor(load_tile(window, 0, 0), True)


@triton.jit
def norm_factors(q: Strided, k: Strided, sequences: Sequences, norms, C: tl.constexpr) -> None:
    """One CTA per row of the batch, block of tokens and key head."""
    KEY_HEADS: tl.constexpr = C.value_heads // C.group
    block, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    tokens = reveal(sequences.tokens).to(tl.int32)
    blocks = tl.cdiv(tokens, NORM_TOKENS)
    start = block % blocks * NORM_TOKENS
    span = Span(block // blocks, start, tokens - start, block)
    both = tl.join(_factors(q, span, key_head), _factors(k, span, key_head))
    token = tl.arange(0, NORM_TOKENS)[:, None]
    address = norms_at(norms, sequences, span, key_head, C) + (2 * token + tl.arange(0, 2)[None, :])
    tl.store(address, both, token < span.length)
