"""SiLU and the sigmoid, for the PyTorch back ends."""

import torch
from torch import Tensor


def sigmoid(x: Tensor, invariant: bool | None) -> Tensor:
    """On a CPU, PyTorch's own rounds an element by where it lies in its tensor."""
    return x.neg().exp_().add_(1).reciprocal_() if invariant else x.sigmoid()


def silu(x: Tensor, invariant: bool | None) -> Tensor:
    return sigmoid(x, True).mul_(x) if invariant else torch.nn.functional.silu(x)


def silu_and_slope(x: Tensor, invariant: bool | None) -> tuple[Tensor, Tensor]:
    gate = sigmoid(x, invariant)
    value = x * gate
    return value, gate.add_(value.addcmul(value, gate, value=-1))
