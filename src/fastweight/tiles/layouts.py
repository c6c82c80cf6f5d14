"""Hints for where Triton keeps a tile. They change no finite value."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda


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


@triton.jit
def arrived(loaded: tl.tensor) -> tl.tensor:
    """A loaded tile, which changes layout only from here on.

    Triton would change it right after the load, and so wait for each load before the next starts.
    """
    if is_cuda():
        PACK: tl.constexpr = 32 // loaded.dtype.primitive_bitwidth
        move: tl.constexpr = "mov.b32 $0, $1;"
        loaded = tl.inline_asm_elementwise(move, "=r,r", [loaded], loaded.dtype, False, PACK)
    return loaded


@triton.jit
def ones_on(mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A bf16 tile of the mask, built in the layout of the product `like`."""
    return tied(tl.where(mask, 1.0, 0.0), like).to(tl.bfloat16)


@triton.jit
def widened(x: tl.tensor, like: tl.tensor, USE: tl.constexpr) -> tl.tensor:
    """A loaded tile, or its transpose, in fp32 and in the layout of a product.

    A 16-bit tile is multiplied by the identity, so it waits in shared memory and not in registers.
    Calls that differ in `USE` are not merged: it sets an option that only fp8 products read.
    """
    if x.dtype.primitive_bitwidth == 16:
        index = tl.arange(0, x.shape[1])
        identity = tied(tl.where(index[:, None] == index[None, :], 1.0, 0.0), like).to(x.dtype)
        x = tl.dot(x, identity, max_num_imprecise_acc=USE)
    return x


@triton.jit
def unfused(products: tl.tensor) -> tl.tensor:
    """For a sum across warps. Fused into it, they would give each thread another total to store.

    The compiler sees through this for squares.
    """
    return products + 0.0
