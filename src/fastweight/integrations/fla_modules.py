"""fla's convolution and gated norm. Each takes a call by fla's names, and gives None to decline."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.conv.config import WIDTHS
from fastweight.ops.layer import causal_conv1d, rms_norm_gated

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}

CONVOLUTION_ARGUMENTS = {
    *("x", "weight", "bias", "activation", "initial_state", "output_final_state", "cu_seqlens"),
    *("backend", "cu_seqlens_cpu", "chunk_indices"),  # which change no result
}
NORM_ARGUMENTS = {"x", "g", "weight", "activation", "eps", "residual_in_fp32"}


def _takes(x: Any, activation: Any) -> bool:
    """Under autocast, ours would cast an x that fla's leaves as it is."""
    if not isinstance(x, Tensor) or activation not in _ACTIVATIONS:
        return False
    kind = x.device.type
    return not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == x.dtype


def convolution(given: dict[str, Any]) -> Any:
    """fla's state has one more input in front, which nothing reads. Ours leaves it zero."""
    x, weight, initial = given.get("x"), given["weight"], given["initial_state"]
    if x is None or not _takes(x, given["activation"]) or x.ndim != 3:
        return None
    if weight is None or weight.shape[1] not in WIDTHS:
        return None
    y, final = causal_conv1d(
        x,
        weight,
        given["bias"],
        activation=_ACTIVATIONS[given["activation"]],
        initial_state=None if initial is None else initial[:, :, 1:],
        output_final_state=given["output_final_state"],
        cu_seqlens=given["cu_seqlens"],
    )
    return y, None if final is None else torch.nn.functional.pad(final, (1, 0))


def gated_norm(given: dict[str, Any]) -> Any:
    x, gate, activation = given.get("x"), given.get("g"), given["activation"]
    if x is None or gate is None or activation is None or not _takes(x, activation):
        return None
    options = {"eps": given["eps"], "activation": _ACTIVATIONS[activation]}
    return rms_norm_gated(x, gate.reshape(x.shape), given.get("weight"), **options)
