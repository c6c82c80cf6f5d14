"""The scan kernels. A CTA fills a multiprocessor, and stays for all the works of its roster.

With `C.maps` a kernel finds the maps of cut sequences' segments, and nothing else.
"""

from fastweight.engines.delta.hopper.kernels.roles import run_roles
from fastweight.engines.delta.hopper.kernels.rosters import Kept, Slab
from fastweight.tiles.gates import Gates
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.slots import Slots
from fastweight.tiles.strided import Strided


@jit
def fused_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    slab: Slab,
    table,
    passed,
    scale: float,
    initial: Strided | None,
    final: Strided | None,
    out: Strided,
    slots: Slots | None,
    checkpoints: Strided | None,
    C: gl.constexpr,
) -> None:
    """The outputs and the final state, a pool's with `slots`."""
    run_roles(
        q, k, v, gates, norms, sequences, slab, table, passed, scale,
        given=initial, wanted=final, out=out, odd_out=None, kept=None, REVERSE=False, C=C,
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
    slab: Slab,
    table,
    passed,
    scale: float,
    d_out: Strided,
    initial: Strided | None,
    d_final: Strided | None,
    d_initial: Strided | None,
    even_errors: Strided,
    odd_errors: Strided,
    dv: Strided,
    states: Kept,
    d_states: Kept,
    C: gl.constexpr,
) -> None:
    """The gradients of the states, or the states again. The grid's second axis picks.

    The errors of the slab's even and odd heads go to two tensors.
    """
    if gl.program_id(1) == 0:
        run_roles(
            q, k, d_out, gates, norms, sequences, slab, table, passed, scale,
            given=d_final, wanted=d_initial, out=dv, odd_out=None, kept=d_states, REVERSE=True, C=C,
        )  # fmt: skip
    else:
        run_roles(
            q, k, v, gates, norms, sequences, slab, table, passed, scale,
            given=initial, wanted=None, out=even_errors, odd_out=odd_errors, kept=states,
            REVERSE=False, C=C,
        )  # fmt: skip
