"""The role that brings q and the values, and takes the carriers' results away."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.loader import fetch_rows
from fastweight.engines.delta.hopper.kernels.pipeline import Pipeline, chunk_at, value_tile
from fastweight.tiles.hopper.copies import describe_rows, describe_span
from fastweight.tiles.hopper.milestones import report, report_copies, wait_for
from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, tma, tma_load, tma_store
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided


class Route(NamedTuple):
    """Where a program's tiles lie in the tensors."""

    span: Span
    column: gl.tensor  # the first carrier's first value channel
    head: gl.tensor
    result_head: gl.tensor
    first_state: gl.tensor  # its index among the kept states


@jit
def _fetch(
    pipeline: Pipeline,
    source,
    route: Route,
    step: gl.tensor,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if step < pipeline.steps:
        row = 64 * chunk_at(step, pipeline.steps, REVERSE)
        landing = report_copies(pipeline.progress.landed, step, 8192 * C.carriers)
        for carrier in gl.static_range(C.carriers):
            tile = value_tile(pipeline.tiles, step, carrier, C)
            tma_load(source, [row, route.column + 64 * carrier], landing, tile)


@jit
def deliver(
    pipeline: Pipeline,
    q: Strided,
    values: Strided,
    out: Strided,
    states,
    route: Route,
    QUERIES: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp. The values are v or dO, and the results are the outputs, the errors or dv."""
    tiles, _, progress, steps = pipeline
    if QUERIES:
        queries = describe_span(q, route.span, route.head // C.group, 128)
        for early in gl.static_range(C.stages - 1):
            fetch_rows(pipeline, queries, tiles.queries, gl.to_tensor(early), REVERSE)
    source = describe_span(values, route.span, route.head, 64)
    for early in gl.static_range(C.value_stages - 1):
        _fetch(pipeline, source, route, gl.to_tensor(early), REVERSE, C)
    results = source if C.maps else describe_span(out, route.span, route.result_head, 64)
    if C.sends_states:
        kept = describe_rows(states + route.first_state * (128 * 128), 128, 128 * steps, 128)
    for step in range(steps + 1):
        wait_for(progress.begun, step)
        if QUERIES:
            fetch_rows(pipeline, queries, tiles.queries, step + (C.stages - 1), REVERSE)
        fence_async_shared()
        for carrier in gl.static_range(C.carriers):
            column = route.column + 64 * carrier
            if not C.maps:
                if step > 0:
                    place = [64 * chunk_at(step - 1, steps, REVERSE), column]
                    tma_store(results, place, value_tile(tiles, step - 1, carrier, C))
            if C.sends_states:
                if step < steps:
                    row = 128 * chunk_at(step, steps, REVERSE) + column
                    tma_store(kept, [row, 0], tiles.states.index(carrier))
        tma.store_wait(0)
        if C.sends_states:
            report(progress.sent, step)
        _fetch(pipeline, source, route, step + (C.value_stages - 1), REVERSE, C)
