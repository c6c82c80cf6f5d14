"""Gated Slot Attention. Its states are linear in those that enter, but its outputs are not.

So a rank runs what leaves it once for the addend, and runs again from the true states. The
backward pass does the same with what enters. Joined states are `[N, H, M, K + V]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight.distributed.chain import entering_states
from fastweight.distributed.passes import Backward, Forward, Passes
from fastweight.distributed.shard import Part, Shard
from fastweight.engines.diagonal import operator
from fastweight.runtime.buffer import forced_backend


class _Slots(Passes):
    def zeros(self, p: Any, number: int) -> Tensor:
        shape = number, *p.s.shape[2:], p.k.shape[3] + p.v.shape[3]
        return p.v.new_zeros(shape, dtype=p.state_dtype)

    def joined(self, states: Sequence[Tensor]) -> Tensor:
        return torch.cat([states[0].mT, states[1]], -1)

    def parted(self, p: Any, joined: Tensor) -> tuple[Tensor, ...]:
        keys, values = joined.split([p.k.shape[3], p.v.shape[3]], -1)
        return keys.mT.contiguous(), values.contiguous()

    def _part(self, p: Any, part: Part, starts: Tensor) -> Any:
        """It neither keeps nor reads the states of chunks."""
        p = part.of(p, self.tokenwise)._replace(checkpoint_level=2)
        return self.starting(p, starts[part.sequences])

    def forward(self, p: Any, shard: Shard, starts: Tensor) -> Forward:
        addend = self.zeros(p, p.v.shape[0])
        if (tail := shard.tail) is not None:
            finals = self.joined(self.engine.forward(self._part(p, tail, starts), True)[1:])
            addend = shard.by_row(finals, shard.leaves[tail.sequences])
        decay = p.g.sum(1, dtype=addend.dtype).exp().diag_embed()
        transition = shard.by_row(decay, shard.enters & shard.leaves)
        entering, transitions = entering_states(transition, addend, shard.group)
        p = self.starting(p, entering.where(shard.enters, starts))
        out, keys, values, *kept = self.engine.forward_op(p, True, forced_backend(p.v))
        return Forward(out, self.joined((keys, values)), entering, transitions, (*kept,))

    def d_entering(self, p: Any, shard: Shard, saved: Backward) -> Tensor:
        (weights, *unread), head = saved.kept, shard.head
        assert head is not None
        cotangents = saved.d_out[:, head.tokens], *self.parted(p, saved.d_finals[head.sequences])
        part, kept = self._part(p, head, saved.starts), (weights[:, head.tokens], *unread)
        d = self.engine.gradients(part, *cotangents, *kept, saved.forced)
        d_starts = self.joined((d.initial_keys, d.initial_values))
        return shard.by_row(d_starts, shard.enters[head.sequences])


SLOTS = _Slots(operator.SLOTS, 5, ("initial_keys", "initial_values"))
