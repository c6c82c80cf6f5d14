"""Subclasses of SGLang's Triton kernels, as its back ends look for those classes."""

from typing import Any

import torch
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from torch import Tensor

from fastweight.compat.sglang import fused_sigmoid_gating_delta_rule_update
from fastweight.plugins import announce, rules
from fastweight.runtime.constants import CHECKPOINT_SPACING

Call = dict[str, Any]  # the server's keywords
_OF_DRAFTS = (
    *("intermediate_states_buffer", "intermediate_state_indices", "cache_steps"),
    *("retrieve_parent_token", "u_states_buffer", "k_states_buffer", "g_states_buffer"),
)


def _leaves(mode: str, reason: str) -> bool:
    announce(f"leaves {mode} to SGLang's kernels, as {reason}")
    return True


def _gate(call: Call) -> rules.Gate:
    return call["A_log"], call["dt_bias"], call.get("lower_bound"), False


def _prefill(tokens: rules.Tokens, gate: rules.Gate | None, call: Call) -> Tensor:
    """The prefix cache's checkpoints go to `track_state`, so no state is kept for each chunk."""
    out, chunks = call.get("output"), call.get("track_chunk_idx")
    out = tokens[2].new_empty(tokens[2].shape) if out is None else out
    batch = call["ssm_states"], call["cache_indices"], call["query_start_loc"]
    kept = (
        {}
        if chunks is None
        else {"checkpoints": call["track_state"], "checkpoint_tokens": chunks * CHECKPOINT_SPACING}
    )
    rules.prefill(tokens, gate, out, *batch, **kept)
    return out


class _Kernel:
    """What both gates share."""

    _is_kda: bool
    _recurrent_kwargs: Call = {}  # noqa: RUF012 (the server's own attribute replaces it)

    def _is_left(self, call: Call) -> bool:
        replays = call.get("replayssm_d") is not None or bool(call.get("cache_ring"))
        return replays and _leaves("ReplaySSM", "the server keeps its rings")

    def packed_decode(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        if self._is_left(call):
            return super().packed_decode(mixed_qkv, a, b, **call)  # type: ignore[misc]
        out = mixed_qkv.new_empty(len(mixed_qkv), call["num_v_heads"], call["head_v_dim"])
        batch = call["ssm_states"], call["cache_indices"]
        rules.step((mixed_qkv, a, b), _gate(call), out, *batch, first_slot=0)
        return out[None]

    def _update(self, call: Call, **options: Any) -> Tensor:
        return fused_sigmoid_gating_delta_rule_update(
            **{name: call[name] for name in ("A_log", "dt_bias", *"qkvab")},
            softplus_beta=1.0,
            softplus_threshold=20.0,
            initial_state_source=call["ssm_states"],
            initial_state_indices=call["cache_indices"],
            cu_seqlens=call["query_start_loc"],
            use_qk_l2norm_in_kernel=True,
            is_kda=self._is_kda,
            lower_bound=call.get("lower_bound"),
            **self._recurrent_kwargs,
            **options,
        )

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        if self._is_left(call):
            return super().decode(q, k, v, a, b, **call)  # type: ignore[misc]
        return self._update(call | {"q": q, "k": k, "v": v, "a": a, "b": b})

    def target_verify(self, **call: Any) -> Tensor:
        if self._is_left(call):
            return super().target_verify(**call)  # type: ignore[misc]
        drafts = {name: call.get(name) for name in _OF_DRAFTS}
        return self._update(call, disable_state_update=True, **drafts)

    @torch.no_grad()
    def warm_up(self, layer: Any, pool: Tensor, dtype: torch.dtype) -> None:
        """Compile the prefill kernels, with and without checkpoints. The one slot is padding."""
        keys = pool.new_zeros(1, 1, layer.num_k_heads, layer.head_k_dim, dtype=dtype)
        values = keys.new_zeros(1, 1, layer.num_v_heads, layer.head_v_dim)
        gates = (keys.new_zeros(1, x.numel()) for x in (layer.dt_bias, layer.A_log))
        offsets = torch.arange(2, dtype=torch.int32, device=pool.device)
        call = {"ssm_states": pool, "cache_indices": offsets[:1] - 1, "query_start_loc": offsets}
        tracked = {"track_state": pool[:1].float().clone(), "track_chunk_idx": offsets[:1]}
        tokens = keys, keys, values, *gates
        gate = layer.A_log, layer.dt_bias, layer.lower_bound, False
        for more in {}, tracked:
            _prefill(tokens, gate, call | more)


class FastweightGDNKernel(_Kernel, TritonGDNKernel):  # type: ignore[misc]
    _is_kda = False
    defers_prefill_gates = True

    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, **call: Any
    ) -> tuple[Tensor, None, None]:
        if call.get("out") is not None and _leaves("multi-item scoring", "it maps its outputs"):
            return super().extend(q, k, v, g, beta, **call)
        if g is None or beta is None:
            return _prefill((q, k, v, call["a"], call["b"]), _gate(call), call), None, None
        return _prefill((q, k, v, g, beta), None, call), None, None


class FastweightKDAKernel(_Kernel, TritonKDAKernel):  # type: ignore[misc]
    _is_kda = True

    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any
    ) -> Tensor | tuple[Tensor, None]:
        if not call.get("beta_is_raw") and _leaves("this KDA prefill", "its beta is activated"):
            return super().extend(q, k, v, g, beta, **call)
        out = _prefill((q, k, v, g, beta), _gate(call), call)
        return (out, None) if call.get("return_intermediate_states") else out
