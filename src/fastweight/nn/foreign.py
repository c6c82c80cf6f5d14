"""Reading the sizes and weights of other libraries' Gated DeltaNet layers."""

from typing import Any

import torch
from torch import Tensor, nn

from fastweight.runtime.checks import fail

Weights = dict[str, Tensor]  # by their names in a `state_dict`

_SILU = "silu", "swish"
_SIZES = "num_v_heads", "head_k_dim", "head_v_dim", "key_dim", "hidden_size"
# Ours, from the rows of theirs. fla and OLMo have these names.
_JOINED = {
    "in_proj_qkv.weight": ["q_proj.weight", "k_proj.weight", "v_proj.weight"],
    "conv1d.weight": ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"],
    "conv1d.bias": ["q_conv1d.bias", "k_conv1d.bias", "v_conv1d.bias"],
    "in_proj_z.weight": ["g_proj.weight"],
    "in_proj_a.weight": ["a_proj.weight"],
    "in_proj_b.weight": ["b_proj.weight"],
    "norm.weight": ["o_norm.weight"],
    "out_proj.weight": ["o_proj.weight"],
}
_NEEDED = {*_JOINED, "A_log", "dt_bias"} - {"conv1d.bias"}


def _ungrouped(layer: Any, weights: Weights) -> Weights:
    """Qwen3-Next has two projections, whose rows come key head by key head."""
    group = layer.num_v_heads // layer.num_k_heads
    sizes = {"qkvz": [layer.head_k_dim] * 2 + [group * layer.head_v_dim] * 2, "ba": [group] * 2}
    q, k, v, z, b, a = (
        part.flatten(0, 1)
        for name, rows in sizes.items()
        for part in weights.pop(f"in_proj_{name}.weight")
        .unflatten(0, (-1, sum(rows)))
        .split(rows, 1)
    )
    parts = {"qkv": torch.cat([q, k, v]), "z": z, "b": b, "a": a}
    return weights | {f"in_proj_{name}.weight": x for name, x in parts.items()}


def _weights(layer: Any) -> Weights:
    weights = dict(layer.state_dict())
    if {"in_proj_qkvz.weight", "in_proj_ba.weight"} <= weights.keys():
        weights = _ungrouped(layer, weights)
    for ours, theirs in _JOINED.items():
        if all(name in weights for name in theirs):
            weights[ours] = torch.cat([weights.pop(name) for name in theirs])
    if extra := sorted(weights.keys() - {*_NEEDED, "conv1d.bias"}):
        raise fail("module", "plain weights, with any adapters merged", ", ".join(extra))
    if missing := sorted(_NEEDED - weights.keys()):
        raise fail("module", "a convolution and a gated norm", f"nothing for {', '.join(missing)}")
    for name, x in weights.items():
        if type(x) is not Tensor or x.itemsize < 2 or not x.is_floating_point():
            raise fail(
                "module", "whole, unquantised weights", f"{type(x).__name__} {x.dtype} {name}"
            )
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}


def read_layer(layer: Any) -> tuple[dict[str, Any], Weights]:
    """The arguments of a `GatedDeltaNet`, and its `state_dict`."""
    kinds = [kind.__name__ for kind in type(layer).__mro__]
    is_layer = isinstance(layer, nn.Module) and any(x.endswith("GatedDeltaNet") for x in kinds)
    if not (is_layer and all(hasattr(layer, name) for name in _SIZES)):
        raise fail("module", "a Gated DeltaNet layer of transformers or fla", kinds[0])
    weights = _weights(layer)
    if (activation := getattr(layer, "q_conv1d", layer).activation) not in _SILU:
        raise fail("module", "SiLU after the convolution", repr(activation))
    norm = layer.o_norm if hasattr(layer, "o_norm") else layer.norm
    gate = getattr(norm, "activation", "silu")
    options = {
        "hidden_size": layer.hidden_size,
        "key_heads": layer.key_dim // layer.head_k_dim,
        "value_heads": layer.num_v_heads,
        "key_dim": layer.head_k_dim,
        "value_dim": layer.head_v_dim,
        "conv_width": weights["conv1d.weight"].shape[2],
        "conv_bias": "conv1d.bias" in weights,
        "allow_neg_eigval": getattr(layer, "allow_neg_eigval", False),
        "activation": "silu" if gate in _SILU else gate,
        "eps": norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
    }
    return options, weights
