"""A problem's tensors as kernel arguments, and a method for each launch."""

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
from fastweight.runtime.buffer import computed
from fastweight.runtime.compile import Grid, Variant
from fastweight.runtime.device import multiprocessors_of, target_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.sequences import sequences_of
from fastweight.tiles.strided import STATE_ROWS, Strided, strided


def _sum_shares(bonus: Tensor, shares: Tensor) -> Tensor:
    return shares[..., : bonus.shape[1]].sum(1).to(bonus.dtype)


def _ends(initial: Tensor | None, final: Tensor | None) -> dict[str, Any]:
    return {"initial": strided(initial, STATE_ROWS), "final": strided(final, STATE_ROWS)}


class Call:
    def __init__(self, plan: Plan, p: Problem, slotted: bool = False) -> None:
        self._launch, self._p, self._heads, self._entries = plan.launch, p, p.q.shape[2], p.entries
        self.q, self._v = strided(p.q), strided(p.v)
        self._bonus = None if p.bonus is None else p.bonus.contiguous()
        self._sequences = sequences_of(p, self._entries)
        # What every kernel but the scans takes.
        self._shared = {"k": strided(p.k), "g": strided(p.g), "sequences": self._sequences}
        self._shared["scale"] = p.query_scale
        layer = config.Layer(
            query_heads=self._heads,
            heads=p.k.shape[2],
            key_dim=p.k.shape[3],
            value_dim=p.v.shape[3],
            dtype=p.v.dtype,
            exclusive=p.bonus is not None,
            reverse=p.reverse,
            state_v_first=p.state_v_first,
            slotted=slotted,
        )
        self._variants = config.choose_variants(layer, target_of(p.v.device))

    def _per_chunk(self, heads: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._p.v.new_empty((heads, self._entries or 1, *shape), dtype=dtype)

    def _value_blocks(self, variant: Variant) -> int:
        return -(-self._p.v.shape[3] // variant.config.value_block)

    def _chunkwise_grid(self) -> Grid:
        c = self._variants.mild_gradients.config
        return self._entries * self._heads * -(-c.key_dim // c.key_slice), 1

    def new_chunk_states(self, heads: int) -> Tensor:
        return self._per_chunk(heads, self._p.v.shape[3], self._p.k.shape[3])

    def prepare(self, readers: Strided | None, backward: bool = False) -> Prepared:
        variant, heads = self._variants.prepare, self._heads
        chunk, width = variant.config.chunk, variant.config.key_block
        splits = backward and self._p.v.dtype == torch.bfloat16
        prepared = Prepared(
            queries=self._per_chunk(heads, chunk, width) if readers else None,
            keys=self._per_chunk(heads, chunk, width),
            scores=self._per_chunk(heads, chunk, chunk) if readers else None,
            residuals=self._per_chunk(heads, chunk, chunk) if splits else None,
            carries=self._per_chunk(heads, width, dtype=torch.float32),
        )
        own = {"q": readers, "bonus": self._bonus, "prepared": prepared}
        self._launch(prepare_decays, variant, (self._entries * heads, 1), self._shared, own)
        return prepared

    def scan(
        self,
        prepared: Prepared,
        *,
        initial: Tensor | None,
        final: Tensor | None = None,
        out: Tensor | None = None,
        states: Tensor | None = None,
        cotangent: Strided | None = None,
    ) -> None:
        """With a `cotangent`, of the state's gradient."""
        p, variant = self._p, self._variants.cotangent_scan if cotangent else self._variants.scan
        c, programs = variant.config, p.sequences * self._heads * self._value_blocks(variant)
        chunks = 0 if p.batch_invariant else self._entries // max(p.sequences, 1)
        segments = config.count_segments(c, programs, chunks, multiprocessors_of(p.v.device))
        shape = programs, segments - 1, c.value_block + 1, c.key_block
        shared: dict[str, Any] = {
            "v": cotangent or self._v,
            "sequences": self._sequences,
            "prepared": prepared if cotangent else prepared._replace(residuals=None),
            "maps": p.v.new_empty(shape, dtype=torch.float32),
        }
        self._launch(scan_maps, variant, (programs, segments - 1), shared)
        results = _ends(initial, final) | {"out": strided(out), "states": states}
        self._launch(scan_decays, variant, (programs, segments), shared, results)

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
        return config.fills_whole_waves(programs, multiprocessors_of(self._p.v.device))

    def _whole_pass(self, out: Tensor | None, final: Tensor | None) -> dict[str, Any]:
        own = {"q": self.q, "v": self._v, "bonus": self._bonus, "out": strided(out)}
        return self._shared | own | _ends(self._p.initial_state, final)

    def fused(self, out: Tensor, final: Tensor | None) -> None:
        variant, grid = self._variants.fused, (self._p.sequences * self._heads, 1)
        assert variant is not None
        self._launch(fused_decays, variant, grid, self._whole_pass(out, final))

    def read_transposed(self, carries: Tensor, states: Tensor, out: Tensor) -> Tensor:
        """The softmax's result, which may be `out`."""
        variant, c = self._variants.transposed, self._variants.transposed.config
        own = {"q": self.q, "v": self._v, "carries": carries, "states": states, "out": strided(out)}
        self._launch(read_transposed, variant, self._chunkwise_grid(), self._shared, own)
        return out if c.key_dim <= c.key_slice else computed(Tensor.softmax, out, -1)

    def gradients(self, **own: Any) -> Tensor | None:
        """Launch `decay_gradients` with these arguments too. Returns the gradient of the bonus."""
        own |= self._shared | {"v": self._v, "bonus": self._bonus}
        if self._bonus is not None:
            shape = self._heads, self._entries, self._variants.mild_gradients.config.key_block
            own["bonus_shares"] = self._bonus.new_full(shape, 0, dtype=torch.float32)
        for variant in self._variants.mild_gradients, self._variants.hard_gradients:
            self._launch(decay_gradients, variant, self._chunkwise_grid(), own)
        if self._bonus is None:
            return None
        return computed(_sum_shares, self._bonus, own["bonus_shares"])

    def new_logits(self) -> Tensor:
        """Room for a transposed walk's result, in a part for each block of value channels."""
        walk = self._variants.walk
        shape = *self._p.q.shape[:3], self._value_blocks(walk), walk.config.key_block
        return self._p.v.new_empty(shape, dtype=torch.float32)

    def walk(self, out: Tensor | None, final: Tensor | None, logits: Tensor | None = None) -> None:
        variant = config.with_parts(self._variants.walk, 1 if logits is None else logits.shape[3])
        grid = self._p.sequences * self._heads * self._value_blocks(variant), 1
        self._launch(walk_decays, variant, grid, self._whole_pass(out, final), logits=logits)
