"""Gated DeltaNet in the models of transformers, which look these functions up at every call."""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastweight.integrations.patch import Function, Patch
from fastweight.ops.delta import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fastweight.runtime.checks import fail

_CHUNKED, _RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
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
        **stray: Any,  # the model hands on all its own keywords
    ) -> Any:
        if cu_seqlens is None and stray.get("seq_idx") is not None:
            raise fail("cu_seq_lens_q", "the offsets of a packed batch, beside seq_idx", "None")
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
    """The plain convolution reads across packed sequences, so zeros are put between them."""
    has_kernel = importlib.util.find_spec("causal_conv1d") is not None

    def convolution(x: Tensor, weight: Tensor, *others: Any, **keywords: Any) -> Tensor:
        offsets = keywords.get("cu_seq_lens_q")
        if offsets is None or (has_kernel and x.is_cuda and keywords.get("seq_idx") is not None):
            return convolve(x, weight, *others, **keywords)
        keywords.pop("seq_idx", None)
        gap, length = (weight.shape[-1] - 1) * keywords.get("dilation", 1), x.shape[-1]
        tokens = torch.arange(length, device=x.device)
        starts = offsets[1:-1] + (length - offsets[-1])  # a cache puts its tokens in front
        positions = tokens + gap * torch.searchsorted(starts, tokens, right=True)
        spread = x.new_zeros(x.shape[0], length + gap * len(starts), x.shape[1])
        spread = spread.index_copy(1, positions, x.mT).mT
        return convolve(spread, weight, *others, **keywords).mT.index_select(1, positions).mT

    return convolution


def _modules() -> list[ModuleType]:
    """Those of transformers that define the chunked rule, and any other loaded one that does."""
    if (spec := importlib.util.find_spec("transformers")) is None:
        raise RuntimeError("nothing to patch: transformers is not installed")
    for folder in spec.submodule_search_locations or ():
        for path in sorted(Path(folder).glob("models/*/modeling_*.py")):
            if f"def {_CHUNKED}(".encode() in path.read_bytes():
                with contextlib.suppress(ImportError):  # then no model of it can be built either
                    importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
    return [x for x in list(sys.modules.values()) if _CHUNKED in getattr(x, "__dict__", ())]


def patch_transformers() -> Patch:
    """Run the gated delta rule of every transformers model on fastweight.

    That holds for models built before or after the call, on any device. It also keeps packed
    sequences apart in their short convolution.

    Returns:
        An object whose `undo()` restores the models. It is a context manager too.

    Raises:
        RuntimeError: if there is nothing to patch.
    """
    if not (modules := _modules()):
        raise RuntimeError(f"nothing to patch: no model in this transformers defines {_CHUNKED}")
    replacements: dict[str, Function] = {
        _CHUNKED: lambda _: _adapted(chunk_gated_delta_rule),
        _RECURRENT: lambda _: _adapted(fused_recurrent_gated_delta_rule),
        _CONVOLUTION: _kept_apart,
    }
    patch = Patch()
    for module in modules:
        for name in replacements.keys() & vars(module).keys():
            patch._replace(module, name, replacements[name])
    return patch
