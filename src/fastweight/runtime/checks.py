"""Taking arguments: autocast, and checks whose errors say what was expected and what came."""

import os
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastweight.runtime.buffer import is_tensor
from fastweight.runtime.unstable import in_forward_ad

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def fail(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"{name}: expected {expected}, got {got}")


def _matches(shape: torch.Size, sizes: tuple[int | None, ...]) -> bool:
    if len(shape) != len(sizes):
        return False
    for axis, size in enumerate(sizes):  # noqa: SIM110 (a generator takes twice as long)
        if size is not None and size != shape[axis]:
            return False
    return True


def check_tensor(
    name: str,
    x: object,
    axes: str,
    sizes: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """`x` must be a tensor with these sizes, where None is any. `axes` names them."""
    if not is_tensor(x):
        raise fail(name, f"a tensor [{axes}]", type(x).__name__)
    shape = x.shape
    if not _matches(shape, sizes):
        names = axes.split(", ")
        wanted = [
            axis if n is None else f"{axis}={n}" for axis, n in zip(names, sizes, strict=True)
        ]
        raise fail(name, f"shape [{', '.join(wanted)}]", list(shape))
    if x.dtype not in dtypes:
        raise fail(name, "dtype " + " or ".join(map(str, dtypes)), x.dtype)
    if device is not None and x.device != device:
        raise fail(name, f"device {device}", x.device)
    # A custom operator would drop a tangent silently.
    if in_forward_ad() and forward_ad.unpack_dual(x).tangent is not None:
        raise fail(name, "a plain tensor (forward-mode AD is not supported)", "a dual tensor")


def check_writable(name: str, x: Tensor | None) -> None:
    if x is None or 0 not in x.stride() or 0 in x.shape:
        return
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise fail(name, "a tensor that can be written", f"an expanded one, {x.stride()}")


def is_number(x: object) -> bool:
    return isinstance(x, (float, int, torch.SymFloat, Real))


def check_scale(scale: object) -> None:
    if scale is not None and not is_number(scale):
        raise fail("scale", "a number or None", type(scale).__name__)


def check_choice(name: str, x: object, choices: tuple[str | None, ...]) -> None:
    if not (x is None or isinstance(x, str)) or x not in choices:
        raise fail(name, " or ".join(map(repr, choices)), repr(x))


def check_count(name: str, x: object) -> None:
    if isinstance(x, bool) or not isinstance(x, (int, torch.SymInt)) or x < 1:
        raise fail(name, "a positive integer", repr(x))


def check_packing(cu_seqlens: Tensor | None, batch: int, device: torch.device) -> int:
    """The number of sequences. The offsets' values are left to `check_offsets`."""
    if cu_seqlens is None:
        return batch
    check_tensor("cu_seqlens", cu_seqlens, "N+1", (None,), INDICES, device)
    if cu_seqlens.shape[0] == 0:
        raise fail("cu_seqlens", "at least one offset", "none")
    if batch != 1:
        raise fail("cu_seqlens", "packed inputs with batch size 1", f"batch size {batch}")
    return cu_seqlens.shape[0] - 1


def checks_values(x: Tensor, variable: str | None) -> bool:
    """Where that costs no synchronisation, or if the `variable` FASTWEIGHT_CHECK asks for it."""
    return x.device.type == "cpu" or variable == "1"


def may_read(x: Tensor) -> bool:
    """Whether values are checked now. Reading them would abort the capture of a graph."""
    if x.is_cpu:
        return True
    if not checks_values(x, os.environ.get("FASTWEIGHT_CHECK")):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check_packed(p: Any, *_: Any) -> None:
    """The values of a problem's offsets."""
    check_offsets(p.cu_seqlens, p[0].shape[1])


def check_offsets(cu_seqlens: Tensor | None, tokens: int, name: str = "cu_seqlens") -> None:
    if cu_seqlens is None or not may_read(cu_seqlens):
        return
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > tokens:
        got = f"{offsets[0]} to {offsets[-1]}"
        raise fail(name, f"offsets from 0 to at most T={tokens}", got)
    for n in range(1, len(offsets)):
        if offsets[n] < offsets[n - 1]:
            got = f"{offsets[n]} after {offsets[n - 1]} at index {n}"
            raise fail(name, "offsets that never decrease", got)


def check_gates(p: Any, *_: Any, real: Tensor | None = None) -> None:
    """Those of every sequence, or of the `real` ones. Raw gates may have any value."""
    if p.g is None or getattr(p, "A_log", None) is not None or not may_read(p.g):
        return
    wrong = (p.g > 0).flatten(2).any(2).cpu()
    if p.cu_seqlens is not None:
        lengths = p.cu_seqlens.cpu().diff()
        real = (lengths >= 0 if real is None else real).repeat_interleave(lengths)
        wrong = wrong[:, : len(real)] & real
    elif real is not None:
        wrong &= real[:, None]
    if wrong.any():
        row, token = wrong.nonzero()[0].tolist()
        got = f"{float(p.g[row, token].nan_to_num(0).max()):.3g} at token {token} of row {row}"
        raise fail("g" if getattr(p, "bonus", None) is None else "w", "log gates of at most 0", got)


def autocast_operands(*operands: Tensor) -> tuple[Tensor, ...]:
    """Cast as autocast would for a matmul, which leaves fp64 alone. The first must be a tensor."""
    kind = operands[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if is_tensor(x) and x.dtype in FLOATS[:3] else x for x in operands)
