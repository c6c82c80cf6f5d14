"""Decaying a state in PyTorch. A rounded `exp(g)` would be wrong alike at every weak gate."""

from typing import NamedTuple

import torch
from torch import Tensor

_WEAK = -3.0  # below it, `S + S expm1(g)` cancels


class Decay(NamedTuple):
    """`exp(gate) = (1 + loss) * rest`. On a CPU, a `rest` of all ones is None."""

    loss: Tensor
    rest: Tensor | None

    @classmethod
    def of(cls, gate: Tensor) -> "Decay":
        if gate.is_cpu and gate.numel() and gate.min().item() >= _WEAK:
            return cls(gate.expm1(), None)
        weak = gate.clamp_min(_WEAK)
        return cls(weak.expm1(), (gate - weak).exp_())

    def at(self, *index: int | slice | Tensor) -> "Decay":
        return Decay(self.loss[index], None if self.rest is None else self.rest[index])

    def transposed(self) -> "Decay":
        return Decay(self.loss.mT, None if self.rest is None else self.rest.mT)

    def apply(self, state: Tensor, out: Tensor | None = None) -> Tensor:
        """`out` may be the state."""
        out = torch.addcmul(state, state, self.loss, out=out)
        return out if self.rest is None else out.mul_(self.rest)
