"""The layers of flash-linear-attention, which look their operators up at every call."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
from typing import Any

from torch import Tensor

from fastweight.integrations import fla_modules
from fastweight.integrations.patch import Function, Patch
from fastweight.ops.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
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
    *(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, chunk_kda, fused_recurrent_kda),
    *(chunk_gla, fused_recurrent_gla, chunk_gsa, fused_recurrent_gsa),
    *(chunk_rwkv6, fused_recurrent_rwkv6),
)
# Where its `ShortConvolution` and `FusedRMSNormGated` find their functions.
_MODULES = "fla.modules.causal_conv1d.ops", "fla.modules.norm.fused_norm_gate"


def _has_operands(given: dict[str, Any]) -> bool:
    """fla also runs without a gate, and with q, k and v in different dtypes."""
    operands = given.get("q", given.get("r")), given.get("k"), given.get("v")
    if not all(isinstance(x, Tensor) and x.dtype == given["v"].dtype for x in operands[::-1]):
        return False
    return any(given.get(name) is not None for name in ("g", "gk", "w", "s"))


def _by_operator(operator: Function, given: dict[str, Any]) -> Any:
    if not _has_operands(given):
        return None
    o, state = operator(**given)
    return o, list(state) if isinstance(state, tuple) else state


def _adapted(serve: Function, ours: set[str], original: Function) -> Function:
    """Arguments are read by the signature of fla's function, with its order and its defaults.

    `serve` gets those that are `ours`, if all others are switched off. It gives None to decline.
    """
    theirs = inspect.signature(original).parameters.values()
    order = [x.name for x in theirs if x.kind is x.POSITIONAL_OR_KEYWORD]
    defaults = {x.name: x.default for x in theirs if x.default is not x.empty}
    switched_off = dict.fromkeys(name for name in order if name not in defaults)
    switched_off |= {name: x for name, x in defaults.items() if x is None or x is False}

    def function(*arguments: Any, **keywords: Any) -> Any:
        named = dict(zip(order, arguments, strict=False))
        given = defaults | named | keywords
        if (
            len(named) < len(arguments)
            or any(name in keywords for name in named)
            or any(x is not switched_off.get(n, ...) for n, x in given.items() if n not in ours)
            or (results := serve({name: x for name, x in given.items() if name in ours})) is None
        ):
            return original(*arguments, **keywords)
        return results

    return function


def _replacements() -> dict[str, tuple[Function, set[str]]]:
    """By the name of fla's function: what `_adapted` takes."""
    rules = {
        x.__name__: (functools.partial(_by_operator, x), set(inspect.signature(x).parameters))
        for x in _OPERATORS
    }
    return rules | {
        "causal_conv1d": (fla_modules.convolution, fla_modules.CONVOLUTION_ARGUMENTS),
        "rms_norm_gated": (fla_modules.gated_norm, fla_modules.NORM_ARGUMENTS),
    }


def patch_fla() -> Patch:
    """Run every layer of fla that calls an operator of fastweight's on fastweight.

    Its convolutions and gated norms are among those. That holds for layers built before or after
    the call. A call with an option that fastweight lacks goes to fla's own function.

    Returns:
        An object that lists what it `replaced`, and can `undo()` that. It is a context manager too.

    Raises:
        RuntimeError: if there is nothing to patch.
    """
    if importlib.util.find_spec("fla") is None or importlib.util.find_spec("fla.layers") is None:
        raise RuntimeError("nothing to patch: flash-linear-attention is not installed")
    layers = pkgutil.iter_modules(importlib.import_module("fla.layers").__path__)
    found, replacements = [], _replacements()
    for path in *(f"fla.layers.{layer.name}" for layer in layers), *_MODULES:
        with contextlib.suppress(ImportError):  # then no such layer can be built either
            module = importlib.import_module(path)
            found += [(module, name) for name in replacements if hasattr(module, name)]
    if not found:
        raise RuntimeError("nothing to patch: no layer of this fla calls an operator that we have")
    patch = Patch()
    for module, name in found:
        patch._replace(module, name, functools.partial(_adapted, *replacements[name]))
    return patch
