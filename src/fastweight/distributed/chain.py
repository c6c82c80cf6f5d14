"""The states at the cuts between ranks, from each rank's map `S → transition S + addend`.

Heads are dealt out: a rank gets all ranks' maps for a few heads, chains them, and sends the states
back. So it sends and receives one map and one state, until there are more ranks than heads.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _exchanged(x: Tensor, group: Any) -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=group)
    return received


def _dealt(x: Tensor, group: Any) -> Tensor:
    """From each rank's `[B, H, ...]`, to `[ranks, this rank's heads, ...]`."""
    heads, size = x.shape[0] * x.shape[1], group.size()
    padded = torch.nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 0, 0, -heads % size))
    return _exchanged(padded.reshape(size, padded.shape[0] // size, *x.shape[2:]), group)


def _returned(x: Tensor, like: Tensor, group: Any) -> Tensor:
    return _exchanged(x, group).flatten(0, 1)[: like.shape[0] * like.shape[1]].view(like.shape)


def _scan(transitions: Tensor, addends: Tensor) -> Tensor:
    """The state before each map."""
    states = [torch.zeros_like(addends[0])]
    for rank in range(addends.shape[0] - 1):
        states.append(torch.baddbmm(addends[rank], transitions[rank], states[-1]))
    return torch.stack(states)


def entering_states(transition: Tensor, addend: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """The states that enter this rank, and the transitions that it was dealt."""
    maps = _dealt(torch.cat([transition, addend], -1), group)
    transitions, addends = maps.split([transition.shape[3], addend.shape[3]], -1)
    return _returned(_scan(transitions, addends), addend, group), transitions.contiguous()


def leaving_gradients(transitions: Tensor, d_entering: Tensor, group: Any) -> Tensor:
    """The gradients of the states that leave. `d_entering` counts only this rank's own results."""
    backwards = _scan(transitions.mT.flip(0), _dealt(d_entering, group).flip(0))
    return _returned(backwards.flip(0), d_entering, group)
