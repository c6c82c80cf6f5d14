"""Registering an engine with `torch.library`, and a shorter way to it in plain eager mode."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fastweight", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _refuse_gradient(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("fastweight operators have no second derivatives")


def define_operator(
    name: str,
    schema: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] = _refuse_gradient,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Define `torch.ops.fastweight.<name>` for all devices, and return it.

    `torch.library.custom_op` would do, but its first call takes seconds to import the compiler.
    """
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    qualified = f"fastweight::{name}"
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_LIBRARY)
    return getattr(torch.ops.fastweight, name).default


def define_mutation(name: str, schema: str, implementation: Callable[..., None]) -> Any:
    """The same for an operator that returns nothing, and fills some of its arguments."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastweight::{name}", lambda *_: None, lib=_LIBRARY)
    return getattr(torch.ops.fastweight, name).default


def define_shortcut(
    name: str,
    implementation: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None],
) -> Callable[..., Any]:
    """The same operator without the dispatcher, which would double the host's time for a call.

    It may be called only where `is_plain_eager` holds.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        outputs = implementation(*inputs)
        setup_context(ctx, inputs, outputs)
        return outputs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, function).apply  # past the checks for `torch.func`

    def call(*inputs: Any) -> Any:
        if torch.is_grad_enabled():
            for x in inputs:
                if type(x) in _PLAIN_TYPES and x.requires_grad:
                    return apply(*inputs)
        return implementation(*inputs)

    return call


def is_plain_eager(tensors: Iterable[Any]) -> bool:
    """Whether the dispatcher has only autograd to add: no tracer, mode, transform or subclass."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_meta or x.is_neg()):
            return False
    return True
