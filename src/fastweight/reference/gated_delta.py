"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor

from fastweight.reference.sequences import States, covered, over_sequences


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `fastweight.chunk_gated_delta_rule` computes, with the same arguments, unchecked.

    As in the recurrent forms, g may be per key channel and beta per value channel.
    """
    q, k, g, beta = (covered(x, cu_seqlens).to(v.dtype) for x in (q, k, g, beta))
    g, beta = (x if x.ndim == 4 else x[..., None] for x in (g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("A_log: expected a tensor with use_gate_in_kernel=True, got None")
        g = g if dt_bias is None else g + dt_bias.to(v.dtype).reshape(g.shape[2:])
        rate = A_log.to(v.dtype).exp()[:, None]
        if lower_bound is None:
            g = -rate * torch.nn.functional.softplus(g, threshold=40)
        else:
            g = lower_bound * (rate * g).sigmoid()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q = q * (k.shape[-1] ** -0.5 if scale is None else scale)
    tokens, starts = [q, k, v, g.exp(), beta], [(initial_state, k, v)]
    o, (state,) = over_sequences(_token_loop, tokens, starts, cu_seqlens, False, state_v_first)
    return o, state if output_final_state else None


def _token_loop(tokens: list[Tensor], states: States) -> tuple[list[Tensor], States]:
    outputs, (state,) = [], states
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in tokens), strict=True):
        state = decay_t[..., None] * state
        u = beta_t * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * u[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return outputs, (state,)
