"""A chunk's gates, betas and norm factors, as one warp finds them."""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.norms import norms_at
from fastweight.tiles.decay import base_2_gate
from fastweight.tiles.gates import Gates, activate_beta, activate_gate
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.scalars import load_scalars
from fastweight.tiles.sequences import Sequences, Span

PAIRS = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # two tokens to a thread


class Factors(NamedTuple):
    total: gl.tensor  # the gates' running sum G, in base 2
    beta: gl.tensor
    query_norm: gl.tensor
    key_norm: gl.tensor


@jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@jit
def load_factors(
    gates: Gates, norms, sequences: Sequences, span: Span, head: gl.tensor, C: gl.constexpr
) -> Factors:
    """All loads start before any is used."""
    token = gl.arange(0, 64, PAIRS)
    present = token < span.length
    gate = load_scalars(gates.g, span, head, token, present)
    beta = load_scalars(gates.beta, span, head, token, present)
    query_norm, key_norm = 1.0, 1.0
    if C.normalize:
        address = norms_at(norms, sequences, span, head // C.group, C) + 2 * token
        query_norm, key_norm = gl.load(address, present, 0.0), gl.load(address + 1, present, 0.0)
    gate = base_2_gate(activate_gate(gates, gate, head, present)[0])
    beta = activate_beta(beta, C.beta_ceiling)[0]
    return Factors(gl.associative_scan(gate, 0, _add), beta, query_norm, key_norm)
