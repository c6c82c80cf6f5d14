"""The peers' convolutions and gated norms, alone and around their rules, behind our signatures."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from fastweight.testing.layer import CONVOLUTION, MIXER, NORM

Function = Callable[..., Any]


def _operators(convolve: Function, rule: Function, norm: Function) -> dict[str, Function]:
    """For cases without states. The rule takes raw gates."""

    def mixer(
        *,
        qkv: Tensor,
        z: Tensor,
        conv_weight: Tensor,
        norm_weight: Tensor,
        key_dim: int,
        cu_seqlens: Tensor | None = None,
        **given: Any,
    ) -> Tensor:
        convolved, _ = convolve(x=qkv, weight=conv_weight, activation="silu", cu_seqlens=cu_seqlens)
        values = z.shape[2] * z.shape[3]
        q, k, v = convolved.split([(qkv.shape[2] - values) // 2] * 2 + [values], 2)
        heads = (
            x.unflatten(2, (-1, dim)) for x, dim in ((q, key_dim), (k, key_dim), (v, z.shape[3]))
        )
        gates = (given[name] for name in ("a", "b", "A_log", "dt_bias"))
        return norm(rule(*heads, *gates, cu_seqlens), z, norm_weight)

    return {CONVOLUTION: convolve, NORM: norm, MIXER: mixer}


@functools.cache
def of_fla() -> dict[str, Function]:
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def rule(*tensors: Any) -> Tensor:
        names = "q", "k", "v", "g", "beta", "A_log", "dt_bias", "cu_seqlens"
        fused = "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"
        given = dict(zip(names, tensors, strict=True)) | dict.fromkeys(fused, True)
        return chunk_gated_delta_rule(**given)[0]

    def norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        return rms_norm_gated(x, gate, weight, None, eps=eps)

    return _operators(causal_conv1d, rule, norm)


def of_transformers() -> dict[str, Function]:
    """Its PyTorch code, for dense batches. The decorators would hand calls to other packages."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    def convolve(x: Tensor, weight: Tensor, activation: str, **_: Any) -> tuple[Tensor, None]:
        function = inspect.unwrap(qwen.causal_conv1d_fn)
        return function(x.mT, weight.to(x.dtype), None, activation).mT, None

    def rule(*tensors: Any) -> Tensor:
        q, k, v, a, b, A_log, dt_bias, _ = tensors
        if (group := v.shape[2] // q.shape[2]) > 1:
            q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
        g = -A_log.exp() * softplus(a.float() + dt_bias)
        function = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)
        return function(q, k, v, g=g, beta=b.sigmoid(), use_qk_l2norm_in_kernel=True)[0]

    def norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        module = SimpleNamespace(weight=weight, variance_epsilon=1e-6, activation="silu")
        return qwen.Qwen3_5RMSNormGated.forward(module, x, gate)

    return _operators(convolve, rule, norm)
