"""Subclasses of vLLM's delta-rule layers, which it builds in their place.

A subclass is made when a model first builds its layer, so that no other model's code is imported.
"""

import math
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

from fastweight.plugins import announce, rules
from fastweight.plugins.vllm_batches import Core, Tokens
from fastweight.runtime.constants import CHECKPOINT_SPACING


class _Layer:
    """It comes before the server's class, to which `super()` leads."""

    _is_warm = False

    def _obstacle(self: Any) -> str | None:
        if envs.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT is set"
        return "ReplaySSM is on" if self.cache_config.use_replayssm else None

    def get_cache_checkpoint_alignment(self) -> int | None:
        theirs = super().get_cache_checkpoint_alignment()  # type: ignore[misc]
        return (
            theirs if theirs is None or self._obstacle() else math.lcm(theirs, CHECKPOINT_SPACING)
        )

    def _is_served(self) -> bool:
        name = type(self).__name__
        if obstacle := self._obstacle():
            announce(f"leaves {name} to vLLM's kernels, as {obstacle}")
        elif getattr(self, "enable_fused_gdn_spec_decode", False):
            announce(f"serves {name}, but for batches of drafts alone, which vLLM fuses")
        else:
            announce(f"serves {name}: prefill, decoding and drafts")
        return obstacle is None

    def _serve(self: Any, x: Tokens) -> None:
        layers = get_forward_context().attn_metadata
        if isinstance(layers, dict) and (metadata := layers.get(self.prefix)) is not None:
            Core(self, self.kv_cache).run(metadata, x)
        elif not self._is_warm:  # the server is profiling, and has no cache yet
            self._is_warm = True
            specs = zip(self.get_state_shape(), self.get_state_dtype(), strict=False)
            cache = [x.qkv.new_zeros(2, *shape, dtype=dtype) for shape, dtype in specs]
            Core(self, cache).warm_up(x)


class _GatedDeltaNet(_Layer):
    def gate_and_activation(self: Any) -> tuple[rules.Gate, str]:
        return (self.A_log, self.dt_bias, None, self.beta_scale == 2), self.activation

    def _forward_core(
        self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        if self._is_served():
            self._serve(Tokens(mixed_qkv, a, b, core_attn_out))
        else:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)  # type: ignore[misc]

    def _warmup_prefill_kernels(self: Any, qkv: Tensor, v_dim: int) -> None:
        """The fused path for drafts calls it in place of `_forward_core`."""
        if v_dim or not self._is_served():
            return super()._warmup_prefill_kernels(qkv, v_dim)  # type: ignore[misc]
        heads = len(self.A_log)
        width = 2 * (self.num_v_heads if self.disable_tp_for_ba_proj else heads)
        b, a = self.split_ba(qkv.new_zeros(1, width))
        self._serve(Tokens(qkv, a, b, qkv.new_empty(1, heads, self.head_v_dim)))


class _Kimi(_Layer):
    def gate_and_activation(self: Any) -> tuple[rules.Gate, str]:
        return (self.A_log, self.dt_bias, self.gate_lower_bound, False), "silu"

    def _ends_with_norm(self) -> bool:
        return True

    def _forward(self, **tensors: Tensor) -> None:
        serve = self._mix if self._is_served() else super()._forward  # type: ignore[misc]
        serve(**tensors)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _mix(
        self: Any, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor, **qkv: Tensor
    ) -> None:
        """The classes have different names for qkv."""
        (tokens,) = qkv.values()
        self._serve(Tokens(tokens, g1[0], beta[0], core_attn_out[0]))
        if self._ends_with_norm():
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))


class _GLM(_Kimi):
    def gate_and_activation(self: Any) -> tuple[rules.Gate, str]:
        return (self.A_log, self.dt_bias, self.kda_lower_bound, False), "silu"

    def _ends_with_norm(self: Any) -> bool:
        return self._norm_in_forward


_SHARED = "vllm.model_executor.layers.mamba.gdn."
_LAYERS = {
    f"{_SHARED}qwen_gdn_linear_attn.QwenGatedDeltaNetAttention": _GatedDeltaNet,
    f"{_SHARED}olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention": _GatedDeltaNet,
    f"{_SHARED}kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": _Kimi,
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention": _Kimi,
    "vllm.models.glm5next.common.kda.Glm5NextLinearAttention": _GLM,
}


def _new(kind: Any, *arguments: Any, **keywords: Any) -> torch.nn.Module:
    ours = _LAYERS.get(f"{kind.__module__}.{kind.__name__}")
    if ours is not None and kind.__name__ not in op_registry_oot:
        kind.register_oot(type(kind.__name__, (ours, kind), {"__module__": __name__}))
    return super(GatedDeltaNetAttention, kind).__new__(kind, *arguments, **keywords)


def install() -> None:
    GatedDeltaNetAttention.__new__ = staticmethod(_new)
