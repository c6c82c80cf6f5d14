"""Seeded numbers for the cases' arguments."""

import math
from typing import Any

import torch

Arguments = dict[str, Any]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


class Noise:
    """Seeded normal numbers. Small tensors are the same on every device; large ones are quick."""

    def __init__(self, seed: int, device: torch.device | str) -> None:
        self._on_host = torch.Generator().manual_seed(seed)
        self._device, kind = device, "cpu" if device == "meta" else device
        self._on_device = torch.Generator(kind).manual_seed(seed + 2**31)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self._device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        source = self._on_host if math.prod(shape) < 2**21 else self._on_device
        numbers = torch.randn(shape, generator=source, device=source.device, dtype=dtype)
        return numbers.to(self._device)


def describe_lengths(lengths: tuple[int, ...]) -> str:
    if 0 < 2 * len(real := tuple(filter(None, lengths))) < len(lengths):
        return f"{describe_lengths(real)} padded to {len(lengths)}"
    return f"{len(lengths)} mixed" if len(set(lengths)) > 1 else f"{len(lengths)}x{lengths[0]}"
