"""One call of the gated norm, as its back ends receive it."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Checked arguments. The first three are differentiable, in the order of `Gradients`."""

    x: Tensor  # [..., D]
    gate: Tensor  # like x
    weight: Tensor | None = None  # [D]
    cu_seqlens: Tensor | None = None  # for x of [1, T, H, D]. Only its end matters
    eps: float = 1e-6
    silu: bool = True  # or else the sigmoid
    batch_invariant: bool | None = None

    @property
    def flops(self) -> int:
        """Only products of matrices and convolutions are counted."""
        return 0

    def empty_results(self, want_final_state: bool = False) -> tuple[Tensor]:
        return (self.x.new_empty(self.x.shape),)


class Gradients(NamedTuple):
    """Contiguous gradients in their inputs' dtypes. An absent input has none."""

    x: Tensor
    gate: Tensor
    weight: Tensor | None
