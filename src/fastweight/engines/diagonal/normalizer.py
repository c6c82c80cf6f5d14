"""ABC: slot weights that a running softmax over time turns into writes and gates.

With `z = logcumsumexp(s)`, the write is `exp(s - z)` and the gate `z_before - z`. Both follow from
`s - z_before` without cancelling. Scans double their reach at each step, so they restart in each
packed sequence with no lengths on the host.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Normalizer:
    def __init__(
        self, s: Tensor, offsets: Tensor | None, reverse: bool, dtype: torch.dtype
    ) -> None:
        self._reverse, self._dtypes, tokens = reverse, (s.dtype, dtype), s.shape[1]
        place = torch.arange(tokens, device=s.device)
        first, beyond = torch.zeros_like(place), torch.full_like(place, tokens)
        if offsets is not None:
            offsets = offsets.long().contiguous()
            owners = torch.searchsorted(offsets, place, right=True).clamp(max=len(offsets) - 1)
            first, beyond = offsets[owners - 1], offsets[owners]
        # How many tokens of its sequence come before each one.
        self._before = self._ordered((beyond - 1 - place if reverse else place - first)[None])
        self._before = self._before[..., None, None]

        s = self._ordered(s).to(torch.float32 if s.is_mps else torch.float64)
        z = s.clone()
        for reach, joined in self._steps():
            z[:, reach:] = torch.logaddexp(z[:, reach:], z[:, :-reach].where(joined, -torch.inf))
        lead, continues = s - z.roll(1, 1), self._before > 0
        self._write = lead.sigmoid().where(continues, 1).to(dtype)
        self._gate = logsigmoid(-lead).where(continues, 0).to(dtype)

    def _ordered(self, x: Tensor) -> Tensor:
        return x.flip(1) if self._reverse else x

    def _steps(self) -> Iterator[tuple[int, Tensor]]:
        """Distances, and for each token from there on whether its sequence reaches that far."""
        for level in range(max(self._before.shape[1] - 1, 0).bit_length()):
            yield 1 << level, self._before[:, 1 << level :] >= 1 << level

    def writes(self) -> tuple[Tensor, Tensor]:
        return self._ordered(self._write), self._ordered(self._gate)

    def gradient(self, d_write: Tensor, d_gate: Tensor) -> Tensor:
        """That of s."""
        d_write, d_gate, continues = self._ordered(d_write), self._ordered(d_gate), self._before > 0
        kept = self._gate.exp()
        d_lead = (self._write * (d_write * kept - d_gate)).where(continues, 0)
        # dz_before = exp(gate) dz - d_lead, from each sequence's end.
        d_before, gate = -d_lead, self._gate.clone()
        for reach, joined in self._steps():
            carried = gate[:, :-reach].exp() * d_before[:, reach:]
            d_before[:, :-reach] += carried.where(joined, 0)
            gate[:, :-reach] += gate[:, reach:].where(joined, 0)
        dz = d_before.where(continues, 0).roll(-1, 1)
        return self._ordered(d_lead + self._write * dz).to(self._dtypes[0]).contiguous()
