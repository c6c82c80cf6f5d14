"""A problem's tensors as kernel arguments, and a method for each launch."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.diagonal import config
from fastweight.engines.diagonal.kernels.fused import fused_decays
from fastweight.engines.diagonal.kernels.gradients import decay_gradients
from fastweight.engines.diagonal.kernels.prepare import prepare_decays
from fastweight.engines.diagonal.kernels.scans import scan_decays, scan_maps
from fastweight.engines.diagonal.kernels.transposed import read_transposed
from fastweight.engines.diagonal.kernels.walk import walk_decays
from fastweight.engines.diagonal.kernels.workspace import Prepared
from fastweight.engines.diagonal.problem import Problem
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.launch import Grid, Variant
from fastweight.runtime.rehearsal import Stage
from fastweight.tiles.sequences import Sequences, sequence_numbers
from fastweight.tiles.strided import STATE_ROWS, Strided, as_strided


@functools.cache
def _variants(device: torch.device, layer: config.Layer) -> config.Variants:
    return config.choose_variants(layer, target_of(device))


@functools.cache
def _with_parts(walk: Variant, parts: int) -> Variant:
    block = 1 << (parts - 1).bit_length()
    return walk._replace(config=replace(walk.config, parts=parts, part_block=block))


def _states(x: Tensor | None) -> Strided | None:
    return None if x is None else as_strided(x, STATE_ROWS)


def _tokens(x: Tensor | None) -> Strided | None:
    return None if x is None else as_strided(x)


class Call:
    def __init__(self, stage: Stage, p: Problem, slotted: bool = False) -> None:
        self._stage, self._p, self._device = stage, p, p.v.device
        self.q, self._k, self.v, self._g = map(as_strided, p[:4])
        self._bonus, offsets = (
            None if x is None else x.contiguous() for x in (p.bonus, p.cu_seqlens)
        )
        self._heads, self._slots = p.q.shape[2], p.slots
        self._sequences = Sequences(offsets, *sequence_numbers(p.sequences, p.v.shape[1], p.slots))
        shapes = self._heads, p.k.shape[2], p.k.shape[3], p.v.shape[3]
        flags = p.bonus is not None, p.reverse, p.state_v_first, slotted
        self._variants = _variants(self._device, config.Layer(*shapes, p.v.dtype, *flags))

    def _launch(self, kernel: Any, variant: Variant, grid: Grid, *arguments: Any) -> None:
        self._stage.launch(kernel, variant, self._device, grid, *arguments)

    def _per_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._stage.workspace(self._p.v, self._heads, self._slots, *shape, dtype=dtype)

    def _value_blocks(self, variant: Variant) -> int:
        return -(-self._p.v.shape[3] // variant.config.value_block)

    def _chunkwise_grid(self) -> Grid:
        c = self._variants.mild_gradients.config
        return self._slots * self._heads * -(-c.key_dim // c.key_step), 1

    def new_chunk_states(self, heads: int) -> Tensor:
        p = self._p
        return self._stage.workspace(p.v, heads, self._slots, p.v.shape[3], p.k.shape[3])

    def prepare(self, readers: Strided | None, backward: bool = False) -> Prepared:
        variant, queries, scores = self._variants.prepare, None, None
        chunk, width = variant.config.chunk, variant.config.key_block
        if readers is not None:
            queries, scores = self._per_chunk(chunk, width), self._per_chunk(chunk, chunk)
        splits = backward and self._p.v.dtype == torch.bfloat16
        residuals = self._per_chunk(chunk, chunk) if splits else None
        carries = self._per_chunk(width, dtype=torch.float32)
        prepared = Prepared(queries, self._per_chunk(chunk, width), scores, residuals, carries)
        self._launch(
            *(prepare_decays, variant, (self._slots * self._heads, 1)),
            *(readers, self._k, self._g, self._bonus, self._sequences, prepared),
            self._p.query_scale,
        )
        return prepared

    def scan(
        self,
        prepared: Prepared,
        initial: Tensor | None,
        final: Tensor | None,
        out: Tensor | None,
        states: Tensor | None,
        cotangent: Strided | None = None,
    ) -> None:
        """With a `cotangent`, of the state's gradient."""
        p, variant = self._p, self._variants.cotangent_scan if cotangent else self._variants.scan
        c, programs = variant.config, p.sequences * self._heads * self._value_blocks(variant)
        chunks = 0 if p.batch_invariant else self._slots // max(p.sequences, 1)
        segments = config.count_segments(c, programs, chunks, multiprocessors_of(self._device))
        shape = programs, segments - 1, c.value_block + 1, c.key_block
        maps = self._stage.workspace(p.v, *shape, dtype=torch.float32)
        prepared = prepared if cotangent else prepared._replace(residuals=None)
        shared = cotangent or self.v, self._sequences, prepared, maps
        if segments > 1 or self._stage.schedule is not None:
            self._launch(scan_maps, variant, (programs, segments - 1), *shared)
        ends = _states(initial), _states(final)
        self._launch(
            scan_decays, variant, (programs, segments), *shared, *ends, _tokens(out), states
        )

    @property
    def can_fuse(self) -> bool:
        """One long sequence of a packed batch would keep the whole GPU waiting.

        Gates in other dtypes reuse a band for each of their parts, which is unproven on a GPU.
        """
        p = self._p
        return self._variants.fused is not None and p.cu_seqlens is None and p.g.dtype == p.v.dtype

    @property
    def fills_the_gpu(self) -> bool:
        programs = self._p.sequences * self._heads
        return config.fills_whole_waves(programs, multiprocessors_of(self._device))

    def fused(self, out: Tensor, final: Tensor | None) -> None:
        p, variant = self._p, self._variants.fused
        assert variant is not None
        self._launch(
            *(fused_decays, variant, (p.sequences * self._heads, 1)),
            *(self.q, self._k, self.v, self._g, self._bonus, self._sequences),
            *(_states(p.initial_state), _states(final), as_strided(out), p.query_scale),
        )

    def read_transposed(self, carries: Tensor, states: Tensor, out: Tensor) -> Tensor:
        """The softmax's result, which may be `out`."""
        variant = self._variants.transposed
        self._launch(
            *(read_transposed, variant, self._chunkwise_grid()),
            *(self.q, self._k, self.v, self._g, self._sequences, carries, states, as_strided(out)),
            self._p.query_scale,
        )
        return out if variant.config.key_dim <= variant.config.key_step else out.softmax(-1)

    def gradients(
        self,
        readers: Strided,
        results: Strided,
        carries: Tensor,
        states: Tensor,
        d_states: Tensor,
        *tokenwise: Tensor | None,
    ) -> Tensor | None:
        """Fill dq, if it is given, dk and dg. Returns the gradient of the bonus."""
        c, shares = self._variants.mild_gradients.config, None
        if self._bonus is not None:
            shares = states.new_zeros((self._heads, self._slots, c.key_block), dtype=torch.float32)
        arguments = (
            *(readers, self._k, self.v, self._g, self._bonus, results, self._sequences, carries),
            *(states, d_states, *map(_tokens, tokenwise), shares, self._p.query_scale),
        )
        for variant in self._variants.mild_gradients, self._variants.hard_gradients:
            self._launch(decay_gradients, variant, self._chunkwise_grid(), *arguments)
        if shares is None or self._bonus is None:
            return None
        return shares[..., : c.key_dim].sum(1).to(self._bonus.dtype)

    def new_logits(self) -> tuple[Tensor, int]:
        """Room for the parts of a transposed walk's result, and how many there are."""
        walk = self._variants.walk
        parts = self._value_blocks(walk)
        shape = *self._p.q.shape[:3], parts, walk.config.key_block
        return self._stage.workspace(self._p.v, *shape, dtype=torch.float32), parts

    def walk(
        self, out: Tensor | None, final: Tensor | None, logits: Tensor | None = None, parts: int = 1
    ) -> None:
        p, variant = self._p, _with_parts(self._variants.walk, parts)
        self._launch(
            *(walk_decays, variant, (p.sequences * self._heads * self._value_blocks(variant), 1)),
            *(self.q, self._k, self.v, self._g, self._bonus, self._sequences),
            *(_states(p.initial_state), _states(final), _tokens(out), logits, p.query_scale),
        )
