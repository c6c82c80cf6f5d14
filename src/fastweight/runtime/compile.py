"""Compiled kernels, cached by what Triton specialises on: never by a length or a batch size."""

import contextvars
import dataclasses
import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fastweight.runtime import unstable
from fastweight.runtime.buffer import Buffer, buffers_in, with_tensors
from fastweight.runtime.device import interpreting
from fastweight.runtime.miscompiles import miscompiled_wgmmas

Grid = tuple[int, int]
Arguments = dict[str, Any]  # of a kernel, by name

_PATIENCE = 3.0  # seconds of compiling before the user is told
_compiling = threading.Lock()


class CompileError(RuntimeError):
    """The installed Triton could not build a kernel, or built it wrongly."""

    @classmethod
    def of(cls, what: str, cause: BaseException) -> "CompileError":
        while cause.__cause__:
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        return cls(f"{type(cause).__name__} in {what}: {last_line}")


class Variant(NamedTuple):
    """One way to compile a kernel. `config` is the kernel's last argument.

    That is a frozen dataclass from a cached function: kernels are looked up by its identity.
    """

    config: Any
    warps: int
    registers: int | None = None  # a cap per thread, so that more programs fit at once
    starts_early: bool = False  # programmatic dependent launch: it waits for the kernel before it


class _Constants(str):
    """A config as a kernel sees it: every field is a compile-time constant.

    Its text is Triton's cache key, and goes into JSON if a compile hook is set, as servers do.
    """

    def __init__(self, config: Any) -> None:
        from triton.language import constexpr

        for name, value in vars(config).items():
            constant = _Constants(value) if dataclasses.is_dataclass(value) else value
            setattr(self, name, None if value is None else constexpr(constant))

    def __repr__(self) -> str:
        return str(self)


_constants = functools.cache(_Constants)


def _specialisation(arguments: Arguments, used: list[Buffer]) -> tuple[Hashable, ...]:
    """What Triton sees of arguments whose integers are hidden. Their buffers go to `used`."""
    seen: list[Any] = [*arguments]
    values = [*arguments.values()]
    for x in values:  # which grows
        if (kind := type(x)) is int:
            continue
        if kind is Buffer:
            used.append(x)
            seen += x.dtype, not x.address
        elif isinstance(x, tuple):
            values += x
            seen.append(kind)
        else:
            seen.append(kind if x is None or kind is float else x.value)
    return tuple(seen)


def _with_addresses(x: Any, source: str) -> str:
    """Python for the value `source`, which is like x, with addresses for its buffers."""
    if isinstance(x, Buffer):
        return f"tensors[(x := {source}).index].data_ptr() + x.offset"
    if not buffers_in(x):
        return "None" if x is None else source
    end = max(n for n, field in enumerate(x) if buffers_in(field)) + 1
    fields = (_with_addresses(x[n], f"{source}[{n}]") for n in range(end))
    return f"({', '.join(fields)},) + {source}[{end}:]"


class Kernel:
    """A Triton function in one variant, for arguments like `example`, on one device.

    Once `compile_kernels` has seen it, it `is_built`, and has `compiled` or a `failure`.
    """

    def __init__(self, function: Any, variant: Variant, device: Any, example: Arguments) -> None:
        self.function, self.variant, self._device = function, variant, device
        *self._names, _ = unstable.parameter_names(function)
        if unknown := example.keys() - self._names:
            raise KeyError(f"{function.__name__} has no parameters {sorted(unknown)}")
        self._example, self.is_built, self._is_loaded = example, interpreting(), False
        self.compiled: Any = None
        self.failure: CompileError | None = None
        self._launch: Callable[..., None] | None = None
        optional = {"maxnreg": variant.registers, "launch_pdl": variant.starts_early}  # not on AMD
        self._options = {"num_warps": variant.warps, "enable_fp_fusion": True}
        self._options |= {name: value for name, value in optional.items() if value}
        # Walking the arguments at every launch would take twice as long as this function.
        fields = (_with_addresses(example.get(name), f"named[{name!r}]") for name in self._names)
        self._addressed = eval(f"lambda named, tensors: ({', '.join(fields)},)")

    def _in_order(self, arguments: Arguments) -> tuple[Any, ...]:
        return tuple(map(arguments.get, self._names))

    def build(self) -> Any:
        arguments = *self._in_order(self._example), _constants(self.variant.config)
        return self.function.warmup(*arguments, grid=(1,), **self._options)

    def load(self) -> None:
        """Put it on the GPU, which must be current. Raises CompileError if it is of no use."""
        if not self._is_loaded and self.compiled is not None and self.failure is None:
            try:
                probe = self._addressed(self._example, defaultdict(lambda: torch.empty(0)))
                self._launch = unstable.direct_launcher(self.compiled, self._device, probe)
            except Exception as error:  # as when it needs more shared memory than there is
                self.failure = CompileError.of(self.function.__name__, error)
            self._is_loaded = True
        if self.failure:
            raise CompileError(*self.failure.args)

    def start(self, grid: Grid, arguments: Arguments, tensors: list[Any]) -> None:
        if self._launch is not None:
            return self._launch(grid, self._addressed(arguments, tensors))
        given = with_tensors(self._in_order(arguments), tensors)
        if interpreting():
            self.function[grid](*given, self.variant.config)
        else:
            launch = unstable.with_allocator(self._device, self.function[grid])
            launch(*given, _constants(self.variant.config), **self._options)


KERNELS: dict[Hashable, Kernel] = {}


def kernel_for(
    function: Any, variant: Variant, device: Any, arguments: Arguments, used: list[Buffer]
) -> Kernel:
    """The one that takes these arguments. Their buffers are added to `used`."""
    key = id(function), id(variant.config), variant[1:], device, _specialisation(arguments, used)
    return KERNELS.get(key) or KERNELS.setdefault(key, Kernel(function, variant, device, arguments))


@functools.cache
def _announce() -> None:
    logging.getLogger("fastweight").warning(
        "fastweight is compiling kernels for this layer, which can take a minute. "
        "Triton keeps them on disk for later runs."
    )


def _verify(kernel: Kernel) -> None:
    if kernel.compiled is not None and (addresses := miscompiled_wgmmas(kernel.compiled)):
        name = kernel.function.__name__
        kernel.failure = CompileError(f"ptxas miscompiled {name}, at {', '.join(addresses)}")


def _compile(kernels: list[Kernel]) -> None:
    import triton

    with ThreadPoolExecutor(len(kernels)) as pool:
        # Python's parser can fail when threads share it. What fails here is tried again below.
        with suppress(Exception), triton.AsyncCompileMode(pool, ignore_errors=True):
            for kernel in kernels:
                with suppress(Exception):
                    kernel.build()
        for kernel in kernels:
            try:
                # A new context, as the mode is a context variable that an error can leave set.
                kernel.compiled = contextvars.Context().run(kernel.build)
            except Exception as error:
                kernel.failure = CompileError.of(kernel.function.__name__, error)
        list(pool.map(_verify, kernels))
    for kernel in kernels:
        kernel.is_built = True


def compile_kernels(kernels: Iterable[Kernel]) -> None:
    """Those that are not built yet, side by side. Their machine code is checked."""
    with _compiling:
        if missing := [kernel for kernel in dict.fromkeys(kernels) if not kernel.is_built]:
            notice = threading.Timer(_PATIENCE, _announce)
            notice.start()
            try:
                contextvars.Context().run(_compile, missing)  # the caller may have a mode too
            finally:
                notice.cancel()
