"""The gated delta rule, one token at a time."""

import torch
from torch import Tensor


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
) -> tuple[Tensor, Tensor | None]:
    """What `fastweight.chunk_gated_delta_rule` computes, with the same arguments, unchecked.

    As in the recurrent forms, g may be per key channel and beta per value channel.
    """
    q, k, g, beta = (x.to(v.dtype) for x in (q, k, g, beta))
    g, beta = (x if x.ndim == 4 else x[..., None] for x in (g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("A_log: expected a tensor with use_gate_in_kernel=True, got None")
        g = g if dt_bias is None else g + dt_bias.to(v.dtype).reshape(g.shape[2:])
        g = -A_log.to(v.dtype).exp()[:, None] * torch.nn.functional.softplus(g, threshold=40)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    batch, _, heads, value_dim = v.shape
    key_dim = k.shape[-1]
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    q = q * (key_dim**-0.5 if scale is None else scale)

    if initial_state is None:
        sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
        state = v.new_zeros(sequences, heads, key_dim, value_dim)
    else:
        state = (initial_state.mT if state_v_first else initial_state).to(v.dtype)

    if cu_seqlens is None:
        o, state = _token_loop(q, k, v, g, beta, state)
    elif lengths := cu_seqlens.diff().tolist():
        pieces = [torch.split(x, lengths, dim=1) for x in (q, k, v, g, beta)]
        runs = [_token_loop(*run) for run in zip(*pieces, torch.split(state, 1), strict=True)]
        outputs, states = zip(*runs, strict=True)
        o, state = torch.cat(outputs, dim=1), torch.cat(states)
    else:
        o = v.clone()
    if not output_final_state:
        return o, None
    return o, state.mT if state_v_first else state


def _token_loop(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens are `[B, T, H, ...]` and the state `[B, H, K, V]`."""
    outputs = []
    tokens = zip(*(x.unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True)
    for q_t, k_t, v_t, decay_t, beta_t in tokens:
        state = decay_t[..., None] * state
        u = beta_t * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * u[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v.clone(), state
