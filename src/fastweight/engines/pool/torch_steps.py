"""A few tokens of each sequence through the whole mixer, from one read of its state, in PyTorch.

These are the chunk equations, with a token's ancestors in place of the tokens before it.
"""

import torch
from torch import Tensor

from fastweight.engines.delta.torch_activations import Activations, norm_factor
from fastweight.engines.mixer.problem import Problem
from fastweight.engines.norm import torch_backend as norm
from fastweight.engines.pool.storage import DEFERRED, DRAFTED, PENDING, Storage
from fastweight.engines.pool.torch_slots import (
    ancestry,
    current_windows,
    earlier_inputs,
    fold_where_due,
    pending_steps,
)
from fastweight.runtime.constants import CPU_CACHE_ELEMENTS, LARGEST_VALUE


def _convolve(p: Problem, inputs: Tensor, parents: Tensor | None) -> Tensor:
    """`inputs` are the windows and then the tokens."""
    (count, tokens, _), width, read = p.qkv.shape, p.conv_weight.shape[1], inputs[:, None]
    if parents is not None:
        every = torch.arange(tokens, device=parents.device).expand_as(parents)
        rows = torch.arange(count, device=parents.device)[:, None, None]
        read = inputs[rows, earlier_inputs(parents, every, width - 1)]
    total = (read * p.conv_weight.T.to(inputs.dtype).contiguous()).sum(2)
    return torch.nn.functional.silu(total if p.conv_bias is None else total.add_(p.conv_bias))


def _read_states(pool: Storage, slots: Tensor, readers: Tensor) -> Tensor:
    """On a CPU, large states are read where they lie."""
    if not slots.is_cpu or 8 * pool.states[0].numel() < CPU_CACHE_ELEMENTS:
        return readers @ pool.states[slots].to(readers.dtype).mT
    states = (pool.states[slot].to(readers.dtype).mT for slot in slots.tolist())
    return torch.stack([*map(torch.bmm, readers, states)])


def _read_past(pool: Storage, slots: Tensor, readers: Tensor) -> Tensor:
    keys, updates, total = (x.to(readers.dtype) for x in pending_steps(pool, slots, DEFERRED))
    return _read_states(pool, slots, readers * total.exp()).add_(readers @ keys.mT @ updates)


def _pair_scores(readers: Tensor, keys: Tensor, gates: Tensor, related: Tensor) -> Tensor:
    """`[N, Hv, 2, T, T]`: what each query and key reads of its ancestors' updates."""
    weights, token = related.to(gates.dtype), torch.arange(keys.shape[2], device=keys.device)
    if gates.shape[3] == 1:
        since = weights @ (gates * (token[:, None] > token))
        scores = (readers @ keys[:, :, None].mT).mul_(since.exp_()[:, :, None])
    else:
        columns = []
        for j in range(len(token)):
            written = (
                (weights[..., j + 1 :] @ gates[:, :, j + 1 :]).exp_().mul_(keys[:, :, j, None])
            )
            columns.append((readers * written[:, :, None]).sum(4))
        scores = torch.stack(columns, 4)
    return scores.where(related[:, :, None], 0)


def _mix_tree(
    pool: Storage, slots: Tensor, operands: list[Tensor], parents: Tensor
) -> tuple[Tensor, Tensor]:
    """Products would spread a stale token's NaN over its tree, so it is taken out and put back."""
    readers, v, gates, beta = operands
    related = ancestry(parents)[:, None]
    weights = related.to(v.dtype)
    readers, gates = readers + 0 * gates[:, :, None], gates.nan_to_num(0)
    decayed = readers * (weights @ gates).exp_()[:, :, None]
    by_query, by_key = _read_past(pool, slots, decayed.flatten(2, 3)).chunk(2, 2)
    scores, system = _pair_scores(readers, readers[:, :, 1], gates, related).unbind(2)
    residuals = (v - by_key).mul_(beta)
    lost = ~(residuals.abs() < LARGEST_VALUE)
    updates = torch.linalg.solve_triangular(
        (system * beta).nan_to_num_(0),
        residuals.masked_fill_(lost, 0),
        upper=False,
        unitriangular=True,
    )
    lost = weights @ lost.to(v.dtype) > 0
    o = (scores @ updates).add_(by_query)
    return o.masked_fill_(lost, torch.nan), updates.masked_fill_(lost, torch.nan)


def _mix_token(pool: Storage, slots: Tensor, operands: list[Tensor]) -> tuple[Tensor, Tensor]:
    readers, v, gates, beta = operands
    both = readers[:, :, :, 0]
    by_query, by_key = _read_past(pool, slots, both * gates.exp()).chunk(2, 2)
    updates = (v - by_key).mul_(beta)
    return torch.addcmul(by_query, both.prod(2, True).sum(3, True), updates), updates


def _operands(p: Problem, convolved: Tensor) -> list[Tensor]:
    """Unit queries and keys `[N, Hv, 2, T, K]`. Then v, log gates and beta `[N, Hv, T, any]`."""
    rule = p.rule(convolved)
    activations = Activations(rule)
    readers = torch.stack([rule.q, rule.k], 1).permute(0, 3, 1, 2, 4)
    readers = readers * norm_factor(readers)
    readers[:, :, 0] *= rule.query_scale
    rows = rule.v, activations.gate, activations.beta
    by_head = [(x if x.ndim == 4 else x[..., None]).transpose(1, 2) for x in rows]
    return [readers.repeat_interleave(p.z.shape[2] // p.key_heads, 1), *by_head]


def step(
    p: Problem, pool: Storage, slots: Tensor, parents: Tensor | None, lengths: Tensor
) -> Tensor:
    """y for a dense batch: of one token, or with `parents` of drafts that have these lengths."""
    fold_where_due(pool, slots)
    current, dtype = current_windows(pool, slots), torch.promote_types(p.qkv.dtype, pool.keys.dtype)
    inputs = torch.cat([pool.windows[current].to(dtype), p.qkv.to(dtype)], 1)
    operands, tokens = _operands(p, _convolve(p, inputs, parents)), p.qkv.shape[1]
    if parents is None:
        o, updates = _mix_token(pool, slots, operands)
    else:
        o, updates = _mix_tree(pool, slots, operands, parents)

    marks = pool.marks[slots]
    places = marks[:, :1, PENDING].clamp(max=DEFERRED - 1) + torch.arange(
        tokens, device=slots.device
    )
    steps = (
        (pool.keys, operands[0][:, :, 1]),
        (pool.updates, updates),
        (pool.log_gates, operands[2]),
    )
    for table, x in steps:
        table[slots[:, None], :, places] = x.transpose(1, 2).to(table.dtype)
    if parents is None:
        pool.windows[current] = inputs[:, 1:].to(pool.windows.dtype)
        marks[:, :, PENDING], marks[:, :, DRAFTED] = places + 1, 0
    else:
        pool.draft_inputs[slots, :tokens] = p.qkv.to(pool.draft_inputs.dtype)
        pool.draft_parents[slots, :tokens] = parents.int()
        marks[:, :, DRAFTED] = lengths[:, None]
    pool.marks[slots] = marks
    return norm.forward(p.norm(o.transpose(1, 2)), False)[0]
