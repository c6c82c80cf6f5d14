"""Tensors with any strides but the last, as kernel arguments."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.runtime.constants import MAX_ROW_STRIDE
from fastweight.runtime.metadata import ALIGNMENT, Metadata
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


Strides = tuple[int, int, int, tl.constexpr]  # the fields of a `Strided` after its data


class Layout(NamedTuple):
    strides: Strides
    unit: int
    fits_copy_engine: bool  # whether a tensor descriptor can address it


def is_readable(x: Metadata, row_axis: int = 1) -> bool:
    """Whether kernels can read a tensor where it lies. Otherwise it must be made contiguous."""
    if len(x.shape) == 3 or 0 in x.shape:  # `Scalars` take any strides
        return True
    if x.shape[-1] > 1 and x.strides[-1] != 1:
        return False
    return len(x.shape) == 1 or x.shape[row_axis] == 1 or x.strides[row_axis] <= MAX_ROW_STRIDE


def layout_of(x: Metadata, row_axis: int = 1) -> Layout:
    """The layout of a readable `[batch, row, head, width]`, or with `STATE_ROWS` of a state."""
    width = x.shape[3]
    # An axis of size 1, or any of an empty tensor, may carry a meaningless stride. That must not
    # cost a recompile.
    batch, row, head = (
        x.strides[axis] if x.shape[axis] > 1 and 0 not in x.shape else max(x.strides[axis], width)
        for axis in (0, row_axis, 3 - row_axis)
    )
    unit = math.gcd(ALIGNMENT // x.dtype.itemsize, width, batch, row, head)
    if x.shape[row_axis] == 1:
        row = width
    strides = hide(batch // unit), hide(row // unit), hide(head // unit), tl.constexpr(unit)
    vectors = x.aligned and unit * x.dtype.itemsize == ALIGNMENT
    return Layout(strides, unit, vectors and row >= width)


@functools.lru_cache(maxsize=1024)
def _strides_of(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, row_axis: int
) -> Strides | None:
    x = Metadata(shape, strides, dtype, True)
    return layout_of(x, row_axis).strides if is_readable(x, row_axis) else None


def as_strided(x: torch.Tensor, row_axis: int = 1) -> Strided:
    """`x` where it lies or, if kernels cannot read it there, a contiguous copy."""
    strides = _strides_of(x.shape, x.stride(), x.dtype, row_axis)
    return as_strided(x.contiguous(), row_axis) if strides is None else Strided(x, *strides)


@triton.jit
def row_address(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + (batch * reveal(x.batch) + row * reveal(x.row) + head * reveal(x.head)) * x.unit


@triton.jit
def row_stride(x: Strided) -> tl.tensor:
    return reveal(x.row).to(tl.int32) * x.unit
