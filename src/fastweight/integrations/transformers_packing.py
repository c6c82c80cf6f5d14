"""Telling every layer of a transformers model the same about a packed batch.

Its attention layers go by positions or masks, and the others by `seq_idx` or `cu_seq_lens_q`.
"""

import importlib
import inspect
import warnings
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from fastweight.integrations import packing
from fastweight.integrations.patch import Function
from fastweight.runtime.checks import INDICES, check_tensor, fail, may_read

Call = dict[str, Any]  # a model's arguments, by name
_VARLEN = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def _is_flash(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def _has_cache(call: Call) -> bool:
    return call.get("cache") is not None or call.get("past_key_values") is not None


def _makes_cache(model: Any, call: Call) -> bool:
    wanted = model.config.use_cache if call.get("use_cache") is None else call["use_cache"]
    return wanted and not (model.training and model.gradient_checkpointing)


def _text_positions(call: Call) -> Tensor | None:
    """Three planes are time, height and width, and a fourth in front of them is the text's."""
    positions = call.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    return None if positions.shape[0] == 3 else positions[0]


def _is_custom(mask: Any) -> bool:
    return mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)


def _seen_by_attention(model: Any, call: Call, rows: int, tokens: int) -> Tensor | None:
    """The `seq_idx` of the samples that attention will keep apart, if there may be any."""
    mask, positions = call.get("attention_mask"), _text_positions(call)
    if isinstance(mask, dict):
        mask = next((x for kind, x in mask.items() if kind != "linear_attention"), None)
        if mask is None and not _is_flash(model):
            return None
    if isinstance(mask, Tensor) and mask.ndim == 4:
        return packing.from_mask(mask) if mask.shape[2:] == (tokens, tokens) else None
    if positions is None:
        return None
    if _is_flash(model):
        return packing.from_restarts(positions, mask) if rows == 1 else None
    if isinstance(mask, Tensor):
        return None
    seq_idx = packing.from_jumps(positions)
    if mask is not None or not _makes_cache(model, call):  # a mask here is FlexAttention's
        return seq_idx
    if not torch.compiler.is_compiling() and may_read(seq_idx) and seq_idx.any():
        message = "position_ids look packed, but with use_cache=True no layer keeps samples apart"
        warnings.warn(f"{message}: pass use_cache=False, or cu_seq_lens_q", stacklevel=1)
    return None


def _tell_attention(
    model: Any, call: Call, seq_idx: Tensor, masking: Any, cannot_pack: bool
) -> None:
    """About samples that the call marks. With a cache or a padding mask, it would mix them.

    `masking` is the module that makes its masks, or None if it takes none. With
    `cannot_pack` it takes no offsets either.
    """
    has_masks, (rows, tokens) = masking is not None, seq_idx.shape
    offsets, mask = call.get("cu_seq_lens_q"), call.get("attention_mask")
    if _is_custom(mask) or (offsets is not None and offsets.shape[0] <= rows + 1 <= 2):
        return
    if cannot_pack and any(kind != "linear_attention" for kind in model.config.layer_types):
        expected = "one sample to a row, as this model's attention would mix them in this release"
        raise fail("seq_idx" if offsets is None else "cu_seq_lens_q", expected, "a packed batch")
    if _is_flash(model) or not has_masks:
        by_offsets = all(call.get(name) is not None for name in _VARLEN[: 4 if has_masks else 1])
        by_positions = has_masks and rows == 1 and _text_positions(call) is not None
        if not (by_offsets or by_positions):
            expected = f"{', '.join(_VARLEN)}, which this attention needs for a packed batch"
            raise fail("cu_seq_lens_q", expected, "only some" if offsets is not None else None)
    elif not _has_cache(call):
        embeddings = seq_idx.new_empty(rows, tokens, 0, dtype=model.dtype)
        together = masking.packed_sequence_mask_function(seq_idx)
        call["attention_mask"] = masking.create_masks_for_generate(
            model.config, embeddings, mask, None, and_mask_function=together
        )
    elif offsets is None or offsets.shape[0] > rows + 1:
        expected = "False, and no cache, for a packed batch: attention would mix its samples"
        raise fail("use_cache", expected, "a cache")


def is_packed(call: Call) -> bool:
    return call.get("seq_idx") is not None or call.get("cu_seq_lens_q") is not None


def marked(call: Call, x: Tensor) -> Tensor | None:
    """The `seq_idx` that a call with the tokens x gives, or that its offsets do."""
    rows, tokens = x.shape[:2]
    if (seq_idx := call.get("seq_idx")) is not None:
        check_tensor("seq_idx", seq_idx, "B, T", (rows, tokens), INDICES)
        return packing.renumbered(seq_idx.to(x.device))
    offsets = call.get("cu_seq_lens_q")
    return None if offsets is None else packing.from_offsets(offsets, rows, tokens, x.device)


def model_forward(original: Function, names_in_module: Container[str]) -> Function:
    """A model's attention goes by masks, or else by offsets alone if it compresses."""
    has_masks = "create_causal_mask" in names_in_module
    cannot_pack = not has_masks and "create_compression_mask" not in names_in_module
    names = [*inspect.signature(original).parameters][1:-1]
    masking = importlib.import_module("transformers.masking_utils") if has_masks else None

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        call = dict(zip(names, arguments, strict=False)) | keywords
        x = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if x is None or x.shape[1] < 2 or len(call) < len(arguments) + len(keywords):
            return original(self, *arguments, **keywords)
        if (seq_idx := marked(call, x)) is not None:
            _tell_attention(self, call, seq_idx, masking, cannot_pack)
        elif has_masks and not _has_cache(call):
            seq_idx = _seen_by_attention(self, call, *x.shape[:2])
            is_free = seq_idx is not None and seq_idx.is_cpu and not torch.compiler.is_compiling()
            if seq_idx is None or (is_free and not seq_idx.any()):
                return original(self, *arguments, **keywords)
        if seq_idx is not None:
            call["seq_idx"] = seq_idx.expand(x.shape[:2]).contiguous()
        return original(self, **call)

    return forward


def layer_forward(original: Function) -> Function:
    """For a layer that is called alone. Its convolution cannot tell a cache from spare tokens."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("seq_idx") is None and keywords.get("cu_seq_lens_q") is not None:
            x = arguments[0] if arguments else keywords["hidden_states"]
            keywords["seq_idx"] = marked(keywords, x)
        return original(self, *arguments, **keywords)

    return forward
