"""Tensors with one number per token and head, such as gates, as kernel arguments."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.tiles.integers import hide, reveal
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import is_readable


class Scalars(NamedTuple):
    """A `[B, T, heads]` tensor with any strides, which are hidden."""

    data: torch.Tensor
    batch: int
    token: int
    head: int


def scalars(x: torch.Tensor) -> Scalars:
    """With a fourth axis of channels, it addresses the first of them."""
    x = x if x.ndim == 3 or is_readable(x) else x.contiguous()
    strides = x.stride()
    return Scalars(x, hide(strides[0]), hide(strides[1]), hide(strides[2]))


@triton.jit
def per_channel(x: Scalars, channels: tl.tensor) -> Scalars:
    return Scalars(x.data + channels, x.batch, x.token, x.head)


@triton.jit
def _addresses(x: Scalars, span: Span, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    first = span.batch * reveal(x.batch) + span.start * reveal(x.token) + head * reveal(x.head)
    return x.data + first + rows * reveal(x.token)


@triton.jit
def load_scalars(
    x: Scalars, span: Span, head: tl.tensor, rows: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """Those rows of the span as they are stored, and zeros for the absent ones."""
    return tl.load(_addresses(x, span, head, rows), present, 0.0)


@triton.jit
def store_scalars(
    x: Scalars, span: Span, head: tl.tensor, rows: tl.tensor, values: tl.tensor
) -> None:
    tl.store(_addresses(x, span, head, rows), values, rows < span.length)
