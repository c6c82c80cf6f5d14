"""ABC: slot weights that a running softmax over time turns into writes and gates.

With `z = logcumsumexp(s)`, the write is `exp(s - z)` and the gate `z_before - z`. Both follow from
`s - z_before` without cancelling. Scans double their reach in each round, so they restart in each
packed sequence with no lengths on the host.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Pair = tuple[Tensor, Tensor]  # the writes and the gates


def _ordered(x: Tensor, reverse: bool) -> Tensor:
    return x.flip(1) if reverse else x


def _tokens_before(s: Tensor, offsets: Tensor | None, reverse: bool) -> Tensor:
    """How many tokens of its sequence come before each one, in the order of travel.

    A spare token has none, and so stands alone.
    """
    token = torch.arange(s.shape[1], device=s.device)
    first, beyond = torch.zeros_like(token), torch.full_like(token, s.shape[1])
    if offsets is not None:
        offsets = offsets.long().contiguous()
        owners = torch.searchsorted(offsets, token, right=True).clamp(max=len(offsets) - 1)
        first, beyond = offsets[owners - 1], offsets[owners]
    before = (beyond - 1 - token if reverse else token - first).where(token < beyond, 0)
    return _ordered(before[None, :, None, None], reverse)


def _doublings(before: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Distances, and for each token from there on whether its sequence reaches that far."""
    for level in range(max(before.shape[1] - 1, 0).bit_length()):
        yield 1 << level, before[:, 1 << level :] >= 1 << level


def writes(s: Tensor, offsets: Tensor | None, reverse: bool, dtype: torch.dtype) -> Pair:
    before = _tokens_before(s, offsets, reverse)
    s = _ordered(s, reverse).to(torch.float32 if s.is_mps else torch.float64)
    z = s.clone()
    for reach, joined in _doublings(before):
        z[:, reach:] = torch.logaddexp(z[:, reach:], z[:, :-reach].where(joined, -torch.inf))
    lead = s - z.roll(1, 1)
    write, gate = lead.sigmoid().where(before > 0, 1), logsigmoid(-lead).where(before > 0, 0)
    return _ordered(write.to(dtype), reverse), _ordered(gate.to(dtype), reverse)


def gradient(s: Tensor, offsets: Tensor | None, reverse: bool, pair: Pair, d_pair: Pair) -> Tensor:
    """That of s."""
    before = _tokens_before(s, offsets, reverse)
    write, gate, d_write, d_gate = (_ordered(x, reverse) for x in (*pair, *d_pair))
    d_lead = (write * (d_write * gate.exp() - d_gate)).where(before > 0, 0)
    # dz_before = exp(gate) dz - d_lead, from each sequence's end.
    d_before, gate = -d_lead, gate.clone()
    for reach, joined in _doublings(before):
        carried = gate[:, :-reach].exp() * d_before[:, reach:]
        d_before[:, :-reach] += carried.where(joined, 0)
        gate[:, :-reach] += gate[:, reach:].where(joined, 0)
    dz = d_before.where(before > 0, 0).roll(-1, 1)
    return _ordered(d_lead + write * dz, reverse).to(s.dtype).contiguous()
