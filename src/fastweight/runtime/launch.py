"""Compiling and launching Triton kernels with little work on the host."""

import contextvars
import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastweight.runtime.backends import CompileError
from fastweight.runtime.device import interpreting
from fastweight.runtime.miscompiles import refuse_miscompiled


class Variant(NamedTuple):
    """One way to compile a kernel. `config` is a frozen dataclass, the kernel's last argument."""

    config: Any
    warps: int
    registers: int | None = None  # a cap per thread, so that more programs fit at once
    starts_early: bool = False  # the kernel itself waits for the one before it in the stream


class _Constants:
    """A config as a kernel sees it: every field is a compile-time constant."""

    def __init__(self, config: Any) -> None:
        self._name = repr(config)
        for name, value in vars(config).items():
            constant = _Constants(value) if dataclasses.is_dataclass(value) else value
            setattr(self, name, None if value is None else tl.constexpr(constant))

    def __repr__(self) -> str:
        return self._name  # Triton's cache key


_constants = functools.cache(_Constants)


Grid = tuple[int, int]
Build = tuple[Any, Variant, Sequence[Any]]  # a kernel, how to compile it, and for what arguments


def _build(kernel: Any, variant: Variant, arguments: Sequence[Any]) -> Any:
    options = {"num_warps": variant.warps, "enable_fp_fusion": True}
    if variant.registers is not None:
        options["maxnreg"] = variant.registers
    if variant.starts_early:
        options["launch_pdl"] = True
    try:
        return kernel.warmup(*arguments, _constants(variant.config), grid=(1,), **options)
    except Exception as error:
        raise CompileError.of(kernel.__name__, error) from error


def compile_kernels(builds: Sequence[Build]) -> list[Any]:
    """The compiled kernels, built side by side. Their machine code is checked."""

    def build_all() -> list[Any]:
        if len(builds) > 1:
            # Python's parser can fail when threads share it. What fails here is tried again below.
            pool = ThreadPoolExecutor(len(builds))
            with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for build in builds:
                    _build(*build)
        return [_build(*build) for build in builds]

    # The mode is a context variable. The caller may have its own, and an error leaves ours set.
    kernels = contextvars.Context().run(build_all)
    refuse_miscompiled(kernels)
    return kernels


def _scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    """Memory for the tensor descriptors that a kernel builds. Torch aligns it to 512 bytes."""
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _start(compiled: Any, grid: Grid, device: int, arguments: tuple[Any, ...]) -> None:
    triton.set_allocator(_scratch)
    stream = torch._C._cuda_getCurrentRawStream(device)
    # As `compiled[grid](...)` does, without the launch hooks. The last None stands for the config.
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    run(*grid, 1, stream, function, metadata, None, None, None, *arguments, None)


class Launcher:
    """Launches a kernel on `device`, which must be current, for arguments of one specialisation.

    Triton inspects every argument at every launch, which takes longer than a small kernel runs. A
    launcher does that once, so its owner keeps one for each combination of dtypes, alignments and
    absent arguments. The first call compiles all variants, so no later batch size has to wait.
    """

    def __init__(self, kernel: Any, device: torch.device, *variants: Variant) -> None:
        self.kernel, self.variants, self._device = kernel, variants, device.index
        self._compiled: list[Any] | None = None

    @property
    def is_ready(self) -> bool:
        return self._compiled is not None

    def builds(self, arguments: Sequence[Any]) -> list[Build]:
        return [(self.kernel, variant, arguments) for variant in self.variants]

    def __call__(self, grid: Grid, arguments: tuple[Any, ...], variant: int = 0) -> None:
        """An empty grid runs nothing."""
        if self._compiled is None:
            if interpreting():
                self.kernel[grid](*arguments, self.variants[variant].config)
                return
            self._compiled = compile_kernels(self.builds(arguments))
        if grid[0] and grid[1]:
            # Triton's allocator is a context variable, and the caller's own stays as it is.
            context = contextvars.copy_context()
            context.run(_start, self._compiled[variant], grid, self._device, arguments)


Launch = tuple[Launcher, Grid, tuple[Any, ...], int]  # a launcher and what it is called with


def compile_all(launches: Sequence[Launch]) -> None:
    """Compile all kernels of some launches side by side, and launch none."""
    if not interpreting():
        distinct = {launcher: arguments for launcher, _, arguments, _ in launches}
        compile_kernels([b for one, args in distinct.items() for b in one.builds(args)])


def launch_all(launches: Sequence[Launch]) -> None:
    if not launches[-1][0].is_ready:
        compile_all(launches)
    for launcher, grid, arguments, variant in launches:
        launcher(grid, arguments, variant)
