"""Replacing functions in other libraries' modules, in a way that can be undone."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
_MARK = "_fastweight_original"


class Patch:
    """What a patch replaced. `undo()`, or the end of a `with` block, puts it back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[ModuleType, str, Function]] = []

    def _replace(self, module: ModuleType, name: str, make: Callable[[Function], Function]) -> None:
        """`make` gets the original. What an earlier patch replaced stays with that patch."""
        original = getattr(module, name)
        if not hasattr(original, _MARK):
            # Its attributes would have `torch.compile` skip the replacement, or unwrap it.
            replacement = functools.wraps(original, updated=())(make(original))
            setattr(replacement, _MARK, original)
            setattr(module, name, replacement)
            self._replaced.append((module, name, replacement))

    def undo(self) -> None:
        """A function that someone else has replaced since is left as it is."""
        while self._replaced:
            module, name, replacement = self._replaced.pop()
            if getattr(module, name) is replacement:
                setattr(module, name, getattr(replacement, _MARK))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
