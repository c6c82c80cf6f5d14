"""The scan kernels. A CTA fills a multiprocessor, and stays for all the works of its roster.

With `C.maps` a kernel finds the maps of cut sequences' segments, and nothing else.
"""

from fastweight.engines.delta.hopper.kernels.roles import run_roles
from fastweight.engines.delta.hopper.kernels.rosters import Leaving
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
    table,
    passed,
    scale: float,
    initial: Strided | None,
    final: Strided | None,
    out: Strided,
    slots: Slots | None,
    checkpoints: Strided | None,
    kept,
    C: gl.constexpr,
) -> None:
    """The outputs and the final state, a pool's with `slots`. `kept` is for `fused_gradients`."""
    run_roles(
        q, k, v, gates, norms, sequences, table, passed, scale, initial, final, out, C,
        slots=slots, checkpoints=checkpoints, kept=kept,
    )  # fmt: skip


@jit
def fused_backward(
    q: Strided,
    k: Strided,
    d_out: Strided,
    gates: Gates,
    norms,
    sequences: Sequences,
    table,
    passed,
    scale: float,
    d_final: Strided | None,
    d_initial: Strided | None,
    dv: Strided,
    leaving: Leaving,
    inverses: Strided,
    C: gl.constexpr,
) -> None:
    """dv and the initial state's gradient, and each chunk's dS' and B for `fused_gradients`."""
    run_roles(
        q, k, d_out, gates, norms, sequences, table, passed, scale, d_final, d_initial, dv, C,
        leaving=leaving, inverses=inverses,
    )  # fmt: skip
