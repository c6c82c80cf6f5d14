"""The scan kernels, in which each CTA finds its segment and starts its roles.

Cut sequences take two launches. The *opening* one scans their first segments and, beside those,
finds the maps of the segments in the middle. The other scans all that is left.
"""

from fastweight.engines.delta.hopper.kernels import segments
from fastweight.engines.delta.hopper.kernels.maps import ScanWork
from fastweight.engines.delta.hopper.kernels.roles import run_roles
from fastweight.engines.delta.hopper.kernels.segments import Slab, Splitting
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Slots, find_rows
from fastweight.tiles.spare import clear_tokens, first_spare_token
from fastweight.tiles.strided import Strided

_VECTORS = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


@jit
def _program(slab: Slab, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This CTA's entry among the segments, its head in the slab, and its block of rows."""
    BLOCKS: gl.constexpr = 2 // C.carriers
    pair, heads = gl.program_id(0) // BLOCKS, segments.slab_heads(slab)[1]
    return pair // heads, pair % heads, gl.program_id(0) % BLOCKS


@jit
def _scan(
    q: Strided,
    k: Strided,
    values: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    split: Splitting,
    scale: gl.tensor,
    slab: Slab,
    maps,
    opening: gl.tensor,
    given: Strided | None,
    wanted: Strided | None,
    out: Strided,
    states,
    factors,
    REVERSE: gl.constexpr,
    C: gl.constexpr,
    slots: Slots | None = None,
    checkpoints: Strided | None = None,
) -> None:
    """A narrow CTA takes half of the value channels, or else the h or the M of a map."""
    index, member, block = _program(slab, C)
    CLEARS: gl.constexpr = sequences.offsets is not None and not C.backward
    if CLEARS:
        spare = first_spare_token(sequences)  # loaded while the segment is found
    if reveal(opening) == 1:
        segment = segments.find_segment(sequences, split, index, 0)
        scans = (segment.part == 0) & (segment.parts > 1)
    else:
        segment = segments.find_segment(sequences, split, index, 1)
        scans = (segment.part >= gl.where(segment.parts > 1, 1, 0)) & (segment.part < segment.parts)
        if CLEARS:
            clear_tokens(out, sequences, spare, gl.arange(0, 1024, _VECTORS), C.value_heads, 128)
    if scans:
        work = ScanWork(maps, slab, segment, member, 64 * block)
        if slots is None:
            run_roles(
                q, k, values, gates, norms, sequences, scale, work,
                given, wanted, out, states, factors, REVERSE, C,
            )  # fmt: skip
        else:
            span = segments.segment_span(sequences, segment, REVERSE, C)
            rows = find_rows(slots, sequences, segment.sequence, span, 64)
            run_roles(
                q, k, values, gates, norms, sequences, scale, work,
                given, wanted, out, states, factors, REVERSE, C, rows, checkpoints,
            )  # fmt: skip
    elif C.for_maps is not None:
        if (reveal(opening) == 1) & (segment.part > 0) & (segment.part < segment.parts - 1):
            work = ScanWork(maps, slab, segment, member, 128 * block)
            run_roles(
                q, k, values, gates, norms, sequences, scale, work,
                given=None, wanted=None, out=out, states=None, factors=None,
                REVERSE=REVERSE, C=C.for_maps,
            )  # fmt: skip


@jit
def fused_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    split: Splitting,
    scale: float,
    initial: Strided | None,
    final: Strided | None,
    out: Strided,
    slots: Slots | None,
    checkpoints: Strided | None,
    slab: Slab,
    maps,
    opening,
    C: gl.constexpr,
) -> None:
    """The outputs and the final state, a pool's with `slots`. `opening` is a hidden 0 or 1."""
    _scan(
        q, k, v, gates, norms, sequences, split, scale, slab, maps, opening,
        given=initial, wanted=final, out=out, states=None, factors=None, REVERSE=False, C=C,
        slots=slots, checkpoints=checkpoints,
    )  # fmt: skip


@jit
def fused_backward(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    split: Splitting,
    scale: float,
    d_out: Strided,
    initial: Strided | None,
    d_final: Strided | None,
    d_initial: Strided | None,
    even_errors: Strided,
    odd_errors: Strided,
    dv: Strided,
    states,
    d_states,
    factors,
    slab: Slab,
    maps,
    opening,
    C: gl.constexpr,
) -> None:
    """The gradients of the states, or the states again. The grid's second axis picks.

    The errors of the slab's even and odd heads go to two tensors with the same strides.
    """
    if gl.program_id(1) == 0:
        _scan(
            q, k, d_out, gates, norms, sequences, split, scale, slab, maps, opening,
            given=d_final, wanted=d_initial, out=dv, states=d_states, factors=factors,
            REVERSE=True, C=C,
        )  # fmt: skip
    else:
        data = gl.where(_program(slab, C)[1] % 2 == 0, even_errors.data, odd_errors.data)
        errors = Strided(data, odd_errors.batch, odd_errors.row, odd_errors.head, odd_errors.unit)
        _scan(
            q, k, v, gates, norms, sequences, split, scale, slab, maps, opening,
            given=initial, wanted=None, out=errors, states=states, factors=None, REVERSE=False, C=C,
        )  # fmt: skip
