"""The layers of flash-linear-attention, which look their operators up at every call."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
from typing import Any

from torch import Tensor

from fastweight.integrations.patch import Function, Patch
from fastweight.ops.delta import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from fastweight.ops.diagonal import (
    chunk_gla,
    chunk_gsa,
    chunk_rwkv6,
    fused_recurrent_gla,
    fused_recurrent_gsa,
    fused_recurrent_rwkv6,
)

# fla's functions have the same names.
_OPERATORS: tuple[Function, ...] = (
    *(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, fused_recurrent_kda),
    *(chunk_gla, fused_recurrent_gla, chunk_gsa, fused_recurrent_gsa),
    *(chunk_rwkv6, fused_recurrent_rwkv6),
)


def _has_operands(given: dict[str, Any]) -> bool:
    """fla also runs without a gate, and with q, k and v in different dtypes."""
    operands = given.get("q", given.get("r")), given.get("k"), given.get("v")
    if not all(isinstance(x, Tensor) and x.dtype == given["v"].dtype for x in operands[::-1]):
        return False
    return any(given.get(name) is not None for name in ("g", "gk", "w", "s"))


def _adapted(operator: Function, original: Function) -> Function:
    """Arguments are read by the signature of fla's function, with its order and its defaults."""
    ours = set(inspect.signature(operator).parameters)
    theirs = inspect.signature(original).parameters.values()
    order = [x.name for x in theirs if x.kind is x.POSITIONAL_OR_KEYWORD]
    defaults = {x.name: x.default for x in theirs if x.default is not x.empty}
    switched_off = {name: x for name, x in defaults.items() if x is None or x is False}

    def function(*arguments: Any, **keywords: Any) -> Any:
        named = dict(zip(order, arguments, strict=False))
        given = defaults | named | keywords
        if (
            len(named) < len(arguments)
            or any(name in keywords for name in named)
            or not _has_operands(given)
            or any(x is not switched_off.get(n, ...) for n, x in given.items() if n not in ours)
        ):
            return original(*arguments, **keywords)
        o, state = operator(**{name: x for name, x in given.items() if name in ours})
        return o, list(state) if isinstance(state, tuple) else state

    return function


def patch_fla() -> Patch:
    """Run every layer of fla that calls an operator of fastweight's on fastweight.

    That holds for layers built before or after the call. A call with an option that fastweight
    lacks goes to fla's own function.

    Returns:
        An object that lists what it `replaced`, and can `undo()` that. It is a context manager too.

    Raises:
        RuntimeError: if there is nothing to patch.
    """
    if importlib.util.find_spec("fla") is None or importlib.util.find_spec("fla.layers") is None:
        raise RuntimeError("nothing to patch: flash-linear-attention is not installed")
    found = []
    for layer in pkgutil.iter_modules(importlib.import_module("fla.layers").__path__):
        with contextlib.suppress(ImportError):  # then no such layer can be built either
            module = importlib.import_module(f"fla.layers.{layer.name}")
            found += [(module, x) for x in _OPERATORS if hasattr(module, x.__name__)]
    if not found:
        raise RuntimeError("nothing to patch: no layer of this fla calls an operator that we have")
    patch = Patch()
    for module, operator in found:
        patch._replace(module, operator.__name__, functools.partial(_adapted, operator))
    return patch
