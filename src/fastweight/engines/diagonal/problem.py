"""One call of the engine, as its back ends receive it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.runtime.chunks import count_chunk_states, count_entries

MAX_KEY_DIM = 256  # of the kernels. It bounds the channels that decay, and not the others


class Problem(NamedTuple):
    """`S ← diag(exp g) S + k vᵀ`, read as `o = scale · Sᵀ q`. Query head h reads `h // group`.

    With a bonus u, a token reads `S + diag(u) k vᵀ` before the update instead.

    A `transposed` problem reads `o = scale · S q`: q is as wide as v, and o, in the dtype of the
    state, as wide as k. That is decay on values, with the names of keys and values swapped. Its
    forward pass returns the softmax of o, and its backward pass takes the gradient of o itself.

    Products take the precision of v. The tensors that are as wide as k may have any float dtype.
    """

    q: Tensor  # [B, T, HQ, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, H, V]
    g: Tensor  # [B, T, H, K]
    initial_state: Tensor | None = None
    bonus: Tensor | None = None  # [H, K]
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    reverse: bool = False
    state_v_first: bool = False
    recurrent: bool = False  # whether short sequences may be walked a token at a time
    batch_invariant: bool | None = None  # None leaves it to the environment
    transposed: bool = False

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def sequences(self) -> int:
        return self.v.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.v.dtype, torch.float32)

    @property
    def chunk(self) -> int:
        return chunk_length(self.v.dtype, self.k.shape[3])

    @property
    def entries(self) -> int:
        packed = self.cu_seqlens is not None
        return count_entries(self.sequences, self.v.shape[1], packed, self.chunk)

    @property
    def flops(self) -> int:
        """A token writes to a state, and each of its query heads reads it."""
        return 2 * (1 + self.group) * self.v.numel() * self.k.shape[3]

    def empty_states(self, heads: int, dtype: torch.dtype) -> Tensor:
        """In the user's layout."""
        dims = self.k.shape[3], self.v.shape[3]
        rows, columns = dims[::-1] if self.state_v_first else dims
        return self.v.new_empty((self.sequences, heads, rows, columns), dtype=dtype)

    def empty_results(self, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
        final = self.empty_states(self.v.shape[2], self.state_dtype) if want_final_state else None
        if self.transposed:
            shape = *self.q.shape[:3], self.k.shape[3]
            return self.v.new_empty(shape, dtype=self.state_dtype), final
        return self.v.new_empty((*self.q.shape[:3], self.v.shape[3])), final

    def empty_gradients(self) -> "Gradients":
        tokenwise = (x.new_empty((*self.q.shape[:3], x.shape[3])) for x in self[:4])
        initial, heads = self.initial_state, self.q.shape[2]
        d_initial = None if initial is None else self.empty_states(heads, initial.dtype)
        d_bonus = None if self.bonus is None else self.bonus.new_empty(self.bonus.shape)
        return Gradients._make([*tokenwise, d_initial, d_bonus])

    @property
    def keeps_by_entry(self) -> bool:
        """The layout of `empty_chunk_states`, as in `tiles.workspaces`."""
        return self.cu_seqlens is None or self.initial_state is not None

    def empty_chunk_states(self, dtype: torch.dtype | None = None) -> Tensor:
        """For the state that enters each chunk. Every back end fills and reads the same format."""
        number = count_chunk_states(self.entries, self.v.shape[1], self.chunk, self.keeps_by_entry)
        shape = self.v.shape[2], number, self.v.shape[3], self.k.shape[3]
        return self.v.new_empty(shape, dtype=dtype)


def chunk_length(dtype: torch.dtype, key_dim: int) -> int:
    """An fp32 product is three of split operands, which fit in registers only in small tiles."""
    return 64 if dtype.itemsize == 2 else 32 if key_dim <= 128 else 16


class Gradients(NamedTuple):
    """Contiguous gradients in their inputs' dtypes. An absent input has none.

    They all have one head for each query head: a group's shares are left to be summed.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    initial_state: Tensor | None
    bonus: Tensor | None
