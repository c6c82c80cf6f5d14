"""Running host code that launches kernels, with all that it could need compiled at its first call.

A job is a function whose first argument is a `Stage`, and which writes only to tensors that it
makes. When it meets a kernel that is not compiled, it is rehearsed: run once for each of its
schedules with no launch and no workspace. Their kernels are then compiled side by side.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from fastweight.runtime.device import interpreting
from fastweight.runtime.launch import Grid, Launcher, Variant, compile_all
from fastweight.runtime.metadata import ALIGNMENT

P = ParamSpec("P")
R = TypeVar("R")

_launchers: dict[Hashable, Launcher] = {}


class _NotCompiled(Exception):
    pass


def _specialisation(x: Any) -> Hashable:
    """What Triton sees of an argument. Integers are hidden, and floats are never specialised."""
    if isinstance(x, Tensor):
        return x.dtype, not x.data_ptr() % ALIGNMENT
    if isinstance(x, tuple):
        return tuple([_specialisation(field) for field in x if type(field) is not int])
    return float if isinstance(x, float) else getattr(x, "value", x)


class Stage:
    """`schedule` is None for a real run, and otherwise the number of the one being rehearsed."""

    def __init__(self, schedule: int | None = None) -> None:
        self.schedule = schedule
        self.wanted: dict[Hashable, Any] = {}

    def workspace(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Flat memory that only kernels touch."""
        size = math.prod(shape) if self.schedule is None else 1
        return like.new_empty(size or 1, dtype=dtype)

    def launch(
        self, kernel: Any, variant: Variant, device: torch.device, grid: Grid, *arguments: Any
    ) -> None:
        key = id(kernel), variant, device, _specialisation(arguments)
        if self.schedule is not None:
            self.wanted[key] = Launcher(kernel, device, variant), grid, arguments, 0
        elif launcher := _launchers.get(key):
            launcher(grid, arguments)
        elif interpreting():
            Launcher(kernel, device, variant)(grid, arguments)
        else:
            raise _NotCompiled


def rehearsed(schedules: int) -> Callable[[Callable[Concatenate[Stage, P], R]], Callable[P, R]]:
    """Turn a job into a function of its other arguments."""

    def decorate(job: Callable[Concatenate[Stage, P], R]) -> Callable[P, R]:
        @functools.wraps(job)
        def run(*arguments: P.args, **keywords: P.kwargs) -> R:
            try:
                return job(Stage(), *arguments, **keywords)
            except _NotCompiled:
                pass
            wanted: dict[Hashable, Any] = {}
            for stage in map(Stage, range(schedules)):
                job(stage, *arguments, **keywords)
                wanted |= stage.wanted
            compile_all(list(wanted.values()))
            for key, (launcher, *_) in wanted.items():
                _launchers.setdefault(key, launcher)
            del wanted, stage
            return job(Stage(), *arguments, **keywords)

        return run

    return decorate
