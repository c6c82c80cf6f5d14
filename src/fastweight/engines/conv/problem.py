"""One call of the convolution, as its back ends receive it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments. The first four are differentiable, in the order of `Gradients`.

    A back end's `backward` also takes the output's cotangent as a tuple of runs of channels.
    """

    x: Tensor  # [B, T, D]
    weight: Tensor  # [D, W]
    bias: Tensor | None = None
    initial_state: Tensor | None = None  # [N, D, W - 1]
    cu_seqlens: Tensor | None = None
    ages: Tensor | None = None  # [B, T], without offsets: how many earlier inputs a token may see
    silu: bool = False
    unit_heads: int = 0  # so many heads of `head_dim` channels come first, and get the L2 norm
    head_dim: int = 0
    batch_invariant: bool | None = None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def reach(self) -> int:
        """How many earlier inputs a token reads."""
        return self.weight.shape[1] - 1

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.float64 if self.x.dtype == torch.float64 else torch.float32

    @property
    def flops(self) -> int:
        return 2 * self.x.numel() * self.weight.shape[1]

    def empty_results(self, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
        x, shape = self.x, (self.sequences, self.x.shape[2], self.weight.shape[1] - 1)
        return x.new_empty(x.shape), x.new_empty(shape) if want_final_state else None


class Gradients(NamedTuple):
    """Contiguous gradients in their inputs' dtypes. An absent input has none."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
