"""Tables of states and of indices into them, with any strides, as kernel arguments."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.runtime.buffer import ALIGNMENT
from fastweight.tiles.integers import hide, reveal
from fastweight.tiles.strided import constant


class Pool(NamedTuple):
    """`[rows, steps, heads]` states. Their sizes and strides, counted in `unit`, are hidden.

    The strides inside a state are constants, so that a thread's addresses share one register.
    """

    data: torch.Tensor
    rows: int
    steps: int
    row: int
    step: int
    head: int
    unit: tl.constexpr
    key: tl.constexpr
    value: tl.constexpr


class Indices(NamedTuple):
    """A `[sequences]` or `[sequences, columns]` table. The numbers are hidden."""

    data: torch.Tensor
    columns: int
    sequence: int
    column: int


def pool_of(x: torch.Tensor | None, v_first: bool) -> Pool | None:
    """`x` may lack the axis of steps."""
    if x is None:
        return None
    shape, strides = tuple(x.shape), x.stride()
    if len(shape) == 4:
        shape, strides = (shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:])
    # An axis of size 1, or any of an empty tensor, may carry a meaningless stride.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    outer = (0, 0, 0) if 0 in shape else strides[:3]
    unit = math.gcd(ALIGNMENT // x.dtype.itemsize, shape[3] * shape[4], *outer)
    constants = unit, *(strides[:2:-1] if v_first else strides[3:])
    sizes = shape[0], shape[1], *(stride // unit for stride in outer)
    return Pool._make([x, *map(hide, sizes), *map(constant, constants)])


def indices_of(x: torch.Tensor | None) -> Indices | None:
    if x is None:
        return None
    columns, stride = (x.shape[1], x.stride()[1]) if x.ndim == 2 else (1, 0)
    return Indices(x, hide(columns), hide(x.stride()[0]), hide(stride))


@triton.jit
def load_index(x: Indices, sequence: tl.tensor, column: tl.tensor) -> tl.tensor:
    """As an int64, and -1 outside the table."""
    address = x.data + sequence * reveal(x.sequence) + column * reveal(x.column)
    return tl.load(address, (column >= 0) & (column < reveal(x.columns)), -1).to(tl.int64)


@triton.jit
def state_addresses(
    pool: Pool, row: tl.tensor, step: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor
):
    first = row * reveal(pool.row) + step * reveal(pool.step) + head * reveal(pool.head)
    within = keys.to(tl.int64) * pool.key + values.to(tl.int64) * pool.value
    return pool.data + first * pool.unit + within
