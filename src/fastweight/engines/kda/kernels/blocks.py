"""Blocks of 16 tokens, and the decays within them.

A block is as large as one warp's mma, so its four levels of halving stay in that warp's registers.
"""

import triton
import triton.language as tl

from fastweight.tiles.bands import leading_bits
from fastweight.tiles.decay import base_2_gate

BLOCK = tl.constexpr(16)


@triton.jit
def straddles(LEVEL: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The pairs on either side of the middle of a run of `2 << LEVEL` tokens."""
    token = tl.arange(0, SIZE)
    return (token[:, None] ^ token[None, :]) >> LEVEL == 1


@triton.jit
def is_reader(LEVEL: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The tokens after the middle of such a run."""
    return tl.arange(0, SIZE) >> LEVEL & 1 != 0


@triton.jit
def read_band(token: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """The gates up to a token's read. One index is a row, and the other a column."""
    return gate <= token


@triton.jit
def write_band(token: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """The gates after a token's write."""
    return gate > token


@triton.jit
def half_band(token: tl.tensor, gate: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The gates between a token and the middle of its run."""
    return ((token ^ gate) >> level == 0) & ((gate <= token) == (token >> level & 1 != 0))


@triton.jit
def bf16_parts(x: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Each carries 8 more bits of x."""
    parts = ()
    for _ in tl.static_range(PARTS - 1):
        part = leading_bits(x)
        parts, x = parts + (part.to(tl.bfloat16),), x - part
    return parts + (x.to(tl.bfloat16),)


@triton.jit
def gate_parts(log_gate: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """The gate in base 2, whole and as operands of a band."""
    gate = base_2_gate(log_gate.to(tl.float32))
    return gate, bf16_parts(gate, 3 if C.precision == "fp32" else 2)
