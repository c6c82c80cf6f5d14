"""Which back end serves a call."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fastweight.runtime.device import interpreting

BACKENDS = ("auto", "torch", "triton")
_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MIN_TRITON = (3, 6)
_NOTHING = nullcontext()

# Process-wide, like torch's own back-end switches: autograd recomputes on other threads.
_forced: str | None = None


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end, "torch" or "triton", or restore the automatic choice with "auto".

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


def choose_backend(forced: str | None, q: torch.Tensor, max_key_dim: int) -> str:
    """ "triton" where its kernels can serve `q`, else "torch", unless one is forced."""
    name = forced or _known(os.environ.get("FASTWEIGHT_BACKEND") or "auto", "FASTWEIGHT_BACKEND")
    if name == "torch" or (name == "auto" and not q.is_cuda):
        return "torch"
    obstacle = _triton_obstacle(q.device)
    if obstacle and name == "auto":
        warnings.warn(f"fastweight is using its slower PyTorch back end: {obstacle}", stacklevel=1)
    if q.dtype not in _TRITON_DTYPES:
        obstacle = f"expected bfloat16, float16 or float32, got {q.dtype}"
    elif q.shape[-1] > max_key_dim:
        obstacle = f"expected a head size K of at most {max_key_dim}, got {q.shape[-1]}"
    if obstacle is None:
        return "triton"
    if name == "auto":
        return "torch"
    raise ValueError(f"q: on the triton back end, {obstacle}")


def working_context(backend: str, device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, and autocast must not reach the PyTorch back end."""
    if backend == "torch":
        return torch.autocast(device.type, enabled=False)
    if device.index is None or device.index == torch._C._cuda_getDevice():
        return _NOTHING
    return torch.cuda.device(device)
