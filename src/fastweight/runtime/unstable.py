"""Every private name of torch, Triton or Python, and the public way for a release that lacks it.

Triton's are looked up on use, as importing this library does not import Triton.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import operator
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _of_torch(path: str, otherwise: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _of_triton(module: str, path: str) -> Any:
    try:
        return operator.attrgetter(path)(importlib.import_module(f"triton.{module}"))
    except (ImportError, AttributeError):
        return None


def _possibly() -> bool:
    return True


def _share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _softmax_gradient(gradient: Tensor, weights: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return weights * (gradient - (gradient * weights).sum(axis, keepdim=True))


_dispatch_modes = _of_torch("_C._len_torch_dispatch_stack", _possibly)
_function_modes = _of_torch("_C._len_torch_function_stack", _possibly)
_jit_tracing = _of_torch("_C._is_tracing", vars(torch.jit)["is_tracing"])
_mode_stack = _of_torch("utils._python_dispatch._get_current_dispatch_mode_stack", list)
in_func_transform = _of_torch("_C._are_functorch_transforms_active", _possibly)
is_profiling = _of_torch("_C._autograd._profiler_enabled", _possibly)
profiled = _of_torch("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
share_memory = _of_torch("_C._is_alias_of", _share_storage)
softmax_gradient = _of_torch("_softmax_backward_data", _softmax_gradient)
current_gpu = _of_torch("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _of_torch(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# `os.environ.get` takes a microsecond to find that a variable is not set. These give bytes or text.
variable_key = getattr(os.environ, "encodekey", str) if hasattr(os.environ, "_data") else str
read_variable = getattr(os.environ, "_data", os.environ).get


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module may do more than its `forward`."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind, True) for kind in kinds)


def replace_kept_input(out: Tensor, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    """Of the `linear` that made `out`, unless it keeps none, or checkpointing or a hook has it."""
    product = out.grad_fn.next_functions[0][0] if out.grad_fn else None
    with contextlib.suppress(RuntimeError):
        if type(product).__name__ == "MmBackward0" and hasattr(product, "_raw_saved_self"):
            product._raw_saved_self.register_hooks(pack, unpack)  # type: ignore[union-attr]


def in_forward_ad() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer expects to see operators in the dispatcher."""
    return bool(
        _dispatch_modes()
        or _function_modes()
        or in_func_transform()
        or _jit_tracing()
        or in_forward_ad()
    )


@functools.cache
def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """From sizes, strides and a dtype to an empty tensor. `device` must be the current one."""
    return _of_torch(
        f"_C._dynamo.guards._empty_strided_{device.type}",
        lambda sizes, strides, dtype: torch.empty_strided(
            sizes, strides, dtype=dtype, device=device
        ),
    )


def share_flop_formulas(formulas: dict[Any, Any]) -> None:
    """With `FlopCounterMode`, once it is in use: importing it would import Triton.

    A counter copies the registry when it is made, so those that are running get them too.
    """
    if module := sys.modules.get("torch.utils.flop_counter"):
        for owner in module, *(getattr(mode, "counter", mode) for mode in _mode_stack()):
            for packet, formula in formulas.items():
                getattr(owner, "flop_registry", {}).setdefault(packet, formula)


def shared_memory_limit(device: torch.device) -> int:
    """The bytes that one program may use."""
    properties = _of_triton("runtime", "driver.active.utils.get_device_properties")
    if properties and (limit := properties(device.index).get("max_shared_mem")):
        return limit
    facts: Any = torch.cuda.get_device_properties(device)
    return getattr(facts, "shared_memory_per_block_optin", 0) or facts.shared_memory_per_block


def parameter_names(kernel: Any) -> list[str]:
    return getattr(kernel, "arg_names", None) or [*inspect.signature(kernel.fn).parameters]


def with_allocator(device: torch.device, launch: Callable[..., Any]) -> Callable[..., Any]:
    """`launch`, with memory for the TMA descriptors that its kernel builds.

    Triton's allocator is a context variable, so the caller's own stays as it is.
    """
    import triton

    allocate, context = allocator(device), contextvars.Context()
    context.run(triton.set_allocator, lambda size, *_: allocate((size,), (1,), torch.int8))
    return lambda *arguments, **options: context.copy().run(launch, *arguments, **options)


def direct_launcher(compiled: Any, device: torch.device, probe: Any) -> Callable[..., None] | None:
    """From a grid and arguments, with addresses for tensors, to a launch on the current stream.

    `kernel[grid](...)` inspects every argument, which takes longer than a small kernel runs. This
    does not, and it skips the launch hooks. It is None if this Triton does not take the arguments
    `probe` that way, on an empty grid.
    """
    try:
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        if getattr(compiled.metadata, "global_scratch_size", True):
            run = with_allocator(device, run)
        index = device.index

        def launch(grid: tuple[int, int], arguments: tuple[Any, ...]) -> None:
            # The last None stands for the config.
            stream = current_stream(index)
            run(*grid, 1, stream, function, metadata, None, None, None, *arguments, None)

        launch((0, 0), probe)
    except (AttributeError, TypeError):
        return None
    return launch


def tma_add_of_3_6(tma: Any) -> Any:
    """Gluon's `async_atomic_add`. Triton 3.6 compiles it, but has no function for it."""
    kind = _of_triton("_C.libtriton", "ir.DESCRIPTOR_REDUCE_KIND.ADD")

    def add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
        place = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, place, tile.handle)

    return tma.builtin(add)


def wgmma_cubin(compiled: Any) -> bytes | None:
    """The binary of a kernel that may have Hopper's wgmma instructions."""
    stages = getattr(compiled, "asm", {})  # the cache may hold nothing but the binary
    return stages.get("cubin") if "wgmma" in stages.get("ptx", "wgmma") else None


def cuobjdump() -> str | None:
    return _of_triton("knobs", "nvidia.cuobjdump.path") or shutil.which("cuobjdump")


def cached_beside(compiled: Any, name: str, make: Callable[[], str]) -> str:
    """The text of `make()`, kept in the kernel's folder of Triton's cache."""
    try:
        cache = _of_triton("runtime.cache", "get_cache_manager")(compiled.hash)
        path, put = cache.get_file(name), cache.put
    except (AttributeError, TypeError):
        return make()
    return Path(path or put(make(), name)).read_text(encoding="utf-8")
