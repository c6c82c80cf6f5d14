"""Gradients by the token loop in reverse, for a beta per channel. Any device."""

import math

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.torch_activations import Activations, norm_backward
from fastweight.engines.step.torch_tokens import Tokens, read_state
from fastweight.runtime.groups import Groups, has_groups, without_spare_tokens


def _bank(tokens: Tokens, given: Tensor | None) -> Tensor:
    bank = tokens.new_states(tokens.p.sequences + 1)
    if given is not None:
        bank[:-1] = tokens.user_layout(given)
    return bank


def _advance(tokens: Tokens, bank: Tensor, step: Tensor) -> Tensor:
    """Step the bank in place, and return the states from before."""
    owners = tokens.owners[step]
    before = bank[owners]
    bank[owners] = tokens.step(before, step)
    return before


def _key_gradient(p: Problem, x: Tensor, gradient: Tensor) -> Tensor:
    """Undo what `Tokens` did to q or k."""
    group = p.v.shape[2] // x.shape[2]
    gradient = gradient.view(*x.shape[:3], group, x.shape[3]).sum(3)
    return (norm_backward(x.to(gradient.dtype), gradient) if p.normalize else gradient).to(x.dtype)


def _backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """States are kept every √T steps, and those between are computed again."""
    tokens = Tokens(p)
    size = math.isqrt(len(tokens.steps)) + 1
    bank, kept = _bank(tokens, p.initial_state), []
    for first in range(0, len(tokens.steps), size):
        kept.append((tokens.steps[first : first + size], bank.clone()))
        for step in kept[-1][0]:
            _advance(tokens, bank, step)

    d_bank, d_out = _bank(tokens, d_final_state), d_out.flatten(0, 1).to(p.state_dtype)
    like = tokens.q, tokens.k, tokens.v, tokens.decay.loss[..., 0], tokens.beta
    dq, dk, dv, dg, d_beta = (x.new_empty(x.shape) for x in like)
    while kept:
        steps, bank = kept.pop()
        incoming = [_advance(tokens, bank, step) for step in steps]
        for step in reversed(steps):
            owners, k, beta, do = (x[step] for x in (tokens.owners, tokens.k, tokens.beta, d_out))
            decayed = tokens.decayed(incoming.pop(), step)
            errors = tokens.errors(decayed, step)
            dq[step] = read_state(tokens.written(decayed, errors, step).mT, do)
            d_state = d_bank[owners] + tokens.q[step][..., None] * do[..., None, :]
            d_update = read_state(d_state, k)
            d_beta[step] = (d_update * errors).sum_to_size(beta.shape)
            d_errors = dv[step] = d_update * beta
            dk[step] = read_state(d_state.mT, beta * errors) - read_state(decayed.mT, d_errors)
            d_state -= k[..., None] * d_errors[..., None, :]
            dg[step] = (d_state * decayed).sum(-1).sum_to_size(len(step), *dg.shape[1:])
            d_bank[owners] = tokens.decayed(d_state, step)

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


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    if has_groups(p):
        return Groups(p).backward(lambda _, *x: _backward(*x), d_out, d_final_state)
    *tokenwise, d_out = (without_spare_tokens(x, p.cu_seqlens) for x in (*p[:5], d_out))
    return _backward(Problem._make([*tokenwise, *p[5:]]), d_out, d_final_state)
