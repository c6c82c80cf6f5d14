"""Gates for each channel, as `[channels, tokens]` tiles."""

from fastweight.tiles.gates import Gates, activate_gate
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.squares import exist
from fastweight.tiles.sequences import Span


@jit
def activated(
    stored: gl.tensor, gates: Gates, span: Span, head: gl.tensor, bias: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """As `activate_gate`, with a bias that was loaded long before. Absent tokens' slopes are 0."""
    raw = stored.to(gl.float32)
    if gates.A_log is not None:
        tokens = gl.arange(0, 64, gl.SliceLayout(0, raw.type.layout))[None, :]
        raw = gl.where(exist(tokens, span), raw, -float("inf")) + bias[:, None]
    unbiased = Gates(gates.g, gates.beta, gates.A_log, None, gates.lower_bound)
    return activate_gate(unbiased, raw, head, True, COARSE=True)


@jit
def load_bias(gates: Gates, head: gl.tensor, channels: gl.tensor) -> gl.tensor:
    bias = gl.zeros_like(channels).to(gl.float32)
    if gates.dt_bias is not None:
        bias = gl.load(gates.dt_bias + head * 128 + channels).to(gl.float32)
    return bias
