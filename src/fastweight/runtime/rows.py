"""Reading and writing rows of a tensor at indices that may be padding, with no synchronisation."""

import torch
from torch import Tensor


def _per_row(mask: Tensor, rows: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (rows.ndim - 1))


def read_rows(table: Tensor, indices: Tensor, wanted: Tensor) -> Tensor:
    """Zeros where a row is not wanted. Indices that are wanted are in range."""
    if table.shape[0] == 0:
        return table.new_zeros(indices.shape[0], *table.shape[1:])
    rows = table[indices.where(wanted, 0)]
    return rows.where(_per_row(wanted, rows), 0)


def write_rows(table: Tensor, indices: tuple[Tensor, ...], wanted: Tensor, rows: Tensor) -> None:
    """`table[indices] = rows`, for those that are wanted.

    The others repeat a write that is wanted or, if there is none, write back what is there.
    """
    if table.numel() == 0 or rows.numel() == 0:
        return
    every = torch.arange(wanted.shape[0], device=wanted.device)
    chosen = every.where(wanted, wanted.int().argmax())
    wanted = wanted[chosen]
    index = tuple(axis[chosen].where(wanted, 0) for axis in indices)
    table[index] = rows[chosen].to(table.dtype).where(_per_row(wanted, rows), table[index])
