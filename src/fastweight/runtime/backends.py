"""Which back end serves a call: the first that takes it, and whose kernels compile."""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.runtime.checks import check_gates, check_packed, checks_values
from fastweight.runtime.compile import CompileError
from fastweight.runtime.device import interpreting, target_of, triton_release
from fastweight.runtime.plan import Plan

_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MIN_TRITON = (3, 6)
_AS_IT_IS = contextlib.nullcontext()
_TITLES = {"hopper": "not using its Hopper", "triton": "using its slower PyTorch"}


class Declined(Exception):
    """A back end has no kernels for a call. Its text may have `{}` for the name that was forced."""


class CompileWarning(UserWarning):
    """A call has gone to a slower back end, as a kernel did not compile."""


def require_width(q: Tensor, most: int) -> None:
    if q.shape[-1] > most:
        expected = f"a head size K of at most {most}, got {q.shape[-1]}"
        raise Declined(f"q: on the {{}} back end, expected {expected}")


@functools.cache
def warn_once(backend: str, reason: str, kind: type[Warning] = UserWarning) -> None:
    warnings.warn(f"fastweight is {_TITLES[backend]} back end: {reason}", kind, stacklevel=1)


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"expected tensors on a GPU, got {device}"
    if importlib.util.find_spec("triton") is None:
        return "expected Triton to be installed, got no such module"
    try:
        import triton
    except Exception as error:
        return f"expected Triton to import, got {CompileError.of('triton', error)}"
    if triton_release() < _MIN_TRITON:
        return f"expected Triton 3.6 or later, got {triton.__version__}"
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"expected compute capability 8.0 or later, got {major}.{minor}"
    return None


def kernel_backends(requested: str, x: Tensor, name: str) -> tuple[str, ...]:
    """Those to try, in order, for a call whose first tensor, `name`, is x."""
    if requested == "torch" or (requested == "auto" and x.device.type != "cuda"):
        return ()
    if (obstacle := _triton_obstacle(x.device)) and requested == "auto":
        warn_once("triton", obstacle)
    if x.dtype not in _TRITON_DTYPES:
        obstacle = f"expected bfloat16, float16 or float32, got {x.dtype}"
    if obstacle is None:
        arch = target_of(x.device).arch
        if requested != "hopper" or arch == 90:
            return ("hopper", "triton") if arch == 90 and requested != "triton" else ("triton",)
        obstacle = f"expected a GPU of architecture 90, got {arch}"
    if requested == "auto":
        return ()
    raise ValueError(f"{name}: on the {requested} back end, {obstacle}")


@functools.cache
def _module(name: str) -> Any:
    """A back end with kernels, imported on first use, or why it cannot be."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # a later Triton changed a name or a signature
        return CompileError.of(name, error)


def in_pytorch(job: Callable[..., Any], p: Any, *others: Any, like: Any) -> Any:
    """Plan `job` on tensors, out of autocast's reach."""

    casts = torch.is_autocast_enabled(p[0].device.type)  # which is part of a plan's key

    def run(p: Any, *others: Any) -> Any:
        with torch.autocast(p[0].device.type, enabled=False) if casts else _AS_IT_IS:
            results = job(p, *others)
        if not isinstance(results, tuple):
            return results
        # Autograd would refuse to let a caller change a view in place.
        return [None if x is None else x.detach() for x in results]

    p[0].plan.backend = "torch"
    return p[0].plan.compute(run, p, *others, like=like)


class Engine(NamedTuple):
    """The back ends of some operators. Each is a module with a function for each *job*."""

    torch: Any  # its jobs take a problem of tensors
    kernels: dict[str, str]  # by name. Theirs take a plan and buffers, and may raise `Declined`
    check_values: Callable[..., None] = check_packed  # it takes what a job does, and runs first
    check_gates: Callable[..., None] = check_gates  # the same, with `FASTWEIGHT_CHECK=1`
    # It plans a job from other operators, in place of `torch`.
    compose: Callable[..., Any] | None = None

    def serve(self, job: str, outputs: Any, p: Any, *others: Any, forced: str | None) -> Any:
        """Plan a job on the first back end that takes it."""
        plan: Plan = p[0].plan
        offsets = getattr(p, "cu_seqlens", None)
        has_values = offsets is not None or self.check_values is not check_packed
        if has_values and checks_values(p[0], plan.settings.check_variable):
            plan.compute(self.check_values, p, *others)
        if plan.settings.check_variable == "1":
            plan.compute(self.check_gates, p, *others)
        if getattr(p, "batch_invariant", False) is None and plan.settings.default_invariance():
            p = p._replace(batch_invariant=True)
        requested = forced or plan.settings.default_backend()
        backends = kernel_backends(requested, p[0], p._fields[0])
        if offsets is not None and offsets.shape[0] == 1 and p[0].numel():
            backends = ()  # with no sequence, no program would clear the spare tokens
        for backend in filter(self.kernels.__contains__, backends):
            try:
                if isinstance(module := _module(self.kernels[backend]), CompileError):
                    raise CompileError(*module.args)
                return plan.attempt(backend, getattr(module, job), p, *others)
            except Declined as reason:
                if backend == "triton" and requested != "auto":  # "hopper" may hand a call on
                    raise ValueError(str(reason).format(requested)) from None
            except CompileError as error:
                if requested != "auto":
                    raise
                warn_once(backend, str(error), CompileWarning)
        if self.compose:
            return self.compose(p, *others, forced)
        return in_pytorch(getattr(self.torch, job), p, *others, like=outputs(p, *others))
