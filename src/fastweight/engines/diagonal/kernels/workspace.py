"""The buffers that the kernels hand to each other, laid out as in `tiles.workspaces`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.bands import turns
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import Window, load_tile, open_window, token_window
from fastweight.tiles.workspaces import ChunkStates


class Prepared(NamedTuple):
    """All that the scans need of a chunk and that does not depend on the state, by query head."""

    queries: torch.Tensor | None  # [heads, tokens, key_block]: scaled, decayed from the start
    keys: torch.Tensor  # the same, decayed to the end
    scores: torch.Tensor | None  # [heads, tokens, chunk]
    residuals: torch.Tensor | None  # the same: what bf16 drops of them, for dv
    carries: torch.Tensor  # [heads, entries, key_block], fp32: the decay, for fp32 inputs its log


@triton.jit
def cells(
    buffer, index: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The addresses of the first columns of one of a buffer's tiles."""
    within = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, COLUMNS)[None, :]
    return buffer + index * (ROWS * WIDTH) + within


@triton.jit
def row_window(
    buffer, row: tl.tensor, length: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr
) -> Window:
    """The prepared queries or keys of `length` tokens from that row on."""
    origin = buffer + row * C.key_block
    return open_window(origin, C.key_block, length, C.key_block, C.chunk, COLUMNS, C.tma)


@triton.jit
def _locate_scores(
    buffer, row: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A quarter of the scores is all zeros, and is neither written nor read."""
    late, exists = turns(C) >= C.chunk // 2, tl.arange(0, C.chunk) < length
    has_scores = exists[:, None] & (late[:, None] | ~late[None, :])
    return cells(buffer + row * C.chunk, 0, C.chunk, C.chunk, C.chunk), has_scores


@triton.jit
def load_scores(buffer, row: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    addresses, exist = _locate_scores(buffer, row, length, C)
    return tl.load(addresses, exist, 0.0)


@triton.jit
def store_scores(
    buffer, row: tl.tensor, length: tl.tensor, scores: tl.tensor, C: tl.constexpr
) -> None:
    addresses, exist = _locate_scores(buffer, row, length, C)
    tl.store(addresses, scores, exist)


@triton.jit
def state_window(
    states: ChunkStates, index: tl.tensor, height: tl.tensor, COLUMNS: tl.constexpr, C: tl.constexpr
) -> Window:
    """One chunk's `[value_dim, key_dim]` state. A height of 0 drops writes."""
    origin = states.data + index * (C.value_dim * C.key_dim)
    return open_window(origin, C.key_dim, height, C.key_dim, C.value_block, COLUMNS)


@triton.jit
def key_window(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> Window:
    return token_window(x, span, head, C.key_dim, C.chunk, C.key_slice)


@triton.jit
def value_window(x: Strided, span: Span, head: tl.tensor, C: tl.constexpr) -> Window:
    return token_window(x, span, head, C.value_dim, C.chunk, C.value_block)


@triton.jit
def load_keys(
    x: Strided, span: Span, head: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Some channels of a chunk of q, k or g."""
    tile = load_tile(key_window(x, span, head, C), 0, column)
    return tile.to(tl.float32) if tile.dtype == tl.float64 else tile


@triton.jit
def load_bonus(
    bonus, head: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The weights with which a token reads its own key."""
    if bonus is None:
        weights = tl.full([WIDTH], 1.0, tl.float32)
    else:
        channels = column + tl.arange(0, WIDTH)
        weights = tl.load(bonus + head * C.key_dim + channels, channels < C.key_dim, 0.0)
    return weights.to(tl.float32)
