"""Replacing functions in other libraries' modules, in a way that can be undone."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_MARK = "_fastweight_original"


class Patch:
    """What a patch replaced. `undo()`, or the end of a `with` block, puts it back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Function]] = []

    @property
    def replaced(self) -> list[str]:
        """The full names of the functions that it holds replaced."""
        return [
            f"{x.__module__}.{x.__name__}.{name}" if isinstance(x, type) else f"{x.__name__}.{name}"
            for x, name, _ in self._replaced
        ]

    def __repr__(self) -> str:
        return f"Patch(replaced={self.replaced})"

    def _replace(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """In a module or class. `make` gets the original. An earlier patch keeps what it has."""
        original = getattr(owner, name)
        if not hasattr(original, _MARK):
            # Its attributes would have `torch.compile` skip the replacement, or unwrap it.
            replacement = functools.wraps(original, updated=())(make(original))
            setattr(replacement, _MARK, original)
            setattr(owner, name, replacement)
            self._replaced.append((owner, name, replacement))

    def undo(self) -> None:
        """A function that someone else has replaced since is left as it is."""
        while self._replaced:
            owner, name, replacement = self._replaced.pop()
            if getattr(owner, name) is replacement:
                setattr(owner, name, getattr(replacement, _MARK))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
