"""The low-level forward and backward pair of FlashQLA's reference.

The outputs and gradients come from the same kernels as `fastweight.chunk_gated_delta_rule`. The
per-chunk tensors are extra work, and their shapes need the packed lengths on the host.
"""

import torch
from torch import Tensor

from fastweight.engines.delta import operator
from fastweight.engines.delta.problem import Problem
from fastweight.engines.delta.torch_chunk import Chunk, invert_unit_lower
from fastweight.ops.delta_arguments import Options, checked_problem
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.checks import check_offsets, check_tensor, fail
from fastweight.runtime.constants import CHECKPOINT_SPACING

__all__ = ["chunk_gated_delta_rule_bwd", "chunk_gated_delta_rule_fwd"]

_CHUNK_SIZES = (16, 32, 64)


class _Chunks:
    """The caller's chunks, which restart in each sequence, as rows padded with zeros."""

    def __init__(self, p: Problem, size: int) -> None:
        if not isinstance(size, int) or size not in _CHUNK_SIZES:
            raise fail("chunk_size", "16, 32 or 64", repr(size))
        self.size, (self.batch, self.tokens) = size, p.q.shape[:2]
        offsets = torch.arange(self.batch + 1) * self.tokens
        if p.cu_seqlens is not None:
            offsets = p.cu_seqlens.cpu().long()
            check_offsets(offsets, self.tokens)
        self.covered = int(offsets[-1])
        counts = (offsets.diff() + size - 1) // size
        firsts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        owners = torch.repeat_interleave(counts)
        starts = offsets[owners] + (torch.arange(len(owners)) - firsts[owners]) * size
        lengths = (offsets[owners + 1] - starts).clamp(max=size)
        self.firsts, self.owners, self.lengths = (
            x.to(p.q.device) for x in (firsts, owners, lengths)
        )

    def _present(self, width: int) -> Tensor:
        return torch.arange(width, device=self.lengths.device) < self.lengths[:, None]

    def split(self, x: Tensor, width: int | None = None) -> Tensor:
        """`[B, T, ...]` as `[chunks, width, ...]`."""
        present = self._present(width or self.size)
        rows = x.new_zeros(*present.shape, *x.shape[2:])
        rows[present] = x.flatten(0, 1)[: self.covered]
        return rows

    def join(self, rows: Tensor) -> Tensor:
        x = rows.new_zeros(self.batch, self.tokens, *rows.shape[2:])
        x.flatten(0, 1)[: self.covered] = rows[self._present(self.size)]
        return x


def _inverses(p: Problem, chunks: _Chunks) -> Tensor:
    heads = p.v.shape[2]
    keys = p.k.repeat_interleave(heads // p.k.shape[2], dim=2)
    k, g, beta = (
        chunks.split(x).to(p.state_dtype).transpose(1, 2).flatten(0, 1) for x in (keys, p.g, p.beta)
    )
    with torch.autocast(k.device.type, enabled=False):
        chunk = Chunk(k, k, g, beta, 1.0)
    inverse = invert_unit_lower(beta[:, :, None] * chunk.key_key * chunk.decay)
    return chunks.join(inverse.unflatten(0, (-1, heads)).transpose(1, 2))


def _incoming_states(p: Problem, chunks: _Chunks) -> Tensor:
    """Tokens of zeros leave the state alone, so padding aligns any chunk with the engine's."""
    count, width = len(chunks.owners), CHECKPOINT_SPACING
    most = -(-chunks.tokens // chunks.size) if p.cu_seqlens is None else 0
    shape = (chunks.batch, most, *p.state_shape[1:])
    if count == 0:
        return p.v.new_empty(shape, dtype=p.state_dtype)
    k, v, g, beta = (chunks.split(x, width).flatten(0, 1)[None] for x in (p.k, p.v, p.g, p.beta))
    padded = Problem(k, k, v, g, beta, p.initial_state, cu_seqlens=chunks.firsts * width)
    positions = torch.arange(count, device=k.device) * width
    states = operator.states_at(padded, positions, chunks.owners, p.state_dtype)
    return states.mT.contiguous().unflatten(0, (chunks.batch, -1))


@torch.no_grad()
def chunk_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    chunk_size: int = 64,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `(g_cumsum, o, A, h, final_state)`. Gates must be finite.

    All but o are fp32, or fp64 for fp64 inputs:

    - `g_cumsum` `[B, T, Hv]` restarts in each chunk, and chunks restart in each sequence.
    - `A` `[B, T, Hv, chunk_size]` holds each chunk's `(I + L)⁻¹`, where for j < i
      `L[i, j] = beta_i (k_i · k_j) exp(g_cumsum_i − g_cumsum_j)`.
    - `h` `[B, chunks, Hv, K, V]` is the state that enters each chunk.
    """
    p = checked_problem((q, k, v, g, beta), Options(scale, cu_seqlens=cu_seqlens), initial_state)
    chunks = _Chunks(p, chunk_size)
    o, final_state = operator.CHUNKED.forward(p, want_final_state=True)
    assert final_state is not None
    g_cumsum = chunks.join(chunks.split(g.to(p.state_dtype)).cumsum(1))
    return g_cumsum, o, _inverses(p, chunks), _incoming_states(p, chunks), final_state


@torch.no_grad()
def chunk_gated_delta_rule_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    do: Tensor,
    dht: Tensor | None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Returns `(dq, dk, dv, dbeta, dg, dh0)`.

    `g` is the forward's `g_cumsum`, and `dg` is for the per-token log gate. `dh0` is None without
    an initial state. Only the shape of `A` is read: the kernels rebuild what they need of it.
    """
    p = checked_problem((q, k, v, g, beta), Options(scale, cu_seqlens=cu_seqlens), initial_state)
    chunks = _Chunks(p, chunk_size)
    check_tensor("A", A, "B, T, Hv, chunk_size", (*g.shape, chunk_size), device=q.device)
    check_tensor("do", do, "B, T, Hv, V", v.shape, device=q.device)
    if dht is not None:
        check_tensor("dht", dht, "N, Hv, K, V", p.state_shape, device=q.device)
    sums = chunks.split(g.to(p.state_dtype))
    gate = chunks.join(sums.diff(dim=1, prepend=torch.zeros_like(sums[:, :1])))
    d = operator.CHUNKED.gradients(p._replace(g=gate), do.to(p.v.dtype), dht, forced_backend(q))
    return d.q, d.k, d.v, d.beta, d.g.to(g.dtype), d.initial_state
