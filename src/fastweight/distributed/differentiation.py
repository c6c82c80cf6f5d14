"""One call across the ranks, as a single node of autograd.

So every rank makes the same exchanges in the same order, whichever results its own loss uses.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastweight.distributed.chain import leaving_gradients
from fastweight.distributed.passes import Backward, Passes
from fastweight.distributed.shard import Shard
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.sharding import has_shards, on_local_shards


def _summed(x: Tensor, shard: Shard) -> Tensor:
    """Over the ranks, in place."""
    dist.all_reduce(x, group=shard.group)
    return x


def _held_starts(passes: Passes, p: Any, shard: Shard, given: Tensor | None) -> Tensor:
    if given is not None:
        return given[shard.held].where(~shard.enters, 0)
    return passes.zeros(p, p.v.shape[0] if shard.offsets is None else shard.offsets.shape[0] - 1)


class _AcrossRanks(torch.autograd.Function):
    """`bare` is the problem without its differentiable fields, which follow as `inputs`."""

    @staticmethod
    def forward(
        ctx: Any,
        passes: Passes,
        shard: Shard,
        bare: Any,
        given: Tensor | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        p = type(bare)(*inputs, *bare[len(inputs) :])
        with torch.autocast(p.v.device.type, enabled=False):
            done = passes.forward(p, shard, _held_starts(passes, p, shard, given))
        ctx.call = passes, shard, bare, forced_backend(p.v), len(inputs)
        ctx.save_for_backward(*inputs, given, done.entering, done.transitions, *done.kept)
        final = done.finals.new_empty(0)
        if shard.want_final:
            final = _summed(shard.among_all(done.finals.where(shard.ends, 0)), shard)
        # Under `torch.compile`, torch 2.11 silently drops the gradient of a result that two
        # operations returned, as one in place does. `detach` makes each a tensor of its own.
        return done.out.detach(), final.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        passes, shard, bare, forced, count = ctx.call
        saved = ctx.saved_tensors
        p = type(bare)(*saved[:count], *bare[count:])
        given, entering, transitions, *kept = saved[count:]
        starts = entering.where(shard.enters, _held_starts(passes, p, shard, given))
        if shard.want_final:
            d_final = _summed(d_final.clone(memory_format=torch.contiguous_format), shard)
            d_finals = d_final[shard.held].where(shard.ends, 0)
        else:
            d_finals = torch.zeros_like(starts)

        with torch.autocast(p.v.device.type, enabled=False):
            if shard.head is None:
                d_entering = torch.zeros_like(entering)
            else:
                known = Backward(starts, kept, d_out, d_finals, forced)
                d_entering = passes.d_entering(p, shard, known)
            d_leaving = leaving_gradients(transitions, d_entering, shard.group)
        d_states = passes.parted(p, d_leaving.where(shard.leaves, d_finals))
        for_engine = kept if passes.engine.kept else ()
        d = passes.engine.gradients(
            passes.starting(p, starts), d_out, *d_states, *for_engine, forced
        )
        d_given = None
        if given is not None:
            d_starts = passes.joined([getattr(d, name) for name in passes.states])
            d_given = shard.among_all(d_starts.where(~shard.enters, 0))
        return None, None, None, d_given, *d._replace(**dict.fromkeys(passes.states))


def _given_states(passes: Passes, p: Any) -> Tensor | None:
    """Joined, with zeros for an absent one."""
    states = [getattr(p, name) for name in passes.states]
    if not (present := [x for x in states if x is not None]):
        return None
    states = [x if x is None or not p.state_v_first else x.mT for x in states]
    if len(present) < len(states):
        zeros = passes.parted(p, passes.zeros(p, present[0].shape[0]))
        states = [zero if x is None else x for x, zero in zip(states, zeros, strict=True)]
    return passes.joined([x.to(p.state_dtype) for x in states])


def across_ranks(passes: Passes, p: Any, shard: Shard) -> Any:
    """This rank's outputs, and each final state of the whole batch or None."""
    if has_shards(p):
        return on_local_shards(lambda local: across_ranks(passes, local, shard), p)
    own = p._replace(cu_seqlens=shard.offsets, state_v_first=False, **dict.fromkeys(passes.states))
    count = passes.engine.differentiable
    bare = type(p)(*[None] * count, *own[count:])
    out, final = _AcrossRanks.apply(passes, shard, bare, _given_states(passes, p), *own[:count])
    if not shard.want_final:
        return out, *[None] * len(passes.states)
    return out, *[x.mT.contiguous() if p.state_v_first else x for x in passes.parted(p, final)]
