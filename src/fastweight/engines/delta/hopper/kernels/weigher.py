"""The roles that turn a chunk's gates and norms into weights."""

from fastweight.engines.delta.hopper.kernels.norms import norms_at
from fastweight.engines.delta.hopper.kernels.pipeline import (
    CARRY,
    GATE,
    KEY_FACTOR,
    QUERY_FACTOR,
    READ_KEY,
    READ_QUERY,
    SINCE_ANCHOR,
    TO_ANCHORS,
    WRITE,
    WRITER,
    WRITTEN_AT,
    Pipeline,
    chunk_at,
    weight,
)
from fastweight.engines.delta.kernels.workspace import (
    BETA,
    GATE_COARSE,
    KEY_NORM,
    QUERY_NORM,
    Vectors,
    store_row,
)
from fastweight.tiles.decay import base_2_gate
from fastweight.tiles.gates import Gates, activate_beta, activate_gate
from fastweight.tiles.hopper.milestones import report, wait_for
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.vectors import store_columns
from fastweight.tiles.scalars import load_scalars
from fastweight.tiles.sequences import Sequences, Span, workspace_index

_PAIRS = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # two tokens to a thread


@jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@jit
def _store_reach(weights, step: gl.tensor, total: gl.tensor, writer: gl.tensor) -> None:
    """The solver's factors. Between blocks, the decay factors around the reader's anchor."""
    token = gl.arange(0, 64, _PAIRS)
    anchor = gl.gather(total, token & 48, 0)
    weight(weights, step, SINCE_ANCHOR).store(gl.exp2(total - anchor))
    store_columns(weight(weights, step, WRITTEN_AT), total)
    store_columns(weight(weights, step, WRITER), writer)
    for block in gl.static_range(3):
        source = 16 * block + (token & 15)
        reach = gl.exp2(anchor - gl.gather(total, source, 0)) * gl.gather(writer, source, 0)
        store_columns(
            weight(weights, step, TO_ANCHORS + block), gl.where(token // 16 > block, reach, 0.0)
        )


@jit
def weigh(
    pipeline: Pipeline,
    gates: Gates,
    norms,
    factors,
    sequences: Sequences,
    span: Span,
    head: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One warp, for every other step: its loads and shuffles take longer than a step does.

    In a scan that runs backwards it also leaves the `factors` for the gradients kernel.
    """
    _, weights, progress, steps = pipeline
    token = gl.arange(0, 64, _PAIRS)
    for step in range(FIRST, steps, 2):
        chunk = chunk_at(step, steps, REVERSE)
        rows = 64 * chunk + token
        present = rows < span.length
        gate = load_scalars(gates.g, span, head, rows, present)
        beta = load_scalars(gates.beta, span, head, rows, present)
        query_norm, key_norm = 1.0, 1.0
        if C.normalize:
            address = norms_at(norms, sequences, span, head // C.group, C) + 2 * rows
            query_norm, key_norm = (
                gl.load(address, present, 0.0),
                gl.load(address + 1, present, 0.0),
            )
        gate, beta = (
            activate_gate(gates, gate, head, present)[0],
            activate_beta(beta, C.beta_ceiling)[0],
        )
        total = gl.associative_scan(base_2_gate(gate), 0, _add)
        last = gl.gather(total, gl.full([64], 63, gl.int32, _PAIRS), 0)

        wait_for(progress.begun, step + 1 - C.stages)
        weight(weights, step, GATE).store(total)
        _store_reach(weights, step, total, beta * key_norm)
        weight(weights, step, CARRY).store(gl.exp2(last))
        store_columns(weight(weights, step, READ_KEY), gl.exp2(total) * key_norm)
        store_columns(weight(weights, step, READ_QUERY), gl.exp2(total) * (query_norm * scale))
        store_columns(weight(weights, step, WRITE), gl.exp2(last - total) * (beta * key_norm))
        if C.normalize:
            weight(weights, step, KEY_FACTOR).store(key_norm)
            weight(weights, step, QUERY_FACTOR).store(query_norm * scale)
        report(progress.loaded, step)

        if REVERSE and not C.maps:
            index = workspace_index(sequences, head, span.slot + chunk)
            kept = Vectors(factors + index * (C.factors * 64), token)
            store_row(kept, GATE_COARSE, total)
            store_row(kept, BETA, beta)
            if C.normalize:
                store_row(kept, KEY_NORM, key_norm)
                store_row(kept, QUERY_NORM, query_norm)
