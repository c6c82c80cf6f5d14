"""Reading and writing rows of a tensor at indices that may be padding, with no synchronisation."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _per_row(mask: Tensor, rows: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (rows.ndim - 1))


def first_rows(table: Any, count: int) -> Any:
    return table if table is None or table.shape[0] == count else table[:count]


def read_rows(table: Tensor, indices: Tensor, wanted: Tensor) -> Tensor:
    """Zeros where a row is not wanted. Indices that are wanted are in range."""
    if table.shape[0] == 0:
        return table.new_zeros(indices.shape[0], *table.shape[1:])
    rows = table[indices.where(wanted, 0)]
    return rows.masked_fill_(~_per_row(wanted, rows), 0)


def _writing(x: Tensor) -> AbstractContextManager[object]:
    """Outside inference mode, PyTorch writes to a tensor that was made in it, and then raises."""
    needed = not torch.compiler.is_compiling() and x.is_inference()
    return torch.inference_mode() if needed else nullcontext()


def overwrite(x: Tensor, values: Tensor) -> None:
    with _writing(x):
        x.copy_(values)


def write_rows(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
    """`table[indices] = rows`, for those that are wanted. Others may be writing to other rows."""
    if table.numel() == 0 or rows.numel() == 0:
        return
    with _writing(table):
        if torch.compiler.is_compiling():
            _put_back(table, indices, wanted, rows)
        elif not table.is_cpu:
            _add_bits(table, indices, wanted, rows)
        elif wanted.all():
            table[indices] = rows.to(table.dtype)
        else:
            table[tuple(axis[wanted] for axis in indices)] = rows[wanted].to(table.dtype)


def _put_back(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
    """For a compiler, which may rewrite the whole table anyway.

    A row that is not wanted repeats one that is or, if there is none, writes back what is there.
    """
    every = torch.arange(wanted.shape[0], device=wanted.device)
    chosen = every.where(wanted, wanted.int().argmax())
    wanted = wanted[chosen]
    index = tuple(axis[chosen].where(wanted, 0) for axis in indices)
    table[index] = rows[chosen].to(table.dtype).where(_per_row(wanted, rows), table[index])


def _add_bits(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
    """On a device PyTorch has no masked write, and putting back what was read would undo others'.

    So each row's bits get an atomic addition: of what they lack, or of zero.
    """
    axes, bits = len(indices), _BITS[table.itemsize]
    sizes, strides = table.shape[:axes], table.stride()[:axes]
    unit = math.gcd(*strides) or 1  # the indexed axes become one, of this stride
    steps = [stride // unit for stride in strides]
    count = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    flat = table.as_strided((count, *table.shape[axes:]), (unit, *table.stride()[axes:])).view(bits)
    index = torch.stack([axis.long() * step for axis, step in zip(indices, steps, strict=True)])
    index = index.sum(0).where(wanted, 0)
    lacking = rows.to(table.dtype).view(bits) - flat[index]
    flat.index_add_(0, index, lacking.masked_fill_(~_per_row(wanted, rows), 0))
