"""The parts of a mixer around its rule, for a tile of a few tokens of one head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.engines.pool.kernels.slots import Place
from fastweight.tiles.activations import sigmoid
from fastweight.tiles.decay import floored
from fastweight.tiles.gates import Gates, activate_channel_gates, load_gate
from fastweight.tiles.pools import Indices
from fastweight.tiles.scalars import load_scalars, per_channel
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided, row_address
from fastweight.tiles.trees import parent_of


class Weights(NamedTuple):
    """A kernel argument. They are contiguous."""

    convolution: torch.Tensor  # [D, W]
    bias: torch.Tensor | None
    norm: torch.Tensor | None


@triton.jit
def load_inputs(
    qkv: Strided,
    window,
    span: Span,
    tokens: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Tokens before the sequence's first are the window's. Those after its last are zeros."""
    rows = tokens[:, None]
    given = row_address(qkv, span.batch, span.start + rows, 0) + channels[None, :]
    inputs = tl.load(given, exists[None, :] & (rows >= 0) & (rows < span.length), 0.0)
    cells = window + (C.reach + rows) * C.channels + channels[None, :]
    kept = tl.load(cells, exists[None, :] & (rows < 0), 0.0)
    if kept.dtype != inputs.dtype:
        inputs, kept = inputs.to(tl.float32), kept.to(tl.float32)
    return inputs + kept


@triton.jit
def token_before(parents: Indices | None, sequence: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    before = tokens - 1
    if parents is not None:
        before = tl.where(tokens < 0, before, parent_of(parents, sequence, tokens))
    return before


@triton.jit
def convolve(
    qkv: Strided,
    weights: Weights,
    window,
    parents: Indices | None,
    place: Place,
    span: Span,
    tokens: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """With SiLU. Channels that do not exist are zeros."""
    total = tl.zeros([tokens.shape[0], channels.shape[0]], tl.float32)
    columns, inside = channels[None, :], exists[None, :]  # a vector would get another layout
    if weights.bias is not None:
        total += tl.load(weights.bias + columns, inside, 0.0).to(tl.float32)
    taps = tl.arange(0, C.taps)[None, None, :]
    cells = weights.convolution + columns[:, :, None] * (C.reach + 1) + taps
    filters = tl.load(cells, inside[:, :, None] & (taps <= C.reach), 0.0).to(tl.float32)
    for tap in tl.static_range(C.reach, -1, -1):
        inputs = load_inputs(qkv, window, span, tokens, channels, exists, C)
        total += inputs.to(tl.float32) * tl.sum(tl.where(taps == tap, filters, -0.0), 2)
        tokens = token_before(parents, place.sequence, tokens)
    return total * sigmoid(total)


@triton.jit
def key_channels(place: Place, PART: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Those of the head's query, or with `PART` 1 of its key, and which of them exist."""
    first = (PART * (C.value_heads // C.group) + place.head // C.group) * C.key_dim
    return first + tl.arange(0, C.key_block), tl.arange(0, C.key_block) < C.key_dim


@triton.jit
def value_channels(
    place: Place, columns: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = C.channels - (C.value_heads - place.head) * C.value_dim
    return first + columns, columns < C.value_dim


@triton.jit
def key_rows(
    qkv: Strided,
    weights: Weights,
    window,
    place: Place,
    span: Span,
    tokens: tl.tensor,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    channels, exists = key_channels(place, PART, C)
    return convolve(qkv, weights, window, None, place, span, tokens, channels, exists, C)


@triton.jit
def own_channels(place: Place, PART: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of q, k or v, those that this program keeps. The first head of a key keeps its q and k."""
    if PART == 2:
        channels, exists = value_channels(place, tl.arange(0, C.value_width), C)
    else:
        channels, exists = key_channels(place, PART, C)
        exists &= place.head % C.group == 0
    return channels, exists


@triton.jit
def move_window(following, qkv: Strided, window, place: Place, span: Span, C: tl.constexpr) -> None:
    """Fill the window that follows the span."""
    rows = tl.arange(0, C.window_rows)
    tokens = span.length - C.reach + rows
    inputs = ()
    for part in tl.static_range(3):  # the compiler moves no load past a store
        own = own_channels(place, part, C)
        inputs += (load_inputs(qkv, window, span, tokens, own[0], own[1], C),)
    for part in tl.static_range(3):
        own = own_channels(place, part, C)
        cells = following + rows[:, None] * C.channels + own[0][None, :]
        tl.store(cells, inputs[part], own[1][None, :] & (rows[:, None] < C.reach))


@triton.jit
def load_log_gates(
    gates: Gates, span: Span, head: tl.tensor, tokens: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`[tokens, 1]`, or for each key channel."""
    if C.channel_gate:
        channels, present = tl.arange(0, C.key_block)[None, :], tokens[:, None] < span.length
        source = per_channel(gates.g, channels)
        stored = load_scalars(source, span, head, tokens[:, None], present & (channels < C.key_dim))
        gate = activate_channel_gates(gates, stored, head, channels, present, C)[0]
    else:
        gate = load_gate(gates, span, head, tokens)[0][:, None]
    return floored(gate)


@triton.jit
def gated_norm(
    o: tl.tensor, z: tl.tensor, weights: Weights, eps: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Of `[tokens, all value channels]`."""
    columns, z = tl.arange(0, C.value_width)[None, :], z.to(tl.float32)
    y = o * tl.rsqrt(tl.sum(o * o, 1) * (1 / C.value_dim) + eps)[:, None] * sigmoid(z)
    if weights.norm is not None:
        y *= tl.load(weights.norm + columns, columns < C.value_dim, 0.0).to(tl.float32)
    return y * z if C.silu else y
