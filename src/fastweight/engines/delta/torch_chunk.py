"""One chunk of the gated delta rule in PyTorch, forward and backward.

Sequences and heads are merged into one batch axis: q and k are `[batch, tokens, K]`, values
`[batch, tokens, V]`, g and beta `[batch, tokens]`, states `[batch, K, V]`. Where no state enters
a chunk and none leaves it, states are None.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class ChunkGradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def invert_unit_lower(tile: Tensor) -> Tensor:
    """`(I + L)⁻¹`, where L is what lies below the diagonal. It overwrites that diagonal."""
    tile.diagonal(dim1=1, dim2=2).fill_(1)
    identity = torch.eye(tile.shape[1], dtype=tile.dtype, device=tile.device).expand_as(tile)
    inverse: Tensor = torch.linalg.solve_triangular(tile, identity, upper=False, unitriangular=True)
    return inverse


class Chunk:
    """The tiles of a chunk that do not depend on the state. `g` must be finite."""

    def __init__(self, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, scale: float) -> None:
        self.q, self.k, self.beta, self.scale = q, k, beta, scale
        # The running sum is kept in two parts, as in `tiles.decay`, so that differences are exact.
        coarse = (g * 16).round_().div_(16)
        coarse, fine = coarse.cumsum(1), (g - coarse).cumsum(1)
        exponent = (coarse[:, :, None] - coarse[:, None]).add_(fine[:, :, None] - fine[:, None])
        self.decay = exponent.tril_().exp_().tril_()
        self.from_start = (coarse + fine).exp_()[:, :, None]
        self.to_end = self.decay[:, -1, :, None]
        self.carry = self.from_start[:, -1:]
        self.write = self.to_end * beta[:, :, None]
        self.reach = self.decay * beta[:, None]
        self.key_key = torch.bmm(k, k.mT)

    @cached_property
    def kept(self) -> Tensor:
        """The inverse, which the backward pass does not compute twice."""
        return invert_unit_lower(self.key_key * self.reach)

    def errors(self, v: Tensor, state: Tensor | None) -> Tensor:
        """How far each value is from what the state, as that token finds it, predicts."""
        if state is None:
            return torch.bmm(self.kept, v)
        residual = torch.bmm(self.k, state)
        torch.addcmul(v, residual, self.from_start, value=-1, out=residual)
        return torch.bmm(self.kept, residual)

    def outputs(self, errors: Tensor, state: Tensor | None) -> Tensor:
        scores = torch.bmm(self.q, self.k.mT).mul_(self.reach)
        if state is None:
            return torch.bmm(scores.mul_(self.scale), errors)
        read = torch.bmm(self.q, state).mul_(self.from_start)
        return read.baddbmm_(scores, errors, beta=self.scale, alpha=self.scale)

    def advance(self, errors: Tensor, state: Tensor) -> None:
        """Turn the incoming state into the outgoing one, in place."""
        state.mul_(self.carry).baddbmm_(self.k.mT, errors * self.write)

    def backward(
        self,
        inverse: Tensor,
        errors: Tensor,
        state: Tensor | None,
        d_out: Tensor,
        d_state: Tensor | None,
    ) -> ChunkGradients:
        """The gradients of the chunk's inputs. `d_state` moves back a chunk; `state` is spent."""
        q, k, beta = self.q, self.k, self.beta
        d_out = d_out * self.scale
        query_key = torch.bmm(q, k.mT)
        d_errors = (
            torch.zeros_like(errors) if d_state is None else torch.bmm(k, d_state).mul_(self.to_end)
        )
        feeds_state = row_dot(d_errors, errors)
        d_errors.mul_(beta[:, :, None]).baddbmm_((query_key * self.reach).mT, d_out)
        dv = torch.bmm(inverse.mT, d_errors)

        by_query = torch.bmm(d_out, errors.mT).mul_(self.decay)
        by_key = torch.bmm(dv, errors.mT).mul_(self.decay).tril_(-1).neg_()
        pairs = query_key.mul_(by_query).addcmul_(by_key, self.key_key)
        feeds_tokens = pairs.sum(1)
        crossing = pairs.mul_(beta[:, None]).cumsum(2).tril_(-1).sum(1)

        by_query, by_key = by_query.mul_(beta[:, None]), by_key.mul_(beta[:, None])
        dq, dk = torch.bmm(by_query, k), torch.bmm(by_query.mT, q).baddbmm_(by_key + by_key.mT, k)

        # A gate scales every path that starts before its token and ends at it or later.
        dg = torch.constant_pad_nd(crossing + (feeds_state * beta).cumsum(1), (1, -1))
        if state is not None and d_state is not None:
            read_out, read_residual = d_out.mul_(self.from_start), dv * -self.from_start
            dq_state, dk_state = torch.bmm(read_out, state.mT), torch.bmm(read_residual, state.mT)
            dg += (row_dot(dq_state, q) + row_dot(dk_state, k)).flip(1).cumsum(1).flip(1)
            dq += dq_state
            dk.add_(dk_state).baddbmm_(errors * self.write, d_state.mT)
            dg += state.mul_(d_state.mul_(self.carry)).sum((1, 2))[:, None]
            d_state.baddbmm_(q.mT, read_out).baddbmm_(k.mT, read_residual)
        return ChunkGradients(dq, dk, dv, dg, feeds_tokens + feeds_state)
