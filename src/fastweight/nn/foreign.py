"""Reading the sizes and weights of other libraries' layers."""

from typing import Any

import torch
from torch import Tensor, nn

from fastweight.runtime.checks import fail

Weights = dict[str, Tensor]  # by their names in a `state_dict`

_SILU = "silu", "swish"
# Ours, from the rows of theirs.
_JOINED = {
    "in_proj_qkv.weight": ["q_proj.weight", "k_proj.weight", "v_proj.weight"],
    "conv1d.weight": ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"],
    "conv1d.bias": ["q_conv1d.bias", "k_conv1d.bias", "v_conv1d.bias"],
}
# Ours, by their names for a module or a parameter. KDA layers may have some in a `forget_gate`.
_RENAMED = {
    **{"g_proj": "in_proj_z", "a_proj": "in_proj_a", "f_proj": "in_proj_a", "b_proj": "in_proj_b"},
    **{"g_proj.0": "in_proj_z.down", "g_proj.1": "in_proj_z.up"},
    **{"g_a_proj": "in_proj_z.down", "g_b_proj": "in_proj_z.up"},
    **{"f_proj.0": "in_proj_a.down", "f_proj.1": "in_proj_a.up"},
    **{"f_a_proj": "in_proj_a.down", "f_b_proj": "in_proj_a.up"},
    **{"o_norm": "norm", "o_proj": "out_proj"},
}
_IN_EVERY_LAYER = {"A_log", "dt_bias"} | {
    f"{module}.weight" for module in ("in_proj_qkv", "in_proj_b", "conv1d", "norm", "out_proj")
}
_FULL_RANK = {"in_proj_a.weight", "in_proj_z.weight"}
_LOW_RANK = {f"in_proj_{gate}.{half}.weight" for gate in "az" for half in ("down", "up")}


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


def _renamed(name: str) -> str:
    module, dot, parameter = name.removeprefix("forget_gate.").rpartition(".")
    return _RENAMED.get(module, module) + dot + parameter


def _weights(layer: Any) -> Weights:
    weights = {_renamed(name): x for name, x in layer.state_dict().items()}
    if {"in_proj_qkvz.weight", "in_proj_ba.weight"} <= weights.keys():
        weights = _ungrouped(layer, weights)
    for ours, theirs in _JOINED.items():
        if all(name in weights for name in theirs):
            weights[ours] = torch.cat([weights.pop(name) for name in theirs])
    return weights


def _checked_copies(weights: Weights, gates: set[str], *optional: str) -> Weights:
    needed = _IN_EVERY_LAYER | gates
    if extra := sorted(weights.keys() - {*needed, "conv1d.bias", *optional}):
        raise fail("module", "plain weights, with any adapters merged", ", ".join(extra))
    if missing := sorted(needed - weights.keys()):
        raise fail("module", "a convolution and a gated norm", f"nothing for {', '.join(missing)}")
    for name, x in weights.items():
        if type(x) is not Tensor or x.itemsize < 2 or not x.is_floating_point():
            raise fail(
                "module", "whole, unquantised weights", f"{type(x).__name__} {x.dtype} {name}"
            )
    weights["A_log"] = weights["A_log"].flatten()
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}


def _check_kind(layer: Any, title: str, *endings: str) -> None:
    kinds = [kind.__name__ for kind in type(layer).__mro__]
    is_named = any(x.endswith(endings) for x in kinds)
    is_sized = hasattr(layer, "head_k_dim") or hasattr(layer, "forget_gate")
    if not (isinstance(layer, nn.Module) and is_named and is_sized):
        raise fail("module", f"a {title} layer of transformers or fla", kinds[0])


def _options(layer: Any, weights: Weights, key_dim: int) -> dict[str, Any]:
    if (activation := getattr(layer, "q_conv1d", layer).activation) not in _SILU:
        raise fail("module", "SiLU after the convolution", repr(activation))
    norm = layer.o_norm if hasattr(layer, "o_norm") else layer.norm
    gate = getattr(norm, "activation", "silu")
    channels, _, width = weights["conv1d.weight"].shape
    hidden_size, values = weights["out_proj.weight"].shape
    return {
        "hidden_size": hidden_size,
        "key_heads": (channels - values) // (2 * key_dim),
        "value_heads": len(weights["A_log"]),
        "key_dim": key_dim,
        "value_dim": len(weights["norm.weight"]),
        "conv_width": width,
        "conv_bias": "conv1d.bias" in weights,
        "allow_neg_eigval": getattr(layer, "allow_neg_eigval", False),
        "activation": "silu" if gate in _SILU else gate,
        "eps": norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
    }


def read_gated_deltanet(layer: Any) -> tuple[dict[str, Any], Weights]:
    """The arguments of a `GatedDeltaNet`, and its `state_dict`."""
    _check_kind(layer, "Gated DeltaNet", "GatedDeltaNet")
    weights = _checked_copies(_weights(layer), _FULL_RANK)
    return _options(layer, weights, layer.head_k_dim), weights


def _lower_bound(layer: Any) -> float | None:
    if (gate := getattr(layer, "forget_gate", None)) is None:
        return layer.lower_bound
    if getattr(gate, "safe_gate", False):
        return gate.lower_bound
    return getattr(gate, "safe_gate_lower_bound", None)


def read_kda(layer: Any) -> tuple[dict[str, Any], Weights]:
    """The same for a `KimiDeltaAttention`."""
    _check_kind(layer, "KDA", "DeltaAttention", "Glm5NextTextLinearAttention")
    weights = _weights(layer)
    down = weights.get("in_proj_a.down.weight")
    gates, bias = (
        (_FULL_RANK, "in_proj_z.bias") if down is None else (_LOW_RANK, "in_proj_z.up.bias")
    )
    weights = _checked_copies(weights, gates, bias)
    options = _options(layer, weights, len(weights["dt_bias"]) // len(weights["A_log"]))
    options |= {"gate_rank": None if down is None else len(down), "gate_bias": bias in weights}
    return options | {"lower_bound": _lower_bound(layer)}, weights
