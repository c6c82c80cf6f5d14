"""The Triton back end: it allocates the buffers and launches the kernels."""

from torch import Tensor

from fastweight.engines.delta.call import Call
from fastweight.engines.delta.kernels.gradients import Buffers
from fastweight.engines.delta.kernels.workspace import FACTORS, SUMS
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.triton_plan import TritonPlan, plan_for
from fastweight.tiles.strided import Strided


class _Call(Call[TritonPlan]):
    def new_states(self) -> Tensor:
        c = self.plan.config
        return self.per_chunk(c.value_heads, c.state_rows, c.state_width, self.q.data.dtype)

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

    def scan(self, out: Strided | None, final: Strided | None, states: Tensor | None) -> None:
        plan, c, scan = self.plan, self.plan.config, self.plan.scan
        maps = workspace = self.prepare()
        shared = self.k, self.v, self.sequences, workspace
        if scan.segments > 1:
            rows = (scan.segments - 1) * scan.map_programs * c.value_block
            maps = workspace.new_empty(2 * rows * c.key_block)
        if c.splits:  # even with an empty grid, so that the first long sequence compiles nothing
            plan.kernels.scan_maps((scan.map_programs, scan.segments - 1), (*shared, maps))
        arguments = None if out is None else self.q, *shared, maps, self.initial, final, out, states
        plan.kernels.scan_forward((scan.programs, scan.segments), arguments, scan.variant)


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    call = _Call(plan_for, p, "outputs and state" if want_final_state else "outputs")
    out, final = call.new_values(), call.new_final() if want_final_state else None
    call.scan(out, final, None)
    return out.data, None if final is None else final.data


def states_at(p: Problem, positions: Tensor, owners: Tensor) -> Tensor:
    """See `operator.states_at`."""
    call = _Call(plan_for, p, "states")
    c, states = call.plan.config, call.new_states()
    call.scan(None, None, states)
    chosen = states[:, positions // c.chunk + owners, : c.value_dim, : c.key_dim]
    return chosen.permute(1, 0, 3, 2)


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients. Buffers are made late and dropped early: that order sets the peak memory."""
    call = _Call(plan_for, p, "backward", d_out, d_final_state)
    plan, c, kernels = call.plan, call.plan.config, call.plan.kernels
    factors = call.new_vectors(FACTORS.value)
    workspace = call.prepare(factors)

    dv, errors, d_initial = call.new_values(), call.new_values(), call.new_d_initial()
    states, d_states = call.new_states(), call.new_states()
    inputs = call.q, call.k, call.v, call.d_out, call.sequences
    ends = call.initial, call.d_final, d_initial
    kernels.scan_backward(
        (plan.scan.programs, 2),
        (*inputs, workspace, *ends, errors, dv, states, d_states),
        plan.scan.variant,
    )
    del workspace

    dq, dk = call.new_keys(), call.new_keys()
    sums = call.new_vectors(SUMS.value)
    buffers = Buffers(factors, states, d_states, sums)
    kernels.gradients(
        (plan.slots * c.key_heads, 1),
        (call.q, call.k, call.d_out, errors, dv, call.sequences, buffers, dq, dk, call.scale),
    )
    del errors, factors, states, d_states, buffers
    return call.finish_gradients(kernels.gate_gradients, sums, (dq, dk, dv), d_initial)
