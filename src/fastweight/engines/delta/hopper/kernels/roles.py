"""One program of a scan: a segment of one head, with a role for each stage.

loader ────── k ───┐
weighers ─ weights ┼→ solver ─ P, B → carriers ⇄ values, results, states ⇄ courier
courier ───── q ───┘
"""

from fastweight.engines.delta.hopper.kernels.carriers import carry_gradient, carry_state
from fastweight.engines.delta.hopper.kernels.courier import Route, deliver
from fastweight.engines.delta.hopper.kernels.ends import (
    Place,
    first_state,
    head_of,
    keep_last_state,
)
from fastweight.engines.delta.hopper.kernels.loader import load
from fastweight.engines.delta.hopper.kernels.pipeline import Pipeline, new_pipeline
from fastweight.engines.delta.hopper.kernels.segments import segment_span
from fastweight.engines.delta.hopper.kernels.solver import solve
from fastweight.engines.delta.hopper.kernels.weigher import weigh
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper.inverse import Scratch, new_scratch
from fastweight.tiles.hopper.milestones import report
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit
from fastweight.tiles.sequences import Sequences, workspace_index
from fastweight.tiles.strided import Strided

_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)


@jit
def _carry(
    pipeline: Pipeline,
    given: Strided | None,
    wanted: Strided | None,
    place: Place,
    CARRIER: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    column = place.column + 64 * CARRIER
    state = first_state(given, place, column, C)
    if REVERSE:
        state = carry_gradient(state, pipeline, CARRIER, C)
    else:
        state = carry_state(state, pipeline, CARRIER, C)
    report(pipeline.progress.begun, pipeline.steps)
    keep_last_state(state, wanted, place, column, C)


@jit
def _help(
    pipeline: Pipeline,
    scratch: Scratch,
    scale: gl.tensor,
    given: Strided | None,
    wanted: Strided | None,
    place: Place,
    QUERIES: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """A wide program's second carrier, or a narrow one's second solver."""
    if C.carriers == 2:
        _carry(pipeline, given, wanted, place, 1, REVERSE, C)
    else:
        solve(pipeline, scratch, scale, 1, QUERIES, C)


@jit
def run_roles(
    q: Strided,
    k: Strided,
    values: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    scale: gl.tensor,
    place: Place,
    given: Strided | None,
    wanted: Strided | None,
    out: Strided,
    states,
    factors,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """From the state `given` to the one `wanted`. In reverse, the values are dO and `out` is dv."""
    QUERIES: gl.constexpr = REVERSE or not (C.backward or C.maps)
    span, head = segment_span(sequences, place.segment, REVERSE, C), head_of(place)
    first_kept = workspace_index(sequences, place.member, span.slot)
    result_head = place.member // 2 if C.backward and not REVERSE else head
    route = Route(span, place.column, head, result_head, first_kept)
    pipeline = new_pipeline(place.maps.dtype.element_ty, gl.cdiv(span.length, 64), QUERIES, C)
    scratch = new_scratch()
    second = new_scratch() if C.solvers == 2 else scratch
    fence_async_shared()
    gl.warp_specialize(
        [
            (_carry, (pipeline, given, wanted, place, _FIRST, REVERSE, C)),
            (_help, (pipeline, second, scale, given, wanted, place, QUERIES, REVERSE, C)),
            (solve, (pipeline, scratch, scale, _FIRST, QUERIES, C)),
            (load, (pipeline, k, span, head // C.group, REVERSE, C)),
            (weigh, (pipeline, gates, norms, factors, sequences, span, head, scale,
                     _FIRST, REVERSE, C)),
            (weigh, (pipeline, gates, norms, factors, sequences, span, head, scale,
                     _SECOND, REVERSE, C)),
            (deliver, (pipeline, q, values, out, states, route, QUERIES, REVERSE, C)),
        ],
        [4, 4, 1, 1, 1, 1],
        C.role_registers,
    )  # fmt: skip
