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


def _states_before(maps: Tensor) -> Tensor:
    """From a zero start, for each rank's `[transition | addend]`. The maps are overwritten.

    Each round composes maps that span twice as many ranks, as the host is too slow for a product
    per rank.
    """
    rows, span = maps.shape[2], 1
    while span < maps.shape[0] - 1:
        later = maps[span:-1]
        composed = later[..., :rows] @ maps[: -1 - span]
        later[..., :rows].zero_()
        later += composed
        span *= 2
    return torch.nn.functional.pad(maps[:-1, ..., rows:], (0, 0, 0, 0, 0, 0, 1, 0))


def entering_states(transition: Tensor, addend: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """The states that enter this rank, and the transitions that it was dealt."""
    maps = _dealt(torch.cat([transition, addend], -1), group)
    transitions = maps[..., : transition.shape[3]].clone()
    return _returned(_states_before(maps), addend, group), transitions


def leaving_gradients(transitions: Tensor, d_entering: Tensor, group: Any) -> Tensor:
    """The gradients of the states that leave. `d_entering` counts only this rank's own results."""
    maps = torch.cat([transitions.mT, _dealt(d_entering, group)], -1)
    return _returned(_states_before(maps.flip(0)).flip(0), d_entering, group)
