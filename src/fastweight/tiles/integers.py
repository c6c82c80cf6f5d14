"""Integers that never cause a recompile.

Triton compiles a kernel anew when an integer argument equals 1, stops being a multiple of 16 or
outgrows 32 bits, and `do_not_specialize` does not reach into tuples. So lengths and strides travel
encoded as 64-bit multiples of 16.
"""

import triton
import triton.language as tl


def hide(number: int) -> int:
    """Encode a non-negative integer on the host."""
    return (number + (1 << 28)) << 4


@triton.jit
def reveal(hidden: tl.tensor) -> tl.tensor:
    """Decode it in a kernel, as an int64."""
    return (hidden >> 4) - (1 << 28)
