"""What happens inside chunks, in PyTorch, for many at once. Tiles are `[..., tokens, channels]`.

Pairs of tokens are taken by halving. Those that straddle the middle of a block decay through that
middle, which gives the reader and the writer a factor each, and neither is above 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def _earlier(x: Tensor, half: int) -> Tensor:
    return x.unflatten(-2, (-1, 2, half))[..., 0, :, :]


def _later(x: Tensor, half: int) -> Tensor:
    return x.unflatten(-2, (-1, 2, half))[..., 1, :, :]


def _straddling(pairs: Tensor, half: int) -> Tensor:
    """A view of each block's later readers and earlier writers, as `[..., blocks, half, half]`."""
    columns = _later(pairs, half).unflatten(-1, (-1, 2, half))[..., 0, :]
    return columns.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


class _Level(NamedTuple):
    half: int
    read: Tensor  # from the middle of each block to its later tokens
    write: Tensor  # from its earlier tokens to the middle


class Chunks:
    """The keys and decays of some chunks. With a bonus, a token reads before its own gate.

    Queries may have a further first axis, for several readers of the same keys.
    """

    def __init__(self, k: Tensor, g: Tensor, bonus: Tensor | None) -> None:
        self.k, self.exclusive = k, bonus is not None
        self.own_key = k if bonus is None else k * bonus[:, None]
        self.read = torch.ones_like(g) if self.exclusive else g.exp()
        self.write = torch.ones_like(g)
        self.total, self.levels = g, []
        for half in (1 << level for level in range(g.shape[-2].bit_length() - 1)):
            read, write = _later(self.read, half), _earlier(self.write, half)
            self.levels.append(_Level(half, read.clone(), write.clone()))
            before, after = _earlier(self.total, 1), _later(self.total, 1)
            read *= before.exp()
            write *= after.exp()
            self.total = (before + after).squeeze(-2)

    def scores(self, q: Tensor) -> Tensor:
        """How much each token reads of each value."""
        scores = torch.diag_embed((q * self.own_key).sum(-1))
        for half, read, write in self.levels:
            block = (_later(q, half) * read) @ (_earlier(self.k, half) * write).mT
            _straddling(scores, half).copy_(block)
        return scores

    def _crossed_by_readers(self, paths: Tensor) -> Tensor:
        """For each gate, the sum of the paths that end at a token after it."""
        crossed = paths.flip(-2).cumsum(-2).flip(-2)
        return torch.constant_pad_nd(crossed, (0, 0, -1, 1)) if self.exclusive else crossed

    @staticmethod
    def _crossed_by_writers(paths: Tensor) -> Tensor:
        return torch.constant_pad_nd(paths.cumsum(-2), (0, 0, 1, -1))

    def query_gradient(
        self, d_read: Tensor, d_scores: Tensor, q: Tensor | None = None, dg: Tensor | None = None
    ) -> Tensor:
        """From those of `q * read` and the scores. The readers' share is added to any `dg`."""
        dq = d_read * self.read
        if q is not None and dg is not None:
            dg += self._crossed_by_readers((q * dq).sum_to_size(dg.shape))
        for half, read, write in self.levels:
            part = (_straddling(d_scores, half) @ (_earlier(self.k, half) * write)).mul_(read)
            _later(dq, half).add_(part)
            if q is not None and dg is not None:
                paths = part.mul_(_later(q, half)).sum_to_size(read.shape)
                _later(dg, half).add_(self._crossed_by_readers(paths))
        return dq.addcmul_(d_scores.diagonal(dim1=-2, dim2=-1)[..., None], self.own_key)

    def key_gradient(self, d_write: Tensor, d_scores: Tensor, q: Tensor, dg: Tensor) -> Tensor:
        """The same for `k * write` and the writers, without what a token reads of itself."""
        dk = d_write * self.write
        dg += self._crossed_by_writers(self.k * dk)
        for half, read, write in self.levels:
            part = _straddling(d_scores, half).mT @ (_later(q, half) * read)
            part = part.sum_to_size(write.shape).mul_(write)
            _earlier(dk, half).add_(part)
            _earlier(dg, half).add_(self._crossed_by_writers(part.mul_(_earlier(self.k, half))))
        return dk
