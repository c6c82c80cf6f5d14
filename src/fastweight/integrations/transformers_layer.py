"""A layer of transformers, with the mixer between its own projections."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.conv.config import WIDTHS
from fastweight.engines.mixer.operator import MIXER
from fastweight.engines.mixer.projection import project
from fastweight.integrations import packing
from fastweight.integrations.patch import Function
from fastweight.integrations.transformers_packing import Call, is_packed, layer_forward, marked
from fastweight.ops.mixer import MixerState, Options, checked_mixer
from fastweight.runtime import unstable
from fastweight.runtime.plan import planned
from fastweight.runtime.sharding import has_shards

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
_RESETTING = 1e30  # a raw gate that leaves nothing of the state, at any rate of decay


@planned
def _mix(tokens: Any, weights: Any, options: Any, want_final_state: bool, *others: Any) -> Any:
    p = checked_mixer(tokens, weights, Options(*options), *others)
    return MIXER.forward(p, want_final_state)


def _is_kda(layer: Any) -> bool:
    """Then a module of its own activates the gate."""
    return hasattr(layer, "forget_gate")


def _projections(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """qkv, z, a and b. Each module is called, so that adapters and hooks on it work."""
    if hasattr(layer, "in_proj_qkvz"):
        grouped = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        q, k, v, z, b, a = layer.fix_query_key_value_ordering(*grouped)
        return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2), z, a, b
    if hasattr(layer, "in_proj_qkv"):
        qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x)
        b, a = layer.in_proj_b(x), layer.in_proj_a(x)
    else:
        qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
        b, a = layer.b_proj(x), layer.forget_gate(x) if _is_kda(layer) else layer.a_proj(x)
        z = layer.g_proj(x) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(x))
    return qkv, z.unflatten(2, (b.shape[2], -1)), a, b


def _suits_mixer(layer: Any, norm: Any, x: Tensor) -> bool:
    """The norm will not be called, so nothing may hang on it, and no weight may be offloaded."""
    is_wrapped = "forward" in vars(norm) and not hasattr(norm, "_hf_hook")
    weights = layer.conv1d.weight, norm.weight
    return (
        layer.activation in ("silu", "swish")
        and norm.activation in _ACTIVATIONS
        and layer.conv_kernel_size in WIDTHS
        and not (is_wrapped or unstable.has_hooks(norm) or has_shards((x, *weights)))
        and weights[0].device == weights[1].device == x.device
    )


def _cached_states(cache: Any, index: int, packed: bool) -> MixerState | None:
    """None for a cache that needs the layer's own code, such as one that records drafts."""
    if cache is None:
        return None, None
    own: Any = cache.layers[index] if index < len(getattr(cache, "layers", ())) else None
    if not isinstance(getattr(own, "conv_states", None), dict) or own.record_past:
        return None
    if not own.has_previous_state[0]:
        return None, None
    if packed:
        return None
    inputs, state = own.conv_states[0][:, :, 1:], own.recurrent_states[0]
    # The cache overwrites its own, which a backward pass needs.
    return (inputs.clone(), state.clone()) if torch.is_grad_enabled() else (inputs, state)


def _packing(
    call: Call, x: Tensor, a: Tensor, reset: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """a, with the offsets of one row, or else with resets and the tokens' ages."""
    if (offsets := call.get("cu_seq_lens_q")) is not None and x.shape[0] == 1:
        return a, offsets.to(x.device), None
    if (seq_idx := marked(call, x)) is None:
        return a, None, None
    starts = packing.starts_of(seq_idx)
    wide = a.to(torch.promote_types(a.dtype, torch.float32))
    return packing.filled_at(starts, wide, reset), None, packing.ages_of(starts)


def mixer_forward(original: Function, norm_class: type, mask_padding: Function) -> Function:
    """What the mixer cannot take goes to the layer's own code, with the patched functions."""
    by_functions = layer_forward(original)

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        call = dict(zip(("cache", "attention_mask"), arguments, strict=False)) | keywords
        cache, is_qwen = call.get("cache", call.get("cache_params")), hasattr(self, "out_proj")
        norm, out_proj = (self.norm, self.out_proj) if is_qwen else (self.o_norm, self.o_proj)
        suits = type(norm) is norm_class and _suits_mixer(self, norm, hidden_states)
        if not suits or (states := _cached_states(cache, self.layer_idx, is_packed(call))) is None:
            return by_functions(self, hidden_states, *arguments, **keywords)

        x = mask_padding(hidden_states, call.get("attention_mask"))
        qkv, z, a, b = _projections(self, x)
        is_raw, conv = not _is_kda(self), self.conv1d
        a, offsets, ages = _packing(call, x, a, _RESETTING if is_raw else -torch.inf)
        of_gate = (self.A_log, self.dt_bias) if is_raw else (None, None)
        options = Options(
            key_dim=self.head_k_dim if is_raw else None,
            eps=norm.variance_epsilon,
            activation=_ACTIVATIONS[norm.activation],
            allow_neg_eigval=getattr(self, "allow_neg_eigval", False),
            raw_gate=is_raw,
        )
        y, _, state = _mix(
            (qkv, z, a, b),
            (conv.weight.squeeze(1), conv.bias, *of_gate, norm.weight),
            tuple(options),
            cache is not None,
            *(states, offsets, ages),
        )
        if cache is not None:
            cache.update_conv_state(qkv.mT, self.layer_idx, conv_kernel_size=self.conv_kernel_size)
            cache.update_recurrent_state(state, self.layer_idx)
        return project(out_proj, y)

    return forward
