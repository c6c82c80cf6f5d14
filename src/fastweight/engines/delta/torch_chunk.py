"""One chunk of the gated delta rule in PyTorch, forward and backward.

Sequences and heads are merged into one batch axis: q and k are `[batch, tokens, K]`, values
`[batch, tokens, V]`, g and beta `[batch, tokens]`, states `[batch, K, V]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ChunkGradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def _row_dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)  # type: ignore[no-any-return]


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
        self.system = self.key_key * self.reach
        self.system.diagonal(dim1=1, dim2=2).fill_(1)

    def errors(self, v: Tensor, state: Tensor) -> Tensor:
        """How far each value is from what the state, as that token finds it, predicts."""
        residual = torch.bmm(self.k, state)
        torch.addcmul(v, residual, self.from_start, value=-1, out=residual)
        return self._solve(self.system.mT, residual, upper=True)

    @staticmethod
    def _solve(transposed: Tensor, right: Tensor, upper: bool) -> Tensor:
        """`transposed.mT⁻¹ @ right`. LAPACK is column-major, so this form needs no copies."""
        solution: Tensor = torch.linalg.solve_triangular(
            transposed, right.mT, upper=upper, left=False, unitriangular=True
        )
        return solution.mT

    def outputs(self, errors: Tensor, state: Tensor) -> Tensor:
        scores = torch.bmm(self.q, self.k.mT).mul_(self.reach)
        read = torch.bmm(self.q, state).mul_(self.from_start)
        return read.baddbmm_(scores, errors, beta=self.scale, alpha=self.scale)

    def advance(self, errors: Tensor, state: Tensor) -> None:
        """Turn the incoming state into the outgoing one, in place."""
        state.mul_(self.carry).baddbmm_(self.k.mT, errors * self.write)

    def backward(
        self, errors: Tensor, state: Tensor, d_out: Tensor, d_state: Tensor
    ) -> ChunkGradients:
        """The gradients of the chunk's inputs. `d_state` moves back to the incoming state's."""
        q, k, beta = self.q, self.k, self.beta
        d_out = d_out * self.scale
        query_key = torch.bmm(q, k.mT)
        d_errors = torch.bmm(k, d_state).mul_(self.to_end)
        feeds_state = _row_dot(d_errors, errors)
        d_errors.mul_(beta[:, :, None]).baddbmm_((query_key * self.reach).mT, d_out)
        dv = self._solve(self.system, d_errors, upper=False)

        by_query = torch.bmm(d_out, errors.mT).mul_(self.decay)
        by_key = torch.bmm(dv, errors.mT).mul_(self.decay).tril_(-1).neg_()
        pairs = query_key.mul_(by_query).addcmul_(by_key, self.key_key)
        own = pairs.diagonal(dim1=1, dim2=2).clone()
        feeds_tokens = pairs.tril_(-1).sum(1)
        reads = _row_dot(pairs, beta[:, None])

        read_out, read_residual = d_out.mul_(self.from_start), dv * -self.from_start
        dq, dk = torch.bmm(read_out, state.mT), torch.bmm(read_residual, state.mT)
        reads += _row_dot(dq, q) + _row_dot(dk, k)
        by_query, by_key = by_query.mul_(beta[:, None]), by_key.mul_(beta[:, None])
        dq.baddbmm_(by_query, k)
        dk.baddbmm_(by_query.mT, q).baddbmm_(by_key + by_key.mT, k)
        dk.baddbmm_(errors * self.write, d_state.mT)

        # A gate scales every path that starts before its token and ends at it or later.
        dg = (reads - feeds_tokens * beta).flip(1).cumsum(1).flip(1)
        dg[:, 1:] += (feeds_state * beta)[:, :-1].cumsum(1)
        dg += _row_dot(state.flatten(1), d_state.mul_(self.carry).flatten(1))[:, None]
        d_state.baddbmm_(q.mT, read_out).baddbmm_(k.mT, read_residual)
        return ChunkGradients(dq, dk, dv, dg, feeds_tokens + feeds_state + own)
