"""What checks and back ends see in place of a tensor while a call is planned."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor

from fastweight.runtime.settings import BACKEND, INVARIANCE

ALIGNMENT = 16  # bytes: the widest load, and what Triton specialises a pointer on
T = TypeVar("T")


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in shape[::-1]:
        strides.append(stride)
        stride *= size or 1
    return tuple(strides[::-1])


@dataclass(eq=False)
class Buffer:
    """A tensor's metadata, with those of its methods that can be put in a plan.

    Code that takes a `Tensor` and uses no others works on a buffer too. At each call, tensor
    number `index` stands behind it. A view lies `offset` bytes into that, and `take` makes it.
    """

    plan: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    address: int = 0  # its remainder by `ALIGNMENT`, which is all that is known
    requires_grad: bool = False
    offset: int = 0
    take: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        self.index = len(self.plan.buffers)
        self.plan.buffers.append(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        raise TypeError("a buffer has no values")

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        return self.address

    def numel(self) -> int:
        return math.prod(self.shape)

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        """It is allocated before its first use, and freed after its last unless it is returned."""
        shape = tuple(shape)
        return Buffer(self.plan, shape, dense_strides(shape), dtype or self.dtype, self.device)

    def new_full(self, shape: Sequence[int], value: float, dtype: Any = None) -> "Buffer":
        x = self.new_empty(shape, dtype)
        self.plan.compute(Tensor.fill_, x, value)
        return x

    def to(self, dtype: torch.dtype) -> "Buffer":
        if dtype == self.dtype:
            return self
        return self.plan.compute(Tensor.to, self, dtype, like=self.new_empty(self.shape, dtype))

    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape)
        if self.strides == dense or 0 in self.shape:
            return True
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def contiguous(self) -> "Buffer":
        if self.is_contiguous():
            return self
        return self.plan.compute(Tensor.contiguous, self, like=self.new_empty(self.shape))

    def _viewed(self, take: Callable[[Tensor], Tensor]) -> "Buffer":
        """A view costs a kernel nothing but an offset. `take` may also turn out to copy."""
        whole = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        part = take(whole)
        if part.untyped_storage() is not whole.untyped_storage():
            return self.plan.compute(take, self, like=self.new_empty(part.shape))
        view = copy.copy(self)
        skipped = int(part.storage_offset()) * part.itemsize
        outer = self.take
        view.shape, view.strides, view.dtype = part.shape, part.stride(), part.dtype
        view.offset, view.address = self.offset + skipped, (self.address + skipped) % ALIGNMENT
        view.take = take if outer is None else lambda x: take(outer(x))
        return view

    def __getitem__(self, index: Any) -> "Buffer":
        return self._viewed(lambda x: x[index])

    def reshape(self, shape: Sequence[int]) -> "Buffer":
        """A leading axis of size 1 keeps its stride, as kernels are specialised by strides."""
        if self.shape == shape:
            return self
        result = self._viewed(lambda x: x.reshape(shape))
        if result.index == self.index:
            pairs = zip(self.shape[:-1], result.shape, strict=False)
            same = len([*takewhile(lambda sizes: sizes[0] == sizes[1], pairs)])
            result.strides = (*self.strides[:same], *result.strides[same:])
        return result

    def expand(self, *shape: int) -> "Buffer":
        return self._viewed(lambda x: x.expand(shape))

    def view(self, dtype: torch.dtype) -> "Buffer":
        return self._viewed(lambda x: x.view(dtype))


def is_tensor(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, (Buffer, Tensor))


def computed(function: Callable[..., T], x: Any, *others: Any, like: Any = None) -> T:
    """`function(x, *others)`. For a buffer, or a problem of buffers, that is put in their plan.

    `like()` gives empty results. By default there is one, with the shape and dtype of x.
    """
    if not isinstance(first := x[0] if isinstance(x, tuple) else x, Buffer):
        return function(x, *others)
    return first.plan.compute(function, x, *others, like=like() if like else x.new_empty(x.shape))


def nothing(*_: Any) -> None:
    """The `like` of a function that only writes to its arguments."""


def forced_backend(x: Any) -> str | None:
    """What `use_backend` says for the call that has the argument x."""
    return x.plan.settings.forced if isinstance(x, Buffer) else BACKEND.get()


def wanted_invariance(x: Any) -> bool | None:
    """The same for `batch_invariant`."""
    return x.plan.settings.invariant if isinstance(x, Buffer) else INVARIANCE.get()


def buffers_in(x: Any) -> list[Buffer]:
    """Those in nested tuples."""
    values = [x]
    for value in values:  # which grows
        if isinstance(value, tuple):
            values += value
    return [value for value in values if isinstance(value, Buffer)]


def with_tensors(x: Any, tensors: list[Any]) -> Any:
    """Nested tuples, with a call's tensors in place of their buffers."""
    if isinstance(x, Buffer):
        return tensors[x.index] if x.take is None else x.take(tensors[x.index])
    if isinstance(x, tuple):
        fields = [*x]
        for n, field in enumerate(x):  # calls would be most of the time
            if type(field) is Buffer and field.take is None:
                fields[n] = tensors[field.index]
            elif field is not None and isinstance(field, (Buffer, tuple)):
                fields[n] = with_tensors(field, tensors)
        return tuple.__new__(type(x), fields)
    return x
