"""The order in which the PyTorch back end visits chunks: many at a time, and with no host reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal.problem import Problem
from fastweight.runtime.chunks import packed_entries
from fastweight.runtime.constants import CPU_CACHE_ELEMENTS

_DEVICE_ELEMENTS = 1 << 23  # of a slab's widest tiles: enough to keep a GPU busy


class Slab(NamedTuple):
    """Consecutive chunks of some rows of the batch. Chunks and tokens are in order of travel."""

    rows: Tensor  # [rows, chunks, 1]
    tokens: Tensor  # [rows, chunks, length]
    present: Tensor  # [rows, chunks, length]
    owners: Tensor  # [rows, chunks]: sequences
    kept: Tensor  # [rows, chunks]: which of the chunk states enters each

    def read(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`[rows, chunks, heads, length, channels]`, with zeros for absent tokens."""
        tiles = x[self.rows, self.tokens].masked_fill_(~self.present[..., None, None], 0)
        return tiles.transpose(2, 3).contiguous().to(dtype)

    def write(self, x: Tensor, tiles: Tensor) -> None:
        """`x` is contiguous and starts as zeros: absent tokens add zero to other chunks' rows."""
        tiles = tiles.transpose(2, 3).to(x.dtype).where(self.present[..., None, None], 0)
        positions = self.rows * x.shape[1] + self.tokens
        x.flatten(0, 1).index_add_(0, positions.flatten(), tiles.flatten(0, 2))


def number_states(p: Problem, entries: Tensor, owners: Tensor) -> Tensor:
    """Which of `empty_chunk_states` enter those entries of those sequences."""
    if p.keeps_by_entry or p.cu_seqlens is None:
        return entries
    offsets = p.cu_seqlens.long().clamp(0, p.v.shape[1])
    start, end = offsets[owners], offsets[owners + 1]
    token = (entries - owners + int(p.reverse)) * p.chunk + start % p.chunk
    return torch.where((token > start) & (token < end), token // p.chunk, 0)


def plan_slabs(p: Problem, stateless: bool) -> list[Slab]:
    """For batch invariance each holds one whole chunk, as library calls round by their shapes."""
    (batch, tokens, heads, _), length = p.q.shape, p.chunk
    if tokens == 0 or p.sequences == 0:
        return []
    entries = torch.arange(p.entries, device=p.v.device).view(batch, -1)
    rows = entries // entries.shape[1]
    if p.cu_seqlens is None:
        positions = torch.arange(entries.shape[1] * length, device=entries.device).view(-1, length)
        positions, owners = positions.expand(batch, -1, -1), rows
        positions, present = positions.clamp(max=tokens - 1), positions < tokens
    else:
        positions, present, owners = (x[None] for x in packed_entries(tokens, p.cu_seqlens, length))
        owners = owners[..., 0]

    most = 1
    if not p.batch_invariant:
        length = min(length, 1 << (tokens - 1).bit_length())
        narrow, wide = sorted((p.k.shape[3], p.v.shape[3]))
        narrow = 0 if stateless else narrow
        budget = CPU_CACHE_ELEMENTS if p.v.is_cpu else _DEVICE_ELEMENTS
        most = max(budget // (heads * max(wide, length) * max(narrow, length)), 1)
    positions, present = positions[..., :length], present[..., :length]
    if p.reverse:
        positions, present = positions.flip(1, 2), present.flip(1, 2)
        owners, entries = owners.flip(1), entries.flip(1)
    whole = rows[..., None], positions, present, owners, number_states(p, entries, owners)
    lanes = min(most, batch)
    chunks = most // lanes
    return [
        Slab._make(x[row : row + lanes, first : first + chunks] for x in whole)
        for row in range(0, batch, lanes)
        for first in range(0, entries.shape[1], chunks)
    ]
