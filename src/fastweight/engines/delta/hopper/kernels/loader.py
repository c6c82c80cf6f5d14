"""The role that feeds a scan with k."""

from fastweight.engines.delta.hopper.kernels.pipeline import Pipeline, chunk_at
from fastweight.tiles.hopper.copies import describe_span
from fastweight.tiles.hopper.milestones import report_copies, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit, tma_load
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided


@jit
def fetch_rows(pipeline: Pipeline, source, ring, step: gl.tensor, REVERSE: gl.constexpr) -> None:
    """A step's q or k, if there is such a step."""
    if step < pipeline.steps:
        landing = report_copies(pipeline.progress.loaded, step, 16384)
        place = [64 * chunk_at(step, pipeline.steps, REVERSE), 0]
        tma_load(source, place, landing, slot_of(ring, step))


@jit
def load(
    pipeline: Pipeline,
    k: Strided,
    span: Span,
    key_head: gl.tensor,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp. A descriptor takes over a microsecond to build, so q is left to the courier."""
    keys = describe_span(k, span, key_head, 128)
    for step in range(pipeline.steps):
        wait_for(pipeline.progress.begun, step + 1 - C.stages)
        fetch_rows(pipeline, keys, pipeline.tiles.keys, step, REVERSE)
