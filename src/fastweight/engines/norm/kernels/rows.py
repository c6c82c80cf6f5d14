"""The gated norm of a tile of whole rows, and its gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.activations import sigmoid
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, load_offset
from fastweight.tiles.strided import Strided, row_address


class Shape(NamedTuple):
    """A kernel argument: the hidden sizes of `[B, T, H, D]`."""

    rows: int
    heads: int
    sequences: Sequences


class Tile(NamedTuple):
    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    column: tl.tensor
    read: tl.tensor
    written: tl.tensor  # spare tokens too, which are read as zeros and so give zeros


@triton.jit
def _tile(shape: Shape, index: tl.tensor, C: tl.constexpr) -> Tile:
    row = (index * C.rows + tl.arange(0, C.rows)[:, None]).to(tl.uint32)
    sequences = shape.sequences
    tokens, heads = reveal(sequences.tokens).to(tl.uint32), reveal(shape.heads).to(tl.uint32)
    column, token = tl.arange(0, C.columns)[None, :], (row // heads % tokens).to(tl.int32)
    written = (row < reveal(shape.rows).to(tl.uint32)) & (column < C.width)
    read = written
    if sequences.offsets is not None:
        read &= token < load_offset(sequences, reveal(sequences.number))
    batch, head = (row // heads // tokens).to(tl.int32), (row % heads).to(tl.int32)
    return Tile(batch, token, head, column, read, written)


@triton.jit
def _load(x: Strided, tile: Tile) -> tl.tensor:
    address = row_address(x, tile.batch, tile.token, tile.head) + tile.column
    return tl.load(address, tile.read, 0.0).to(tl.float32)


@triton.jit
def _store(x: Strided, tile: Tile, values: tl.tensor) -> None:
    tl.store(row_address(x, tile.batch, tile.token, tile.head) + tile.column, values, tile.written)


@triton.jit
def _load_weight(weight, C: tl.constexpr) -> tl.tensor:
    if weight is None:
        values = 1.0
    else:
        column = tl.arange(0, C.columns)[None, :]
        values = tl.load(weight + column, column < C.width, 0.0).to(tl.float32)
    return values


@triton.jit
def _factor(x: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / C.width) + eps)


@triton.jit
def gated_norm(
    x: Strided, gate: Strided, weight, shape: Shape, eps: tl.tensor, out: Strided, C: tl.constexpr
) -> None:
    tile = _tile(shape, tl.program_id(0), C)
    values, raw = _load(x, tile), _load(gate, tile)
    opening = raw * sigmoid(raw) if C.silu else sigmoid(raw)
    _store(out, tile, values * _factor(values, eps, C) * _load_weight(weight, C) * opening)


@triton.jit
def gated_norm_backward(
    x: Strided,
    gate: Strided,
    weight,
    shape: Shape,
    eps: tl.tensor,
    d_out: Strided,
    dx: Strided,
    d_gate: Strided,
    shares,
    C: tl.constexpr,
) -> None:
    """`shares` is `[D, programs]`: each one's part of the weight's gradient."""
    scale, d_scale = _load_weight(weight, C), tl.zeros([C.rows, C.columns], tl.float32)
    first, tiles = tl.program_id(0) * C.tiles, tl.cdiv(reveal(shape.rows), C.rows).to(tl.int32)
    for index in range(first, tl.minimum(first + C.tiles, tiles)):
        tile = _tile(shape, index, C)
        values, raw, gradient = _load(x, tile), _load(gate, tile), _load(d_out, tile)
        factor, opening = _factor(values, eps, C), sigmoid(raw)
        if C.silu:
            slope = opening + raw * opening * (1 - opening)
            opening *= raw
        else:
            slope = opening * sigmoid(-raw)
        unit = values * factor
        _store(d_gate, tile, gradient * unit * scale * slope)
        d_scale += gradient * opening * unit
        d_unit = gradient * opening * scale
        along = tl.sum(d_unit * unit, 1, keep_dims=True) * (1.0 / C.width)
        _store(dx, tile, (d_unit - unit * along) * factor)
    if shares is not None:
        column = tl.arange(0, C.columns)
        address = shares + column.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        tl.store(address, tl.sum(d_scale, 0), column < C.width)
