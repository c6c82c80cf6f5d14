"""What a pool holds. A slot's state is the one last written, and then its *pending* steps.

A step is `S ← diag(exp g) S + k uᵀ`. A call that finds `DEFERRED` or more of them *folds* them into
the written state first. A draft's steps follow the pending ones, and count only once committed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DEFERRED = 8
# A slot's marks, which each value head has for itself: no program reads what another writes.
PENDING = 0  # steps
SIDE = 1  # which of the two windows is current. Heads that share a key read it together
DRAFTED = 2  # tokens


class Storage(NamedTuple):
    """Contiguous tensors. Their last slot is none of the user's: padding may write to it."""

    states: Tensor  # [slots, Hv, V, K]
    keys: Tensor  # [slots, Hv, steps, K]
    updates: Tensor  # [slots, Hv, steps, V]
    log_gates: Tensor  # [slots, Hv, steps, K or 1]
    windows: Tensor  # [slots, 2, W - 1, D]: the convolution's last inputs, oldest first
    draft_inputs: Tensor  # [slots, max_draft, D]
    draft_parents: Tensor  # [slots, max_draft]
    marks: Tensor  # [slots, Hv, 3]

    @property
    def spare_slot(self) -> int:
        return self.states.shape[0] - 1

    @property
    def max_draft(self) -> int:
        return self.draft_parents.shape[1]

    @property
    def key_heads(self) -> int:
        _, heads, value_dim, key_dim = self.states.shape
        return (self.windows.shape[3] - heads * value_dim) // (2 * key_dim)

    @property
    def channel_gate(self) -> bool:
        return self.log_gates.shape[3] > 1

    def pair_shapes(self, count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the mixer's states for that many slots, key-first."""
        _, heads, value_dim, key_dim = self.states.shape
        _, _, reach, channels = self.windows.shape
        return (count, channels, reach), (count, heads, key_dim, value_dim)

    def empty_pair(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        conv_shape, shape = self.pair_shapes(slots.shape[0])
        return self.windows.new_empty(conv_shape), self.keys.new_empty(shape)


def new_storage(
    slots: int,
    heads: int,
    dims: tuple[int, int],
    *,
    gates: int,
    window: tuple[int, int],
    max_draft: int,
    dtype: torch.dtype,
    conv_dtype: torch.dtype,
    device: torch.device | str | int | None,
) -> Storage:
    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(slots + 1, *shape, dtype=dtype, device=device)

    (key_dim, value_dim), steps = dims, DEFERRED - 1 + max(max_draft, 1)
    wide = torch.promote_types(dtype, torch.float32)
    return Storage(
        states=zeros(dtype, heads, value_dim, key_dim),
        keys=zeros(wide, heads, steps, key_dim),
        updates=zeros(wide, heads, steps, value_dim),
        log_gates=zeros(wide, heads, steps, gates),
        windows=zeros(conv_dtype, 2, *window),
        draft_inputs=zeros(conv_dtype, max_draft, window[1]),
        draft_parents=zeros(torch.int32, max_draft),
        marks=zeros(torch.int32, heads, 3),
    )
