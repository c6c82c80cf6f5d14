"""What a user sets beside a call's arguments: the back end, batch invariance and checking."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fastweight.runtime.unstable import read_variable, variable_key

BACKENDS = ("auto", "torch", "triton", "hopper")
_VARIABLES = [variable_key(f"FASTWEIGHT_{x}") for x in ("BACKEND", "BATCH_INVARIANT", "CHECK")]
_lock = threading.Lock()


class _Blocks:
    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self.latest: Any = None


class _Setting(threading.local):
    """A thread's own block wins. Autograd recomputes on threads that have none, and see others'."""

    def __init__(self, shared: _Blocks) -> None:
        self.own, self.shared = _Blocks(), shared

    def get(self) -> Any:
        return self.shared.latest if self.own.latest is None else self.own.latest

    def block(self, value: Any) -> Iterator[None]:
        """Blocks may end in any order, and on any thread."""
        own, previous = self.own, self.own.latest
        if torch.compiler.is_compiling():  # it only becomes an argument in the graph
            own.latest = value
            yield
            own.latest = previous
            return
        with _lock:
            token = object()
            for blocks in own, self.shared:
                blocks.latest = blocks.values[token] = value
        try:
            yield
        finally:
            with _lock:
                for blocks in own, self.shared:
                    del blocks.values[token]
                    blocks.latest = next(reversed(blocks.values.values()), None)


BACKEND, INVARIANCE = _Setting(_Blocks()), _Setting(_Blocks())


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the back end "torch", "triton" or "hopper", or restore the choice with "auto".

    It overrides `FASTWEIGHT_BACKEND`, for this thread and for those without a block of their own. A
    backward pass uses the setting that its forward pass had. A forced back end raises ValueError
    for a call that it cannot serve, and RuntimeError for a kernel that does not compile.
    """
    yield from BACKEND.block(_known(name, "name"))


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Make a sequence's results the same, bit for bit, whatever else is in its batch.

    Long sequences are then not split in time, so a batch of a few is slower. It overrides
    `FASTWEIGHT_BATCH_INVARIANT`, and threads and backward passes see it as they see `use_backend`.
    """
    if not isinstance(enabled, bool):
        raise ValueError(f"enabled: expected True or False, got {enabled!r}")
    yield from INVARIANCE.block(enabled)


class Settings(NamedTuple):
    """As they were when a call began. A plan reads no others, as a thread may change them."""

    forced: str | None
    invariant: bool | None
    backend_variable: str | None
    invariant_variable: str | None
    check_variable: str | None

    @classmethod
    def decoded(cls, forced: str | None, invariant: bool | None, *variables: Any) -> "Settings":
        return cls(forced, invariant, *(None if x is None else os.fsdecode(x) for x in variables))

    def default_backend(self) -> str:
        return _known(self.backend_variable or "auto", "FASTWEIGHT_BACKEND")

    def default_invariance(self) -> bool:
        if (value := self.invariant_variable or "0") not in ("0", "1"):
            raise ValueError(f"FASTWEIGHT_BATCH_INVARIANT: expected 0 or 1, got {value!r}")
        return value == "1"


def current_settings() -> tuple[Any, ...]:
    """What `Settings.decoded` takes."""
    return BACKEND.get(), INVARIANCE.get(), *map(read_variable, _VARIABLES)
