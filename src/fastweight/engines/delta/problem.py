"""One call of the engine, as its back ends receive it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.runtime.chunks import count_entries

_MOST_KEPT = 132  # the multiprocessors of the largest Hopper GPU


class Problem(NamedTuple):
    """Checked arguments. The first eight are differentiable, in the order of `Gradients`.

    For KDA, g is `[B, T, Hv, K]` and `dt_bias` `[Hv * K]`. The step engine also takes beta like v.
    """

    q: Tensor  # [B, T, Hk, K]
    k: Tensor  # [B, T, Hk, K]
    v: Tensor  # [B, T, Hv, V]
    g: Tensor  # [B, T, Hv], raw if there is an A_log
    beta: Tensor  # [B, T, Hv], raw if there is a beta_ceiling
    initial_state: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    normalize: bool = False
    beta_ceiling: int | None = None  # beta is this times the sigmoid of what is given
    state_v_first: bool = False
    batch_invariant: bool | None = None  # None leaves it to the environment
    lower_bound: float | None = None  # a raw gate is this times a sigmoid, and not a softplus

    @staticmethod
    def added_fields() -> int:
        """See `Op`."""
        return 1

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if self.v.dtype == torch.float64 else torch.float32

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        key_dim, (heads, value_dim) = self.k.shape[3], self.v.shape[2:]
        rows, columns = (value_dim, key_dim) if self.state_v_first else (key_dim, value_dim)
        return self.sequences, heads, rows, columns

    @property
    def flops(self) -> int:
        """A token reads the state with k, writes to it, and reads it with q."""
        return 6 * self.v.numel() * self.k.shape[3]

    def empty_results(self, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
        v, shape = self.v, self.state_shape
        final = v.new_empty(shape, dtype=self.state_dtype) if want_final_state else None
        return v.new_empty(v.shape), final

    def empty_kept_states(self, fill: float | None = None) -> Tensor:
        """The Hopper kernels', one for each CTA that takes gradients, whatever the batch's size."""
        (_, tokens, heads, _), packed = self.v.shape, self.cu_seqlens is not None
        chunks = count_entries(self.sequences, tokens, packed, 64)
        shape = torch.sym_min((chunks + 1) * heads, _MOST_KEPT), 128, 128
        if fill is None:
            return self.v.new_empty(shape, dtype=torch.float32)
        return self.v.new_full(shape, fill, dtype=torch.float32)

    def empty_gradients(self) -> "Gradients":
        return Gradients._make(None if x is None else x.new_empty(x.shape) for x in self[:8])

    def offsets(self) -> Tensor:
        """In int64, among the tokens of all rows."""
        if self.cu_seqlens is not None:
            return self.cu_seqlens.long()
        return torch.arange(self.v.shape[0] + 1, device=self.v.device) * self.v.shape[1]

    def packed(self) -> "Problem":
        """With the rows of a dense batch in one."""
        if self.cu_seqlens is not None:
            return self
        tokenwise = [x.flatten(0, 1)[None] for x in self[:5]]
        return Problem._make(tokenwise + list(self[5:]))._replace(cu_seqlens=self.offsets())

    def empty_states_at(self, positions: Tensor, owners: Tensor, dtype: torch.dtype) -> Tensor:
        return self.v.new_empty((owners.shape[0], *self.v.shape[2:], self.k.shape[3]), dtype=dtype)


class Gradients(NamedTuple):
    """Contiguous gradients in their inputs' dtypes. An absent input has none."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
