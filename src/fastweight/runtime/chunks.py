"""The order in which a PyTorch back end visits chunks, with no padding to the longest sequence.

A visit is one chunk of one or more sequences. A sequence's visits come in time order, so a backward
pass walks the list in reverse.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastweight.runtime.constants import CPU_CACHE_ELEMENTS

_DEVICE_ELEMENTS = 1 << 24  # of a tile: enough to amortise its launches
_MOST_STATELESS = 32  # packed sequences that count towards an average length


@dataclass(frozen=True)
class SlicedVisit:
    """A visit whose tokens are known on the host. It reads views."""

    batch: slice
    time: slice
    sequences: slice

    def read(self, x: Tensor) -> Tensor:
        return x[self.batch, self.time]

    def write(self, x: Tensor, values: Tensor) -> None:
        x[self.batch, self.time] = values

    def read_state(self, states: Tensor) -> Tensor:
        return states[self.sequences]

    def write_state(self, states: Tensor, state: Tensor) -> None:
        """`state` is the view from `read_state`, updated in place, so nothing is left to do."""


@dataclass(frozen=True)
class GatheredVisit:
    """A visit whose tokens are known only on the device. It reads zeros past the sequence's end."""

    tokens: Tensor  # [chunk]
    present: Tensor  # [chunk]
    sequence: Tensor  # [1]

    def _masked(self, values: Tensor) -> Tensor:
        return values.where(self.present.view(-1, *[1] * (values.ndim - 2)), 0)

    def read(self, x: Tensor) -> Tensor:
        return self._masked(x.index_select(1, self.tokens))

    def write(self, x: Tensor, values: Tensor) -> None:
        """`x` must start as zeros: absent tokens add zero to other visits' rows."""
        x.index_add_(1, self.tokens, self._masked(values).to(x.dtype))

    def read_state(self, states: Tensor) -> Tensor:
        return states.index_select(0, self.sequence)

    def write_state(self, states: Tensor, state: Tensor) -> None:
        states.index_copy_(0, self.sequence, state)


Visit = SlicedVisit | GatheredVisit


def plan_visits(
    batch: int, tokens: int, offsets: Tensor | None, chunk: int, lanes: int
) -> list[Visit]:
    """The visits for a batch. Up to `lanes` sequences of a dense one share a visit."""
    if offsets is None:
        return [
            SlicedVisit(rows, slice(start, start + chunk), rows)
            for rows in (slice(first, first + lanes) for first in range(0, batch, lanes))
            for start in range(0, tokens, chunk)
        ]
    if offsets.device.type == "cpu":
        return [
            SlicedVisit(slice(1), slice(start, min(start + chunk, end)), slice(n, n + 1))
            for n, (first, end) in enumerate(pairwise(offsets.clamp(0, tokens).tolist()))
            for start in range(first, end, chunk)
        ]
    return gathered_visits(tokens, offsets, chunk)


def is_stateless(p: Any, chunk: int, has_final: bool) -> bool:
    """Whether each sequence is one chunk, which no state enters or leaves.

    The states of short sequences would be most of their cost.
    """
    plain = p.initial_state is None and p.cu_seqlens is None and not has_final
    return plain and 0 < p.v.shape[1] <= chunk and not p.batch_invariant


def averages_at_most(p: Any, tokens: int) -> bool:
    """Whether a problem's sequences are that short. Without states, many are likely padding."""
    is_padded = p.cu_seqlens is not None and p.initial_state is None
    sequences = min(p.sequences, _MOST_STATELESS) if is_padded else p.sequences
    return bool(p.v.shape[0] * p.v.shape[1] <= tokens * sequences)


def count_entries(number: int, tokens: int, packed: bool, chunk: int) -> int:
    """The entries that `number` sequences need, in rows of `tokens`. See `tiles.sequences`."""
    return tokens // chunk + number if packed else number * ((tokens + chunk - 1) // chunk)


def count_chunk_states(entries: int, tokens: int, chunk: int, is_by_entry: bool) -> int:
    """For each head. See `tiles.workspaces`."""
    return entries if is_by_entry else tokens // chunk + 1


def gathered_visits(tokens: int, offsets: Tensor, chunk: int) -> list[Visit]:
    """Visits for packed sequences, planned without reading the offsets on the host."""
    if tokens == 0 or offsets.shape[0] == 1:
        return []
    return [
        GatheredVisit(*row) for row in zip(*packed_entries(tokens, offsets, chunk), strict=True)
    ]


def packed_entries(tokens: int, offsets: Tensor, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `GatheredVisit` for every entry.

    Sequence n owns the entries from `offsets[n] // chunk + n` on, as in `tiles.sequences`.
    """
    number = offsets.shape[0] - 1
    offsets = offsets.long().clamp(0, tokens)
    first_entries = offsets[:-1] // chunk + torch.arange(number, device=offsets.device)
    entries = torch.arange(tokens // chunk + number, device=offsets.device)
    owners = (torch.searchsorted(first_entries, entries, right=True) - 1).clamp(min=0)[:, None]
    within = (entries[:, None] - first_entries[owners]) * chunk + torch.arange(
        chunk, device=entries.device
    )
    positions = offsets[owners] + within
    present = (within >= 0) & (positions < offsets[owners + 1])
    return positions.clamp(0, tokens - 1), present, owners


def new_result(like: Tensor, visits: list[Visit]) -> Tensor:
    """A contiguous tensor that the visits can write."""
    if visits and isinstance(visits[0], SlicedVisit):
        return like.new_empty(like.shape)
    return like.new_zeros(like.shape)


def token_tiles(x: Tensor) -> Iterator[tuple[slice, list[slice]]]:
    """Tiles of `[B, T, D]` that fit the cache: runs of rows, each with its runs of tokens."""
    rows, tokens, channels = x.shape
    most = max((CPU_CACHE_ELEMENTS if x.is_cpu else _DEVICE_ELEMENTS) // channels, 1)
    times = [slice(start, min(start + most, tokens)) for start in range(0, tokens, most)]
    lanes = max(most // max(tokens, 1), 1)
    return ((slice(first, first + lanes), times) for first in range(0, rows, lanes))
