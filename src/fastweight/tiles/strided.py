"""Tensors with any strides but the last, as kernel arguments."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.runtime.buffer import ALIGNMENT
from fastweight.runtime.constants import MAX_ROW_STRIDE
from fastweight.tiles.integers import hide, reveal

STATE_ROWS = 2  # the row axis of `[sequence, head, row, width]`


class Strided(NamedTuple):
    """A `[batch, row, head, ...]` tensor. Strides are hidden and counted in `unit` elements.

    The compiler sees only `unit`, which tells it how wide its loads may be.
    """

    data: torch.Tensor
    batch: int
    row: int
    head: int
    unit: tl.constexpr


Sizes = tuple[int, ...]
constant = functools.cache(tl.constexpr)


def _is_readable(shape: Sizes, strides: Sizes, row_axis: int) -> bool:
    if shape[-1] > 1 and strides[-1] != 1:
        return 0 in shape
    return shape[row_axis] <= 1 or strides[row_axis] <= MAX_ROW_STRIDE or 0 in shape


def is_readable(x: torch.Tensor) -> bool:
    """Whether kernels can read a tensor's rows where they lie."""
    return _is_readable(x.shape, x.stride(), 1)


@functools.lru_cache(maxsize=1024)
def _fields(shape: Sizes, strides: Sizes, dtype: torch.dtype, row_axis: int) -> Any:
    if not _is_readable(shape, strides, row_axis):
        return None
    # An axis of size 1, or any of an empty tensor, may carry a meaningless stride. That must not
    # cost a recompile.
    width, empty = shape[3], 0 in shape
    batch, row, head = [
        max(strides[axis], width) if empty or shape[axis] == 1 else strides[axis]
        for axis in (0, row_axis, 3 - row_axis)
    ]
    unit = math.gcd(ALIGNMENT // dtype.itemsize, width, batch, row, head)
    if shape[row_axis] == 1:
        row = width
    return hide(batch // unit), hide(row // unit), hide(head // unit), constant(unit)


def strided(x: torch.Tensor | None, row_axis: int = 1) -> Any:
    """The `Strided` of a `[batch, row, head, width]` or, with `STATE_ROWS`, of a state.

    If kernels cannot read it where it lies, it is that of a contiguous copy.
    """
    if x is None:
        return None
    fields = _fields(x.shape, x.stride(), x.dtype, row_axis)
    return strided(x.contiguous(), row_axis) if fields is None else Strided(x, *fields)


def fits_tma(x: Strided) -> bool:
    """Whether a TMA descriptor can address it."""
    data, unit = x.data, x.unit.value
    vectors = unit * data.dtype.itemsize == ALIGNMENT and not data.data_ptr() % ALIGNMENT
    last = sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
    is_near = max(last, data.numel()) < unit << 31  # coordinates have 32 bits
    return vectors and is_near and x.row >= hide(data.shape[3] // unit)


@triton.jit
def row_address(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + (batch * reveal(x.batch) + row * reveal(x.row) + head * reveal(x.head)) * x.unit


@triton.jit
def row_stride(x: Strided) -> tl.tensor:
    return reveal(x.row).to(tl.int32) * x.unit
