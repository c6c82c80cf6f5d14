"""A hint for Triton's choice of register layouts. It changes no value."""

import triton
import triton.language as tl


@triton.jit
def tied(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`x`, as if it depended on a tile of its shape. LLVM removes that once layouts are settled.

    Tied to a product, a mask is built in the product's layout rather than moved there through
    shared memory. Tied to a later load, a tile changes layout only after both are in flight.
    """
    if x.shape[0] == other.shape[0] and x.shape[1] == other.shape[1]:
        always = (other.to(tl.float32).to(tl.int32, bitcast=True) | 1) != 0
        x = tl.where(always, x, tl.zeros_like(x))
    return x
