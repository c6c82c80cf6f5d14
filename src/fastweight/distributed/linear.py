"""The delta rules, GLA and RWKV-6, whose outputs are linear in the state that enters.

A rank first runs as if nothing entered. A second run, from the identity and with zero values,
gives the transition and each token's *reach*: the query that it puts to the entering state. One
product with the reach then completes the outputs, and another gives that state's gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight.distributed.chain import entering_states
from fastweight.distributed.passes import Backward, Forward, Passes
from fastweight.distributed.shard import Shard
from fastweight.engines.delta import operator as delta
from fastweight.engines.diagonal import operator as diagonal
from fastweight.engines.kda import operator as kda

_WIDENS = "dtype" in torch.ops.aten.bmm.overloads()  # from torch 2.8


def _wide_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A sum over all tokens can be beyond the range of fp16."""
    if _WIDENS and a.is_cuda and torch.version.hip is None and a.dtype != dtype:
        return torch.bmm(a, b, out_dtype=dtype)
    return torch.bmm(a.to(dtype), b.to(dtype))


class _Linear(Passes):
    def zeros(self, p: Any, number: int) -> Tensor:
        shape = number, p.v.shape[2], p.k.shape[3], p.v.shape[3]
        return p.v.new_zeros(shape, dtype=p.state_dtype)

    def joined(self, states: Sequence[Tensor]) -> Tensor:
        return states[0]

    def parted(self, p: Any, joined: Tensor) -> tuple[Tensor, ...]:
        return (joined.contiguous(),)

    def _from_identity(self, p: Any, enters: Tensor) -> tuple[Tensor, Tensor]:
        """The reach and each sequence's transition. Both are zero unless the sequence enters."""
        p = p._replace(v=p.v.new_zeros(*p.v.shape[:3], p.k.shape[3]))
        identity = self.zeros(p, p.sequences)
        identity.diagonal(dim1=2, dim2=3).copy_(enters[..., 0])
        return self.engine.forward(self.starting(p, identity), True)

    def forward(self, p: Any, shard: Shard, starts: Tensor) -> Forward:
        out, finals = self.engine.forward(self.starting(p, starts), True)
        addend, head = shard.by_row(finals, shard.leaves), shard.head
        if head is None:
            nothing = addend.new_zeros(*addend.shape[:3], addend.shape[2])
            return Forward(out, finals, *entering_states(nothing, addend, shard.group), ())

        reach, moves = self._from_identity(head.of(p, self.tokenwise), shard.enters[head.sequences])
        transition = shard.by_row(moves, shard.leaves[head.sequences])
        entering, transitions = entering_states(transition, addend, shard.group)
        for row in range(out.shape[0]):
            by_head = out[row, head.tokens].transpose(0, 1)
            if out.dtype == torch.float16:  # which lacks a state's range
                by_head += reach[row].transpose(0, 1).to(entering.dtype) @ entering[row]
            else:
                by_head.baddbmm_(reach[row].transpose(0, 1), entering[row].to(out.dtype))
        finals[head.sequences] += moves @ entering
        return Forward(out, finals, entering, transitions, (reach, moves))

    def d_entering(self, p: Any, shard: Shard, saved: Backward) -> Tensor:
        (reach, moves), head = saved.kept, shard.head
        assert head is not None
        d = shard.by_row(moves.mT @ saved.d_finals[head.sequences], shard.enters[head.sequences])
        d_out = shard.of_entering(saved.d_out)
        for row in range(d.shape[0]):
            by_head = d_out[row].transpose(0, 1)
            d[row] += _wide_product(reach[row].permute(1, 2, 0), by_head, d.dtype)
        return d


DELTA = _Linear(delta.CHUNKED, 5, ("initial_state",))
KDA = _Linear(kda.KDA, 5, ("initial_state",))
DIAGONAL = _Linear(diagonal.DIAGONAL, 4, ("initial_state",))
