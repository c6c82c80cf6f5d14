"""What the back ends with kernels share: their arguments, and the gates' gradients."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.config import Layer
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.buffer import ALIGNMENT, computed
from fastweight.runtime.plan import Plan
from fastweight.tiles.gates import gates_of
from fastweight.tiles.integers import hide
from fastweight.tiles.laps import Places
from fastweight.tiles.scalars import scalars
from fastweight.tiles.slots import Slots
from fastweight.tiles.strided import STATE_ROWS, Strided, fits_tma, strided

# Each program writes its TMA descriptors to up to 2 KiB of a buffer that Triton addresses in 32
# bits. A sequence, head and 128 value channels take up to four programs, and some are for posts.
_MOST_DESCRIBED = 2**18 - 2**12


def new_like(x: Tensor | None, row_axis: int = 1) -> Any:
    """A contiguous `Strided` for a result."""
    return None if x is None else strided(x.new_empty(x.shape), row_axis)


def _aligned(x: Tensor | None) -> Tensor | None:
    """A server slices its tables wherever its batch says, which must not cost a recompile."""
    if x is None:
        return None
    return computed(Tensor.clone, x) if x.data_ptr() % ALIGNMENT else x.contiguous()


def _sum_shares(parameter: Tensor, shares: Tensor, index: int) -> Tensor:
    return shares[..., index].sum(1).to(parameter.dtype)


class Call:
    def __init__(self, plan: Plan, p: Problem, d_out: Tensor | None = None) -> None:
        self.plan, per_channel = plan, p.g.ndim == 4
        self.p = p = p._replace(g=strided(p.g).data) if per_channel else p
        self.q, self.k, self.v, self.d_out = map(strided, (p.q, p.k, p.v, d_out))
        self.initial, self.gates = strided(p.initial_state, STATE_ROWS), gates_of(p)
        (_, self.tokens, key_heads, key_dim), (_, _, heads, value_dim) = p.k.shape, p.v.shape
        self.number, self.packed = p.sequences, p.cu_seqlens is not None
        aligned = self.number * heads * -(-value_dim // 128) <= _MOST_DESCRIBED
        aligned &= all(map(fits_tma, (self.q, self.k, self.v, self.d_out or self.v)))
        sizes = key_heads, heads, key_dim, value_dim
        self.layer = Layer(
            *sizes, p.v.dtype, p.normalize, p.beta_ceiling, p.state_v_first, aligned, per_channel
        )

    def cut_into_chunks(self, chunk: int) -> None:
        self.chunk, self.places = chunk, Places(self.p, chunk, self.layer.value_heads)
        self.entries, self.sequences = self.places.entries, self.places.sequences

    def into_pool(self, r: Prefill, is_gathered: bool = False) -> dict[str, Any]:
        """A forward scan's results, for a problem whose initial states are the pool."""
        assert r.pool is not None
        if is_gathered:
            like = r.pool.new_empty(self.p.state_shape)
            self.initial = strided(
                self.plan.compute(Prefill.first_states, r, like=like), STATE_ROWS
            )
        tables = map(_aligned, (r.slots, r.continues, r.checkpoint_tokens))
        numbers = r.least_tokens, r.first_slot, r.pool.shape[0], int(is_gathered)
        return {
            "out": new_like(self.p.v),
            "final": strided(r.pool, STATE_ROWS) if r.writes_back else None,
            "checkpoints": strided(r.checkpoints, STATE_ROWS),
            "slots": Slots._make([*tables, *map(hide, numbers)]),
        }

    def new_gate_gradients(self) -> dict[str, Any]:
        """The results of `finish_gates`."""
        p, shape = self.p, (self.layer.value_heads, self.entries, 2)
        return {
            "dg": scalars(p.g.new_empty(p.g.shape)),
            "d_beta": scalars(p.beta.new_empty(p.beta.shape)),
            "d_parameters": None
            if p.A_log is None
            else p.g.new_full(shape, 0, dtype=torch.float32),
        }

    def gradients(self, results: dict[str, Any], d_initial: Strided | None) -> Gradients:
        """From the kernels' results, which have the parameters' gradients in shares."""
        d_A_log, d_dt_bias = (
            None if x is None else computed(_sum_shares, x, results["d_parameters"], index)
            for index, x in enumerate((self.p.A_log, self.p.dt_bias))
        )
        tokenwise = (results[name].data for name in ("dq", "dk", "dv", "dg", "d_beta"))
        d_state = None if d_initial is None else d_initial.data
        return Gradients._make([*tokenwise, d_state, d_A_log, d_dt_bias])
