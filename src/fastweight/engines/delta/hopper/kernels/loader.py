"""The role that feeds a scan with q and k."""

from fastweight.engines.delta.hopper.kernels.pipeline import Pipeline, chunk_at
from fastweight.tiles.hopper.copies import describe_span
from fastweight.tiles.hopper.milestones import report_copies, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit, tma_load
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided


@jit
def load(
    pipeline: Pipeline,
    q: Strided,
    k: Strided,
    span: Span,
    key_head: gl.tensor,
    QUERIES: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp."""
    tiles, _, progress, steps = pipeline
    keys = describe_span(k, span, key_head, 128)
    queries = describe_span(q, span, key_head, 128) if QUERIES else keys
    for step in range(steps):
        place = [64 * chunk_at(step, steps, REVERSE), 0]
        wait_for(progress.begun, step + 1 - C.stages)
        landing = report_copies(progress.loaded, step, 32768 if QUERIES else 16384)
        tma_load(keys, place, landing, slot_of(tiles.keys, step))
        if QUERIES:
            tma_load(queries, place, landing, slot_of(tiles.queries, step))
