"""A problem as a flat list of tokens, and one token's step, in PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.delta.torch_activations import Activations, norm_factor
from fastweight.runtime.decay import Decay
from fastweight.runtime.groups import sequence_offsets


def read_state(state: Tensor, x: Tensor) -> Tensor:
    """`Sᵀ x`. A matrix product would follow the tf32 setting."""
    return (state * x[..., None]).sum(-2)


def _operands(p: Problem) -> list[Tensor]:
    """q, k, v, beta and the two parts of the decay."""
    activations, heads = Activations(p), p.v.shape[2]
    q, k, v = (x.to(p.state_dtype) for x in (p.q, p.k, p.v))
    if p.normalize:
        q, k = q * norm_factor(q), k * norm_factor(k)
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q * p.query_scale, k))
    loss, rest = Decay.of(activations.gate)
    operands = q, k, v, activations.beta, loss, torch.ones_like(loss) if rest is None else rest
    return [(x if x.ndim == 4 else x[..., None]).flatten(0, 1) for x in operands]


def _single_tokens(p: Problem) -> Iterator[Problem]:
    for token in zip(*(x.flatten(0, 1) for x in p[:5]), strict=True):
        copies = [x[None, None].clone(memory_format=torch.contiguous_format) for x in token]
        yield Problem._make([*copies, *p[5:]])


class Tokens:
    """Tensors are `[B * T, Hv, channels or 1]`, activated and in the working dtype.

    `steps` lists tokens that can step together, each after the tokens before it in its sequence.
    """

    def __init__(self, p: Problem) -> None:
        self.p, (batch, length, _, _) = p, p.v.shape
        # PyTorch's results depend on the shapes of a call, so invariance takes each token alone.
        alone = p.batch_invariant and batch * length > 0
        operands = (
            map(torch.cat, zip(*map(_operands, _single_tokens(p)), strict=True))
            if alone
            else _operands(p)
        )
        self.q, self.k, self.v, self.beta, *decay = operands
        self.decay = Decay(*(part[..., None] for part in decay))

        v = self.v
        index = torch.arange(batch * length, device=v.device)
        offsets = sequence_offsets(p.v, p.cu_seqlens)
        self.starts, self.lengths = offsets[:-1], offsets.diff()
        owners = torch.searchsorted(offsets, index, right=True) - 1
        self.covered = (owners >= 0) & (owners < p.sequences)
        self.owners = owners.where(self.covered, p.sequences)  # one more, for all other tokens
        self.positions = index - offsets[self.owners]
        if p.cu_seqlens is None and not alone:
            self.steps = list(index.view(batch, length).T)
        else:  # which also leaves the lengths on the device
            self.steps = list(index[:, None])

    def decayed(self, state: Tensor, tokens: Tensor) -> Tensor:
        return self.decay.at(tokens).apply(state)

    def errors(self, decayed: Tensor, tokens: Tensor) -> Tensor:
        return self.v[tokens] - read_state(decayed, self.k[tokens])

    def written(self, decayed: Tensor, errors: Tensor, tokens: Tensor) -> Tensor:
        update = self.beta[tokens] * errors
        return decayed + self.k[tokens][..., None] * update[..., None, :]

    def step(self, state: Tensor, tokens: Tensor) -> Tensor:
        decayed = self.decayed(state, tokens)
        return self.written(decayed, self.errors(decayed, tokens), tokens)

    def new_states(self, count: int) -> Tensor:
        return self.v.new_zeros(count, *self.k.shape[1:], self.v.shape[2])

    def user_layout(self, states: Tensor) -> Tensor:
        return states.mT if self.p.state_v_first else states
