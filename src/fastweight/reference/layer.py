"""The rest of a layer: the convolution one token at a time, the gated norm, and the whole mixer."""

from typing import Any

import torch
from torch import Tensor

from fastweight.reference.gated_delta import gated_delta_rule
from fastweight.reference.sequences import covered


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `fastweight.causal_conv1d` computes, unchecked, in the dtype of x."""
    number = x.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    if initial_state is None:
        initial_state = x.new_zeros(number, x.shape[2], weight.shape[1] - 1)
    runs = [(x, initial_state)]
    if cu_seqlens is not None:
        pieces = x[:, : int(cu_seqlens[-1])].tensor_split(cu_seqlens[1:-1].tolist(), 1)
        runs = [(piece, initial_state[n, None]) for n, piece in enumerate(pieces[:number])]
    outputs, finals = [x[:, :0]], [initial_state[:0].to(x.dtype)]
    for tokens, state in runs:
        for token in tokens.unbind(1):
            window = torch.cat([state.to(x.dtype), token[..., None]], 2)
            total = (window * weight.to(x.dtype)).sum(2) + (0 if bias is None else bias.to(x.dtype))
            outputs.append((total * total.sigmoid() if activation else total)[:, None])
            state = window[..., 1:]
        finals.append(state.to(x.dtype))
    y = torch.cat(outputs, 1)
    y = torch.nn.functional.pad(y, (0, 0, 0, x.shape[1] - y.shape[1]))
    return y, torch.cat(finals) if output_final_state else None


def rms_norm_gated(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
) -> Tensor:
    """What `fastweight.rms_norm_gated` computes, unchecked, in the dtype of x."""
    gate = gate.to(x.dtype)
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gate.sigmoid()
    return y * (gate if activation == "silu" else 1) * (1 if weight is None else weight.to(x.dtype))


def gated_delta_mixer(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    norm_weight: Tensor | None,
    *,
    conv_bias: Tensor | None = None,
    key_dim: int | None = None,
    activation: str = "silu",
    eps: float = 1e-6,
    initial_state: tuple[Tensor | None, Tensor | None] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **of_the_rule: Any,
) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
    """What `fastweight.gated_delta_mixer` computes, unchecked, in the dtype of qkv."""
    states, (heads, value_dim) = initial_state or (None, None), z.shape[2:]
    shared: dict[str, Any] = {"output_final_state": output_final_state, "cu_seqlens": cu_seqlens}
    convolved, conv_state = causal_conv1d(
        qkv, conv_weight, conv_bias, activation="silu", initial_state=states[0], **shared
    )
    keys = (qkv.shape[2] - heads * value_dim) // 2
    q, k, v = convolved.tensor_split([keys, 2 * keys], 2)
    key_dim = key_dim or (a.shape[3] if a.ndim == 4 else value_dim)
    q, k = (x.unflatten(2, (-1, key_dim)) for x in (q, k))
    shared |= {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
    shared |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    o, state = gated_delta_rule(
        q, k, v.unflatten(2, z.shape[2:]), a, b, initial_state=states[1], **shared, **of_the_rule
    )
    y = rms_norm_gated(o, covered(z, cu_seqlens), norm_weight, eps=eps, activation=activation)
    return y, (conv_state, state)
