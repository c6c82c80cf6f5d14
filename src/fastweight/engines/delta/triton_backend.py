"""The Triton back end: it allocates the buffers and launches the kernels."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.kernels.gradients import Buffers
from fastweight.engines.delta.kernels.workspace import FACTORS, SUMS
from fastweight.engines.delta.problem import TENSORS, Gradients, Problem
from fastweight.engines.delta.triton_plan import Plan, plan_for
from fastweight.runtime.metadata import metadata_key
from fastweight.tiles.gates import Gates
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided, Strides


def _strided(x: Tensor | None, strides: Strides) -> Strided | None:
    return None if x is None else Strided(x, *strides)


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class _Call:
    """A problem's tensors, joined with its plan into kernel arguments."""

    def __init__(
        self, p: Problem, job: str, d_out: Tensor | None = None, d_final: Tensor | None = None
    ) -> None:
        tensors: tuple[Any, ...] = (*p[:TENSORS], d_out, d_final)
        settings = p.normalize, p.beta_ceiling, p.state_v_first
        plan: Plan = plan_for(p.q.device, job, settings, metadata_key(tensors))
        if plan.copies:
            tensors = tuple(
                x.contiguous() if n in plan.copies else x for n, x in enumerate(tensors)
            )
            plan = plan_for(p.q.device, job, settings, metadata_key(tensors))
        q, k, v, g, beta, initial, A_log, dt_bias, offsets, self.d_out, self.d_final = tensors
        self.plan, self.scale = plan, p.query_scale
        self.q, self.k, self.v = Strided(q, *plan.q), Strided(k, *plan.k), Strided(v, *plan.v)
        self.initial = _strided(initial, plan.initial)
        self.gates = Gates(Scalars(g, *plan.g), Scalars(beta, *plan.beta), A_log, dt_bias)
        self.sequences = Sequences(offsets, *plan.sequences)

    def per_chunk(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        shape = self.plan.config.value_heads, self.plan.slots or 1, rows, columns
        return self.q.data.new_empty(shape, dtype=dtype)

    def new_keys(self) -> Strided:
        return Strided(_new_like(self.k.data), *self.plan.new_keys)

    def new_values(self) -> Strided:
        return Strided(_new_like(self.v.data), *self.plan.new_values)

    def new_vectors(self, rows: int) -> Tensor:
        return self.per_chunk(rows, self.plan.config.chunk, torch.float32)

    def new_states(self) -> Tensor:
        c = self.plan.config
        return self.per_chunk(c.state_rows, c.state_width, self.q.data.dtype)

    def prepare(self, factors: Tensor | None = None) -> Tensor:
        """The workspace that the scans read. It may replace q and k by their unit rows."""
        plan, c = self.plan, self.plan.config
        workspace = self.q.data.new_empty(plan.prepared_elements)
        kept = (workspace, 0) if factors is None else (factors.view(workspace.dtype), 1)
        grid = plan.slots * c.value_heads // c.prepare_heads, 1
        given = self.q, self.k
        unit_rows: tuple[Strided | None, ...] = None, None
        if c.stores_unit_rows:
            self.q, self.k = unit_rows = self.new_keys(), self.new_keys()
        arguments = *given, *unit_rows, self.gates, self.sequences, workspace, *kept, self.scale
        plan.kernels.prepare(grid, arguments)
        return workspace

    def scan(self, out: Tensor | None, final: Tensor | None, states: Tensor | None) -> None:
        plan, c, scan = self.plan, self.plan.config, self.plan.scan
        maps = workspace = self.prepare()
        shared = self.k, self.v, self.sequences, workspace
        if scan.segments > 1:
            rows = (scan.segments - 1) * scan.map_programs * c.value_block
            maps = workspace.new_empty(2 * rows * c.key_block)
        if c.splits:  # even with an empty grid, so that the first long sequence compiles nothing
            plan.kernels.scan_maps((scan.map_programs, scan.segments - 1), (*shared, maps))
        q = None if out is None else self.q
        results = _strided(final, plan.final), _strided(out, plan.new_values), states
        grid = scan.programs, scan.segments
        plan.kernels.scan_forward(grid, (q, *shared, maps, self.initial, *results), scan.variant)


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    call = _Call(p, "outputs and state" if want_final_state else "outputs")
    out = _new_like(p.v)
    final = out.new_empty(call.plan.state_shape, dtype=torch.float32) if want_final_state else None
    call.scan(out, final, None)
    return out, final


def states_at(p: Problem, positions: Tensor, owners: Tensor) -> Tensor:
    """See `operator.states_at`."""
    call = _Call(p, "states")
    c, states = call.plan.config, call.new_states()
    call.scan(None, None, states)
    chosen = states[:, positions // c.chunk + owners, : c.value_dim, : c.key_dim]
    return chosen.permute(1, 0, 3, 2).float().contiguous()


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients. Buffers are made late and dropped early: that order sets the peak memory."""
    call = _Call(p, "backward", d_out, d_final_state)
    plan, c, kernels = call.plan, call.plan.config, call.plan.kernels
    factors = call.new_vectors(FACTORS.value)
    workspace = call.prepare(factors)

    d_result = Strided(call.d_out, *plan.d_out)
    dv, errors = call.new_values(), call.new_values()
    d_initial = None if p.initial_state is None else _new_like(p.initial_state)
    states, d_states = call.new_states(), call.new_states()
    ends = call.initial, _strided(call.d_final, plan.d_final), _strided(d_initial, plan.d_initial)
    kernels.scan_backward(
        (plan.scan.programs, 2),
        (
            call.q,
            call.k,
            call.v,
            d_result,
            call.sequences,
            workspace,
            *ends,
            errors,
            dv,
            states,
            d_states,
        ),
        plan.scan.variant,
    )
    del workspace

    dq, dk = call.new_keys(), call.new_keys()
    sums = call.new_vectors(SUMS.value)
    buffers = Buffers(factors, states, d_states, sums)
    kernels.gradients(
        (plan.slots * c.key_heads, 1),
        (call.q, call.k, d_result, errors, dv, call.sequences, buffers, dq, dk, call.scale),
    )
    del errors, factors, states, d_states, buffers

    dg, d_beta = (Scalars(_new_like(x), *plan.new_gates) for x in (p.g, p.beta))
    shares = None if p.A_log is None else sums.new_zeros(c.value_heads, plan.slots, 2)
    kernels.gate_gradients(
        (plan.slots * c.value_heads, 1), (call.gates, call.sequences, sums, dg, d_beta, shares)
    )
    d_A_log, d_dt_bias = (
        None if x is None or shares is None else shares[..., index].sum(1).to(x.dtype)
        for index, x in enumerate((p.A_log, p.dt_bias))
    )
    return Gradients(dq.data, dk.data, dv.data, dg.data, d_beta.data, d_initial, d_A_log, d_dt_bias)
