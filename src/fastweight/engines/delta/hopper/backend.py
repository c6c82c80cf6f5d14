"""The Hopper back end: it allocates the buffers and launches the kernels."""

import torch
from torch import Tensor

from fastweight.engines.delta import triton_backend
from fastweight.engines.delta.call import Call
from fastweight.engines.delta.hopper.config import NARROW
from fastweight.engines.delta.hopper.plan import HopperPlan, SlabPlan, plan_for
from fastweight.engines.delta.kernels.workspace import SUMS
from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.runtime.launch import Launch, compile_all, launch_all
from fastweight.tiles.integers import hide
from fastweight.tiles.strided import Strided

states_at = triton_backend.states_at
_OPENING, _CLOSING = hide(1), hide(0)


class _Call(Call[HopperPlan]):
    norms: Tensor | None = None

    def begin(self) -> list[Launch]:
        """Make the buffers that scans share, and return the launch for the norms, if any."""
        plan, self.maps = self.plan, self.plan.kernels.no_maps
        if plan.map_elements:
            self.maps = self.maps.new_empty(plan.map_elements)
        if not self.problem.normalize:
            return []
        self.norms = self.q.data.new_empty(plan.norm_elements, dtype=torch.float32)
        return [
            (plan.kernels.norms, plan.norm_grid, (self.q, self.k, self.sequences, self.norms), 0)
        ]

    def scans(self, part: SlabPlan, *own: object) -> list[Launch]:
        """Without cuts two grids are empty. They stay, so that a long sequence compiles nothing."""
        plan, kernels = self.plan, self.plan.kernels
        inputs = self.q, self.k, self.v, self.gates, self.norms, self.sequences, plan.split
        arguments = *inputs, self.scale, *own, part.slab, self.maps
        return [
            (kernels.scan, part.opening_grid, (*arguments, _OPENING), NARROW),
            (kernels.chain, part.chain_grid, (self.sequences, plan.split, part.slab, self.maps), 0),
            (kernels.scan, part.scan_grid, (*arguments, _CLOSING), plan.variant),
        ]

    def gradient_launches(self) -> tuple[list[Launch], Tensor, tuple[Strided, ...], Strided | None]:
        """The launches, and what they fill: the sums, dq, dk and dv, and the state's gradient."""
        plan, dtype = self.plan, self.v.data.dtype
        dq, dk, dv = self.new_keys(), self.new_keys(), self.new_values()
        d_initial = self.new_d_initial()
        factors, sums = self.new_vectors(plan.kernels.factors), self.new_vectors(SUMS.value)
        states, d_states = (self.per_chunk(plan.slab_heads, 128, 128, dtype) for _ in "sd")
        if plan.errors_shape:
            errors = [Strided(dv.data.new_empty(plan.errors_shape), *plan.errors) for _ in "eo"]

        launches = self.begin()
        for part in plan.slabs:
            if not plan.errors_shape:
                errors = [Strided(x.data[:, :, part.key_head :], *plan.new_keys) for x in (dq, dk)]
            kept = *errors, dv, states, d_states, factors
            launches += self.scans(part, self.d_out, self.initial, self.d_final, d_initial, *kept)
            given = self.q, self.k, self.d_out, self.sequences, self.scale, part.slab
            arguments = *given, *kept, sums, dq, dk
            launches.append((plan.kernels.gradients, part.gradient_grid, arguments, 0))
        return launches, sums, (dq, dk, dv), d_initial


def _likely_backward(p: Problem, final: Strided | None) -> list[Launch]:
    """Launches for one token that need the same kernels as the backward pass probably will."""
    small = Problem._make([x[:1, :1] for x in p[:5]] + list(p[5:]))._replace(
        initial_state=None if p.initial_state is None else p.initial_state[:1],
        cu_seqlens=None if p.cu_seqlens is None else p.cu_seqlens[:2],
    )
    d_out, d_final = small.v.new_empty(small.v.shape), None if final is None else final.data[:1]
    return _Call(plan_for, small, "backward", d_out, d_final).gradient_launches()[0]


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the final state if it is wanted."""
    call = _Call(plan_for, p, "outputs and state" if want_final_state else "outputs")
    if not call.plan.layer.aligned:
        return triton_backend.forward(p, want_final_state)
    out, final = call.new_values(), call.new_final() if want_final_state else None
    launches = call.begin() + call.scans(call.plan.slabs[0], call.initial, final, out)
    if not call.plan.kernels.scan.is_ready and p.v.requires_grad:
        compile_all(_likely_backward(p, final) + launches)  # which shortens a cold start
    launch_all(launches)
    return out.data, None if final is None else final.data


def backward(p: Problem, d_out: Tensor, d_final_state: Tensor | None) -> Gradients:
    """All gradients."""
    call = _Call(plan_for, p, "backward", d_out, d_final_state)
    if not call.plan.layer.aligned:
        return triton_backend.backward(p, d_out, d_final_state)
    launches, sums, tokenwise, d_initial = call.gradient_launches()
    launch_all(launches)
    del launches  # and the states with them
    return call.finish_gradients(call.plan.kernels.gate_gradients, sums, tokenwise, d_initial)
