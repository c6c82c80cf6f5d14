"""The gradients of g, beta, `A_log` and `dt_bias`, from the sums of `chunk_gradients`.

As the last kernel of a backward pass, it also clears every gradient's spare tokens.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.config import Layer
from fastweight.engines.delta.kernels.workspace import (
    CARRIED,
    CROSSING,
    FEEDS_STATE,
    FEEDS_TOKENS,
    KEY_READS_STATE,
    QUERY_READS_STATE,
    SUMS,
    Vectors,
    load_vector,
)
from fastweight.runtime.compile import Variant
from fastweight.tiles.decay import is_reset
from fastweight.tiles.gates import Gates, load_beta, load_gate
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.scalars import Scalars, store_scalars
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.spare import clear_spare_scalars, clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.workspaces import workspace_index, workspace_row


@dataclass(frozen=True)
class GateConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    heads: int  # of one program
    chunk: int
    beta_ceiling: int | None


@functools.cache
def gate_variant(layer: Layer, chunk: int) -> Variant:
    heads = math.gcd(layer.value_heads, 8)
    sizes = layer.key_heads, layer.value_heads, layer.key_dim, layer.value_dim
    return Variant(GateConfig(*sizes, heads, chunk, layer.beta_ceiling), -(-heads // 2))


class Sums(NamedTuple):
    """Those of `workspace`, as `[heads, tokens]`."""

    crossing: tl.tensor
    reads_state: tl.tensor  # by the query and by the key
    feeds_tokens: tl.tensor
    feeds_state: tl.tensor
    carried: tl.tensor


@triton.jit
def clear_spare_gradients(
    dq: Strided,
    dk: Strided,
    dv: Strided,
    dg: Scalars,
    d_beta: Scalars,
    sequences: Sequences,
    KEY_HEADS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    clear_spare_tokens(dq, sequences, KEY_HEADS, C.key_dim)
    clear_spare_tokens(dk, sequences, KEY_HEADS, C.key_dim)
    clear_spare_tokens(dv, sequences, C.value_heads, C.value_dim)
    clear_spare_scalars(dg, sequences, C.value_heads)
    clear_spare_scalars(d_beta, sequences, C.value_heads)


@triton.jit
def finish_gates(
    gates: Gates,
    sequences: Sequences,
    span: Span,
    head: tl.tensor,
    token: tl.tensor,
    sums: Sums,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: tl.constexpr,
) -> None:
    """Store a chunk's gradients. `head` is a column, and `token` a row.

    `d_parameters` is `[value heads, entries, 2]`: each chunk's share for `A_log` and `dt_bias`.
    """
    gate, gate_slope, by_rate = load_gate(gates, span, head, token)
    beta, beta_slope = load_beta(gates, span, head, token, C.beta_ceiling)
    store_scalars(d_beta, span, head, token, (sums.feeds_tokens + sums.feeds_state) * beta_slope)

    # A gate scales every path that starts before its token and ends at it or later. Only those
    # are summed: none is added and taken away again, so a small dg keeps its precision.
    leaving = sums.crossing + tl.cumsum(sums.feeds_state * beta, 1)
    earlier = tl.maximum(token - 1, 0).broadcast_to(leaving.shape)
    d_gate = tl.where(token > 0, tl.gather(leaving, earlier, 1), 0.0)
    d_gate += tl.cumsum(sums.reads_state, 1, reverse=True)
    d_gate += sums.carried * tl.exp(tl.sum(gate, 1, keep_dims=True))
    live = (token < span.length) & ~is_reset(gate)
    d_stored = tl.where(live, d_gate * gate_slope, 0.0)
    store_scalars(dg, span, head, token, d_stored)
    if d_parameters is not None:
        shares = d_parameters + 2 * workspace_index(sequences, head, span.entry)
        tl.store(shares, tl.sum(tl.where(live, d_gate * by_rate, 0.0), 1, keep_dims=True))
        tl.store(shares + 1, tl.sum(d_stored, 1, keep_dims=True))


@triton.jit
def gate_gradients(
    gates: Gates,
    sequences: Sequences,
    sums,
    dq: Strided,
    dk: Strided,
    dv: Strided,
    dg: Scalars,
    d_beta: Scalars,
    d_parameters,
    C: tl.constexpr,
) -> None:
    """One program per place and block of value heads, whose gates share a sector of memory."""
    BLOCKS: tl.constexpr = C.value_heads // C.heads
    clear_spare_gradients(dq, dk, dv, dg, d_beta, sequences, C.key_heads, C)
    place, token = tl.program_id(0) // BLOCKS, tl.arange(0, C.chunk)[None, :]
    head = tl.program_id(0) % BLOCKS * C.heads + tl.arange(0, C.heads)[:, None]
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            rows = Vectors(sums + workspace_row(sequences, head, span) * SUMS, token, span.length)
            found = Sums(
                crossing=load_vector(rows, CROSSING),
                reads_state=load_vector(rows, QUERY_READS_STATE)
                + load_vector(rows, KEY_READS_STATE),
                feeds_tokens=load_vector(rows, FEEDS_TOKENS),
                feeds_state=load_vector(rows, FEEDS_STATE),
                carried=load_vector(rows, CARRIED),
            )
            finish_gates(gates, sequences, span, head, token, found, dg, d_beta, d_parameters, C)
