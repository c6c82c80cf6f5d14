"""All that a launch depends on in a tensor, apart from its address. Plans are cached by it."""

from typing import Any, NamedTuple

import torch

ALIGNMENT = 16  # bytes: the widest load, and what Triton specialises a pointer on


class Metadata(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool

    def fresh(self, dtype: torch.dtype | None = None) -> "Metadata":
        """That of a new contiguous tensor of this shape."""
        strides = [1]
        for size in self.shape[:0:-1]:
            strides.append(strides[-1] * max(size, 1))
        return Metadata(self.shape, tuple(strides[::-1]), dtype or self.dtype, True)


def metadata_key(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The fields of each tensor's `Metadata`, or None, as plain tuples: those are quicker."""
    return tuple(
        [
            None if x is None else (x.shape, x.stride(), x.dtype, not x.data_ptr() % ALIGNMENT)
            for x in tensors
        ]
    )
