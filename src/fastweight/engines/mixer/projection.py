"""A layer's output projection, whose backward pass norms again rather than keep its input.

The mixer keeps the norm's inputs anyway, so that saves a tensor the size of v for one short kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastweight.engines.mixer.operator import MIXER
from fastweight.engines.norm.operator import GATED_NORM
from fastweight.runtime import unstable


def _is_plain(projection: Any) -> bool:
    """Whether it is one product, with the input as it was given."""
    is_linear = type(projection) is nn.Linear and "forward" not in vars(projection)
    return is_linear and type(projection.weight) is nn.Parameter and projection.bias is None


def _pack(node: Any, kept: Tensor) -> tuple[Any, ...]:
    p, (o, _) = MIXER.saved(node)
    return p.norm(o), node.forced, kept.shape


@torch.no_grad()
def _unpack(packed: tuple[Any, ...]) -> Tensor:
    norm, forced, shape = packed
    return GATED_NORM.forward_op(norm, False, forced)[0].view(shape)


def project(projection: nn.Module, y: Tensor) -> Tensor:
    """`projection` of the heads `[B, T, Hv, V]` that the mixer has just returned."""
    out: Tensor = projection(y.flatten(2))
    if torch.compiler.is_compiling() or not hasattr(node := y.grad_fn, "forced"):
        return out
    is_watched = unstable.has_hooks(projection) or unstable.is_intercepted()
    if _is_plain(projection) and not is_watched and out.dtype == y.dtype:
        unstable.replace_kept_input(out, lambda kept: _pack(node, kept), _unpack)
    return out
