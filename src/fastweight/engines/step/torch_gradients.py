"""Gradients by the token loop in reverse, for gates or beta per channel. Any device."""

import math

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.torch_activations import Activations, norm_backward
from fastweight.engines.step.torch_tokens import Tokens, read_state


def _bank(tokens: Tokens, given: Tensor | None) -> Tensor:
    bank = tokens.new_states(tokens.p.sequences + 1)
    if given is not None:
        bank[:-1] = tokens.user_layout(given)
    return bank


def _advance(tokens: Tokens, bank: Tensor, group: Tensor) -> Tensor:
    """Step the bank in place, and return the states from before."""
    owners = tokens.owners[group]
    before = bank[owners]
    bank[owners] = tokens.step(before, group)
    return before


def _key_gradient(p: Problem, x: Tensor, gradient: Tensor) -> Tensor:
    """Undo what `Tokens` did to q or k."""
    group = p.v.shape[2] // x.shape[2]
    gradient = gradient.view(*x.shape[:3], group, x.shape[3]).sum(3)
    return (norm_backward(x.to(gradient.dtype), gradient) if p.normalize else gradient).to(x.dtype)


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """States are kept every √T steps, and those between are computed again."""
    tokens = Tokens(p)
    size = math.isqrt(len(tokens.groups)) + 1
    bank, kept = _bank(tokens, p.initial_state), []
    for first in range(0, len(tokens.groups), size):
        kept.append((tokens.groups[first : first + size], bank.clone()))
        for group in kept[-1][0]:
            _advance(tokens, bank, group)

    d_bank, d_out = _bank(tokens, d_final_state), d_out.flatten(0, 1).to(p.state_dtype)
    like = tokens.q, tokens.k, tokens.v, tokens.decay[0], tokens.beta
    dq, dk, dv, dg, d_beta = (x.new_empty(x.shape) for x in like)
    while kept:
        groups, bank = kept.pop()
        incoming = [_advance(tokens, bank, group) for group in groups]
        for group in reversed(groups):
            owners, k, beta, do = (x[group] for x in (tokens.owners, tokens.k, tokens.beta, d_out))
            decayed = tokens.decayed(incoming.pop(), group)
            errors = tokens.errors(decayed, group)
            dq[group] = read_state(tokens.written(decayed, errors, group).mT, do)
            d_state = d_bank[owners] + tokens.q[group][..., None] * do[..., None, :]
            d_update = read_state(d_state, k)
            d_beta[group] = (d_update * errors).sum_to_size(beta.shape)
            d_errors = dv[group] = d_update * beta
            dk[group] = read_state(d_state.mT, beta * errors) - read_state(decayed.mT, d_errors)
            d_state -= k[..., None] * d_errors[..., None, :]
            dg[group] = (d_state * decayed).sum(-1).sum_to_size(len(group), *dg.shape[1:])
            d_bank[owners] = tokens.decayed(d_state, group)

    dg, d_beta, d_A_log, d_dt_bias = Activations(p).gradients(
        dg.view(p.g.shape), d_beta.view(p.beta.shape)
    )
    d_initial = None
    if p.initial_state is not None:
        d_initial = torch.empty_like(p.initial_state, memory_format=torch.contiguous_format)
        d_initial.copy_(tokens.user_layout(d_bank[:-1]))
    dq, dk = _key_gradient(p, p.q, dq * p.query_scale), _key_gradient(p, p.k, dk)
    dv = dv.view(p.v.shape).to(p.v.dtype)
    return Gradients(dq, dk, dv, dg, d_beta, d_initial, d_A_log, d_dt_bias)
