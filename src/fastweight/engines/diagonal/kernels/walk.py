"""The kernel that steps through tokens in fp32, for decoding."""

import triton
import triton.language as tl

from fastweight.engines.diagonal.kernels.workspace import load_bonus
from fastweight.tiles.decay import decayed
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span, sequence_span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.states import load_state, store_state
from fastweight.tiles.strided import Strided, row_address


@triton.jit
def _locate(x: Strided, span: Span, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return row_address(x, span.batch, span.start + token, head)


@triton.jit
def _load(
    x: Strided,
    span: Span,
    token: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return tl.load(_locate(x, span, token, head) + channels, channels < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _softmax_of_sum(parts, keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, C.part_block)[:, None]
    logits = tl.load(parts + part * C.key_block + keys[None, :], part < C.parts, 0.0)
    logits = tl.where(keys < C.key_dim, tl.sum(logits, 0), -float("inf"))
    weights = tl.exp(logits - tl.max(logits))
    return weights / tl.sum(weights)


@triton.jit
def walk_decays(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    bonus,
    sequences: Sequences,
    initial: Strided | None,
    final: Strided | None,
    out: Strided | None,
    logits,
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per sequence, query head and block of value channels.

    `logits` joins the two passes of slot attention, as `[tokens, query heads, parts, key_block]`.
    Without `out` the problem is transposed, and each program writes its part of them. With `out`,
    the queries are the softmax of the parts' sum, and are written to `q`.
    """
    BLOCKS: tl.constexpr = (C.value_dim + C.value_block - 1) // C.value_block
    pair, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    sequence, head, column = pair // C.query_heads, pair % C.query_heads, block * C.value_block
    span, owner = sequence_span(sequences, sequence, C.chunk), head // C.group
    keys, values = tl.arange(0, C.key_block), column + tl.arange(0, C.value_block)
    state = load_state(initial, sequence, owner, column, C)
    for step in range(span.length):
        token = span.length - 1 - step if C.reverse else step
        key = _load(k, span, token, owner, keys, C.key_dim)[None, :]
        gate = _load(g, span, token, owner, keys, C.key_dim)[None, :]
        written = _load(v, span, token, owner, values, C.value_dim)[:, None] * key
        moved = decayed(state, gate, C.precision == "fp32") + written
        seen = (
            state + written * load_bonus(bonus, head, 0, C.key_block, C)[None, :]
            if C.exclusive
            else moved
        )
        state = moved

        if logits is not None:
            row = span.batch * reveal(sequences.tokens) + span.start + token
            parts = logits + (row * C.query_heads + head) * (C.parts * C.key_block)
        if out is None:
            part = tl.sum(seen * _load(q, span, token, head, values, C.value_dim)[:, None], 0)
            tl.store(parts + block * C.key_block + keys, part * scale)
        else:
            if logits is None:
                query = _load(q, span, token, head, keys, C.key_dim)
            else:
                query = _softmax_of_sum(parts, keys, C)
                tl.store(
                    _locate(q, span, token, head) + keys, query, (keys < C.key_dim) & (block == 0)
                )
            result = tl.sum(seen * query[None, :], 1) * scale
            tl.store(_locate(out, span, token, head) + values, result, values < C.value_dim)
    if head % C.group == 0:
        store_state(final, sequence, owner, column, state, C)
    clear_spare_tokens(out, sequences, C.query_heads, C.value_dim)
    if logits is not None and out is not None:
        clear_spare_tokens(q, sequences, C.query_heads, C.key_dim)
