"""The delta rules in the models of transformers, which look these functions up at every call."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastweight.integrations import packing
from fastweight.integrations.patch import Function, Patch
from fastweight.integrations.transformers_known import known_norm
from fastweight.integrations.transformers_layer import mixer_forward
from fastweight.integrations.transformers_packing import layer_forward, model_forward
from fastweight.ops.delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)

# Each for Gated DeltaNet, and then for KDA.
_CHUNKED = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
_RECURRENT = "torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention"
_CONVOLUTION = "causal_conv1d_fn"


def _in_rows(x: Tensor) -> Tensor:
    """The convolution leaves time innermost, and each pass of the kernels would copy that."""
    return x.contiguous() if x.is_cuda and x.stride(-1) != 1 else x


def _adapted(operator: Function) -> Function:
    def rule(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **stray: Any,  # the model hands on all its own keywords
    ) -> Any:
        cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        if query.shape[0] > 1:  # the operator packs only one row, and a cache has a state for each
            if cu_seqlens is not None and seq_idx is None:
                seq_idx = packing.from_offsets(cu_seqlens, g.shape[0], g.shape[1], g.device)
            cu_seqlens = None
        if cu_seqlens is not None:
            cu_seqlens = cu_seqlens.to(query.device)
        elif seq_idx is not None:  # a gate of -inf resets the state
            starts = packing.starts_of(seq_idx[:, : g.shape[1]].to(g.device))
            g = packing.filled_at(starts, g, -torch.inf)
        if initial_state is not None and torch.is_grad_enabled():
            initial_state = initial_state.clone()  # the cache overwrites its own
        return operator(
            *map(_in_rows, (query, key, value)),
            g=g,
            beta=beta,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens,
        )

    return rule


def _kept_apart(convolve: Function) -> Function:
    """The plain convolution reads across packed samples. That of causal-conv1d does not."""
    from transformers.activations import get_activation

    has_kernel, silu = False, get_activation("silu")
    with contextlib.suppress(ImportError):  # transformers too does without one that is broken
        has_kernel = hasattr(importlib.import_module("causal_conv1d"), _CONVOLUTION)

    def convolution(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        *others: Any,
        **keywords: Any,
    ) -> Tensor:
        seq_idx, offsets = keywords.get("seq_idx"), keywords.get("cu_seq_lens_q")
        dilation = others[0] if others else keywords.get("dilation", 1)
        if seq_idx is None and offsets is not None:
            seq_idx = packing.from_offsets(offsets, x.shape[0], x.shape[2], x.device)
        elif seq_idx is None or (has_kernel and _suits_kernel(x, seq_idx, dilation)):
            return convolve(x, weight, bias, activation, *others, **keywords)
        y = packing.convolve_apart(x, weight, bias, seq_idx.to(x.device), dilation)
        if activation is None:
            return y
        return (silu if activation == "silu" else get_activation(activation))(y)

    return convolution


def _suits_kernel(x: Tensor, seq_idx: Tensor, dilation: int) -> bool:
    return x.is_cuda and x.stride(1) == dilation == 1 and seq_idx.shape[1] == x.shape[2]


def _unless_onnx(make: Function) -> Function:
    """ONNX has no such operator, so its exporter gets the original."""

    def replace(original: Function) -> Function:
        ours = make(original)

        def function(*arguments: Any, **keywords: Any) -> Any:
            return (original if torch.onnx.is_in_onnx_export() else ours)(*arguments, **keywords)

        # `torch.compile` keeps its graphs, and counts its recompiles, for each code object.
        function.__code__ = function.__code__.replace(co_name=ours.__name__)
        return function

    return replace


def _forwards(module: ModuleType) -> Iterator[tuple[type, Function]]:
    """The classes that call the rule or make the masks, and what wraps their `forward`."""
    for kind in [x for x in vars(module).values() if isinstance(x, type)]:
        if kind.__module__ == module.__name__ and "forward" in vars(kind):
            used = inspect.unwrap(vars(kind)["forward"]).__code__.co_names
            calls_rule = any(name in used for name in _CHUNKED)
            if calls_rule and (norm := known_norm(module, kind)):
                mask = module.apply_mask_to_padding_states
                yield kind, functools.partial(mixer_forward, norm_class=norm, mask_padding=mask)
            elif calls_rule:
                yield kind, layer_forward
            elif "create_recurrent_attention_mask" in used:
                yield kind, functools.partial(model_forward, names_in_module=vars(module))


def _modules() -> list[ModuleType]:
    """Those of transformers that define a chunked rule, and any other loaded one that does."""
    if (spec := importlib.util.find_spec("transformers")) is None:
        raise RuntimeError("nothing to patch: transformers is not installed")
    for folder in spec.submodule_search_locations or ():
        for path in sorted(Path(folder).glob("models/*/modeling_*.py")):
            source = path.read_bytes()
            if any(f"def {name}(".encode() in source for name in _CHUNKED):
                with contextlib.suppress(ImportError):  # then no model of it can be built either
                    importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
    loaded = list(sys.modules.values())
    return [x for x in loaded if any(name in getattr(x, "__dict__", ()) for name in _CHUNKED)]


def patch_transformers() -> Patch:
    """Run the Gated DeltaNet and KDA layers of every transformers model on fastweight.

    That holds for models built before or after the call, on any device. It also keeps the samples
    of a packed batch apart.

    Returns:
        An object that lists what it `replaced`, and can `undo()` that. It is a context manager too.

    Raises:
        RuntimeError: if there is nothing to patch.
    """
    if not (modules := _modules()):
        names = " or ".join(_CHUNKED)
        raise RuntimeError(f"nothing to patch: no model in this transformers defines {names}")
    replacements: dict[str, Function] = {
        _CHUNKED[0]: lambda _: _adapted(chunk_gated_delta_rule),
        _CHUNKED[1]: lambda _: _adapted(chunk_kda),
        _RECURRENT[0]: lambda _: _adapted(fused_recurrent_gated_delta_rule),
        _RECURRENT[1]: lambda _: _adapted(fused_recurrent_kda),
        _CONVOLUTION: _kept_apart,
    }
    patch = Patch()
    for module in modules:
        for name in filter(vars(module).__contains__, replacements):
            patch._replace(module, name, _unless_onnx(replacements[name]))
        for kind, make in _forwards(module):
            patch._replace(kind, "forward", _unless_onnx(make))
    return patch
