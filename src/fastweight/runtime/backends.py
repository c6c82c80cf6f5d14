"""Which back end serves a call."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fastweight.runtime.device import interpreting, target_of

BACKENDS = ("auto", "torch", "triton", "hopper")
_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MIN_TRITON = (3, 6)
_NOTHING = nullcontext()

# Process-wide, like torch's own back-end switches: autograd recomputes on other threads.
_forced: str | None = None
_hopper_compiles = True


class CompileError(RuntimeError):
    """The installed Triton could not build a kernel, or built it wrongly."""

    @classmethod
    def of(cls, what: str, cause: BaseException) -> "CompileError":
        while cause.__cause__:
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        return cls(f"{type(cause).__name__} in {what}: {last_line}")


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the back end "torch", "triton" or "hopper", or restore the choice with "auto".

    It holds for the whole process and overrides `FASTWEIGHT_BACKEND`. A backward pass uses the
    setting that its forward pass had. A forced back end that cannot serve a call raises ValueError.
    """
    global _forced
    previous, _forced = _forced, _known(name, "name")
    try:
        yield
    finally:
        _forced = previous


def forced_backend() -> str | None:
    """The name given to the innermost `use_backend`, if any."""
    return _forced


def requested_backend(forced: str | None) -> str:
    """The forced name, or else the environment's, or else "auto"."""
    return forced or _known(os.environ.get("FASTWEIGHT_BACKEND") or "auto", "FASTWEIGHT_BACKEND")


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"expected tensors on a GPU, got {device}"
    if importlib.util.find_spec("triton") is None:
        return "expected Triton to be installed, got no such module"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _MIN_TRITON:
        return f"expected Triton 3.6 or later, got {triton.__version__}"
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"expected compute capability 8.0 or later, got {major}.{minor}"
    return None


def fall_back(error: CompileError, backend: str, forced: str | None) -> str | None:
    """What to force for another try, after `backend` failed to compile and so wrote nothing.

    Gluon is experimental, and a later Triton may reject the Hopper kernels. Later calls avoid them.
    """
    global _hopper_compiles
    if backend == "hopper":
        _hopper_compiles = False
        warnings.warn(f"fastweight is not using its Hopper back end: {error}", stacklevel=1)
        return forced
    if requested_backend(forced) != "auto":
        raise error
    warnings.warn(f"fastweight is using its slower PyTorch back end: {error}", stacklevel=1)
    return "torch"


def choose_backend(forced: str | None, q: torch.Tensor, max_key_dim: int, fits_hopper: bool) -> str:
    """The first of "hopper", "triton" and "torch" that can serve `q`, unless one is forced.

    "hopper" leaves to "triton" the layers that the engine has no Hopper kernels for.
    """
    name = requested_backend(forced)
    if name == "torch" or (name == "auto" and not q.is_cuda):
        return "torch"
    obstacle = _triton_obstacle(q.device)
    if obstacle and name == "auto":
        warnings.warn(f"fastweight is using its slower PyTorch back end: {obstacle}", stacklevel=1)
    if q.dtype not in _TRITON_DTYPES:
        obstacle = f"expected bfloat16, float16 or float32, got {q.dtype}"
    elif q.shape[-1] > max_key_dim:
        obstacle = f"expected a head size K of at most {max_key_dim}, got {q.shape[-1]}"
    elif obstacle is None and name == "hopper" and target_of(q.device).arch != 90:
        obstacle = f"expected a GPU of architecture 90, got {target_of(q.device).arch}"
    if obstacle is None:
        on_hopper = name != "triton" and target_of(q.device).arch == 90
        return "hopper" if on_hopper and fits_hopper and _hopper_compiles else "triton"
    if name == "auto":
        return "torch"
    raise ValueError(f"q: on the {name} back end, {obstacle}")


def working_context(backend: str, device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, and autocast must not reach the PyTorch back end."""
    if backend == "torch":
        return torch.autocast(device.type, enabled=False)
    if device.index is None or device.index == torch._C._cuda_getDevice():
        return _NOTHING
    return torch.cuda.device(device)
