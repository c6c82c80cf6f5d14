"""The Triton back end: one launch for a request."""

from typing import Any

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.plan import Settings, plan_for
from fastweight.engines.step.request import Request
from fastweight.runtime.launch import compile_all
from fastweight.runtime.metadata import metadata_key
from fastweight.tiles.gates import Gates
from fastweight.tiles.pools import Indices, Pool
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided


def _joined(kind: Any, tensors: Any, fields: Any) -> list[Any]:
    return [None if x is None else kind(x, *f) for x, f in zip(tensors, fields, strict=True)]


def serve(p: Problem, r: Request) -> None:
    given: tuple[Any, ...] = *p[:5], p.A_log, p.dt_bias, r.out
    pools = r.final, r.pool, r.token_states
    indices = r.slots, r.resume, r.rows, r.parents, r.accepted
    offsets = None if p.cu_seqlens is None else p.cu_seqlens.contiguous()
    settings = Settings(
        p.normalize, p.beta_ceiling, p.state_v_first, bool(p.batch_invariant),
        r.writes_back, r.first_slot, r.first_row, r.skips_padding, r.spare_tokens,
    )  # fmt: skip
    facts, others = (p.v.device, settings, r.longest), (offsets, *pools, *indices)
    plan = plan_for(*facts, metadata_key(given + others))
    if plan.copies:
        given = tuple(x.contiguous() if n in plan.copies else x for n, x in enumerate(given))
        plan = plan_for(*facts, metadata_key(given + others))

    g, beta, A_log, dt_bias, result = given[3:]
    q, k, v, out = _joined(Strided, (*given[:3], result), plan.tokenwise)
    gates = Gates(Scalars(g, *plan.g), Scalars(beta, *plan.beta), A_log, dt_bias)
    shared = q, k, v, gates, Sequences(offsets, *plan.sequences), p.query_scale, out
    states, places = _joined(Pool, pools, plan.pools), _joined(Indices, indices, plan.indices)
    arguments = (*shared, *states, *places), (*shared, states[1], places[0], places[3])
    launcher = plan.launchers[plan.verifies]
    if not launcher.is_ready:
        compile_all(
            [(x, plan.grid, own, 0) for x, own in zip(plan.launchers, arguments, strict=False)]
        )
    launcher(plan.grid, arguments[plan.verifies], plan.variant)
    if r.out is not None and result is not r.out:
        r.out.copy_(result)
