"""The PyTorch back end: the delta engine's loop, over chunks that pair tokens by halving."""

from functools import cached_property, partial

import torch
from torch import Tensor

from fastweight.engines.delta import torch_backend as loop
from fastweight.engines.delta.torch_chunk import ChunkGradients, invert_unit_lower, row_dot
from fastweight.engines.diagonal.torch_chunks import Chunks
from fastweight.runtime.decay import Decay


def _padded(x: Tensor) -> Tensor:
    """To a power of two of tokens, which halving needs. A token of zeros changes no state."""
    missing = (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]
    return torch.constant_pad_nd(x, (0, 0, 0, missing)) if missing else x


class Chunk:
    """`delta.torch_chunk.Chunk` with g `[batch, tokens, K]`.

    A token reads twice, with its query and with its key. Those *readers* are stacked in that order.
    """

    def __init__(self, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, scale: float) -> None:
        self.tokens, self.scale = k.shape[1], scale
        self.readers, self.beta = torch.stack([_padded(q), _padded(k)]), _padded(beta[:, :, None])
        self.decays = Chunks(self.readers[1], _padded(g), None)
        self.from_start = self.readers * self.decays.read
        self.to_end = self.readers[1] * self.decays.write
        self.carry = Decay.of(self.decays.total.mT)

    @cached_property
    def kept(self) -> tuple[Tensor, Tensor]:
        """Both readers' scores, and the inverse. A key does not read its own token."""
        scores = self.decays.scores(self.readers)
        return scores, invert_unit_lower(scores[1].tril_(-1) * self.beta.mT)

    def errors(self, v: Tensor, state: Tensor | None) -> Tensor:
        residual = _padded(v)
        if state is not None:
            residual = torch.baddbmm(residual, self.from_start[1], state, alpha=-1)
        return torch.bmm(self.kept[1], residual)

    def outputs(self, errors: Tensor, state: Tensor | None) -> Tensor:
        out = torch.bmm(self.kept[0][0] * (self.beta.mT * self.scale), errors)
        if state is not None:
            out.baddbmm_(self.from_start[0], state, alpha=self.scale)
        return out[:, : self.tokens]

    def advance(self, errors: Tensor, state: Tensor) -> None:
        self.carry.apply(state, out=state).baddbmm_(self.to_end.mT, errors * self.beta)

    def backward(
        self,
        kept: tuple[Tensor, Tensor],
        errors: Tensor,
        state: Tensor | None,
        d_out: Tensor,
        d_state: Tensor | None,
    ) -> ChunkGradients:
        (query_key, key_key), inverse = kept
        d_out, updates = _padded(d_out) * self.scale, errors * self.beta
        d_updates = torch.bmm(query_key.mT, d_out)
        if d_state is not None:
            d_updates.baddbmm_(self.to_end, d_state)
        dv = torch.bmm(inverse.mT, d_updates * self.beta)
        d_beta = row_dot(d_updates.baddbmm_(key_key.mT, dv, alpha=-1), errors)

        # From here on it is GLA's backward pass, with two query heads and the updates for values.
        d_reads = torch.stack([d_out, -dv])
        d_scores = d_reads @ updates.mT
        d_scores[1].tril_(-1)
        dg = torch.zeros_like(self.to_end)
        if state is None or d_state is None:
            d_from_start, d_to_end = torch.zeros_like(self.readers), torch.zeros_like(dg)
        else:
            d_from_start, d_to_end = d_reads @ state.mT, torch.bmm(updates, d_state.mT)
            dg += state.mul_(self.carry.apply(d_state, out=d_state)).sum(2)[:, None]
            for reader, d_read in zip(self.from_start, d_reads, strict=True):
                d_state.baddbmm_(reader.mT, d_read)
        dq, dk = self.decays.query_gradient(d_from_start, d_scores, self.readers, dg)
        dk += self.decays.key_gradient(d_to_end, d_scores, self.readers, dg)
        dk.addcmul_(d_scores[0].diagonal(dim1=1, dim2=2)[:, :, None], self.readers[0])
        return ChunkGradients._make(d[:, : self.tokens] for d in (dq, dk, dv, dg, d_beta))


forward, backward = partial(loop.forward, kind=Chunk), partial(loop.backward, kind=Chunk)
