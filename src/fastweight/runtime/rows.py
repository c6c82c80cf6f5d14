"""Reading and writing rows of a tensor at indices that may be padding, with no synchronisation."""

import math

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _per_row(mask: Tensor, rows: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (rows.ndim - 1))


def read_rows(table: Tensor, indices: Tensor, wanted: Tensor) -> Tensor:
    """Zeros where a row is not wanted. Indices that are wanted are in range."""
    if table.shape[0] == 0:
        return table.new_zeros(indices.shape[0], *table.shape[1:])
    rows = table[indices.where(wanted, 0)]
    return rows.masked_fill_(~_per_row(wanted, rows), 0)


def overwrite(x: Tensor, values: Tensor) -> None:
    """`x.copy_(values)`, which alone would write and then raise if x was made in inference mode."""
    with torch.inference_mode(x.is_inference() or torch.is_inference_mode_enabled()):
        x.copy_(values)


@torch.inference_mode()  # in which the table may have been made
def write_rows(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
    """`table[indices] = rows`, for those that are wanted. Others may be writing to other rows.

    On a device PyTorch has no masked write, and putting back what was read would undo theirs. So
    each row's bits get an atomic addition: of what they lack, or of zero.
    """
    if table.numel() == 0 or rows.numel() == 0:
        return
    if table.is_cpu:
        if not wanted.all():
            indices, rows = tuple(axis[wanted] for axis in indices), rows[wanted]
        table[indices] = rows.to(table.dtype)
    else:
        _add_bits(table, indices, wanted, rows)


def _add_bits(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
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
