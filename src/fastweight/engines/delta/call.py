"""A problem's tensors, joined with its plan into kernel arguments."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fastweight.engines.delta.plan import Plan
from fastweight.engines.delta.problem import TENSORS, Gradients, Problem
from fastweight.runtime.launch import Launcher
from fastweight.runtime.metadata import metadata_key
from fastweight.tiles.gates import Gates
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided, Strides

P = TypeVar("P", bound=Plan)


def _strided(x: Tensor | None, strides: Strides) -> Strided | None:
    return None if x is None else Strided(x, *strides)


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class Call(Generic[P]):
    """What the back ends with kernels share: the arguments, and room for the results."""

    def __init__(
        self,
        plan_for: Callable[..., P],
        p: Problem,
        job: str,
        d_out: Tensor | None = None,
        d_final: Tensor | None = None,
    ) -> None:
        tensors: tuple[Any, ...] = (*p[:TENSORS], d_out, d_final)
        facts = (
            p.q.device,
            job,
            (p.normalize, p.beta_ceiling, p.state_v_first),
            bool(p.batch_invariant),
        )
        plan = plan_for(*facts, metadata_key(tensors))
        if plan.copies:
            tensors = tuple(
                x.contiguous() if n in plan.copies else x for n, x in enumerate(tensors)
            )
            plan = plan_for(*facts, metadata_key(tensors))
        q, k, v, g, beta, initial, A_log, dt_bias, offsets, d_out, d_final = tensors
        self.problem, self.plan, self.scale = p, plan, p.query_scale
        self.q, self.k, self.v = Strided(q, *plan.q), Strided(k, *plan.k), Strided(v, *plan.v)
        self.initial = _strided(initial, plan.initial)
        self.d_out, self.d_final = _strided(d_out, plan.d_out), _strided(d_final, plan.d_final)
        self.gates = Gates(Scalars(g, *plan.g), Scalars(beta, *plan.beta), A_log, dt_bias)
        self.sequences = Sequences(offsets, *plan.sequences)

    def per_chunk(self, heads: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self.q.data.new_empty((heads, self.plan.slots or 1, rows, columns), dtype=dtype)

    def new_vectors(self, rows: int) -> Tensor:
        return self.per_chunk(self.plan.layer.value_heads, rows, self.plan.chunk, torch.float32)

    def new_keys(self) -> Strided:
        return Strided(_new_like(self.k.data), *self.plan.new_keys)

    def new_values(self) -> Strided:
        return Strided(_new_like(self.v.data), *self.plan.new_values)

    def new_final(self) -> Strided:
        state = self.v.data.new_empty(self.plan.state_shape, dtype=torch.float32)
        return Strided(state, *self.plan.final)

    def new_d_initial(self) -> Strided | None:
        return self.initial and Strided(_new_like(self.initial.data), *self.plan.d_initial)

    def finish_gradients(
        self,
        gate_gradients: Launcher,
        sums: Tensor,
        tokenwise: tuple[Strided, ...],
        d_initial: Strided | None,
    ) -> Gradients:
        """Add the gradients of the gates and their parameters to those of q, k and v."""
        p, plan, heads = self.problem, self.plan, self.plan.layer.value_heads
        dg, d_beta = (Scalars(_new_like(x), *plan.new_gates) for x in (p.g, p.beta))
        shares = None if p.A_log is None else sums.new_zeros(heads, plan.slots, 2)
        arguments = self.gates, self.sequences, sums, dg, d_beta, shares
        gate_gradients(
            (plan.slots * heads // gate_gradients.variants[0].config.heads, 1), arguments
        )
        d_A_log, d_dt_bias = (
            None if x is None or shares is None else shares[..., index].sum(1).to(x.dtype)
            for index, x in enumerate((p.A_log, p.dt_bias))
        )
        dq, dk, dv = (x.data for x in tokenwise)
        d_state = None if d_initial is None else d_initial.data
        return Gradients(dq, dk, dv, dg.data, d_beta.data, d_state, d_A_log, d_dt_bias)
