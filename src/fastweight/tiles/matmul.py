"""The matrix products that every kernel uses."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = nearest_tf32(x)
    return high, x - high


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor | None = None) -> tl.tensor:
    """`a @ b + accumulator` in fp32. Unlike `tl.dot`, it never rounds fp32 operands to tf32.

    On NVIDIA GPUs, three tf32 products of high and low parts give fp32 accuracy. Triton's own
    "tf32x3" does the same with guards for infinities, which cost more than the products.
    """
    if a.dtype == tl.float32 and is_cuda():
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        product = tl.dot(a_low, b_high, input_precision="tf32")
        product = tl.dot(a_high, b_low, product, input_precision="tf32")
        product = tl.dot(a_high, b_high, product, input_precision="tf32")
        if accumulator is not None:
            product += accumulator  # tensor cores truncate, which would bias a long-lived state
    else:
        product = tl.dot(a, b, accumulator, input_precision="ieee")
    return product


@triton.jit
def tf32_operand(x: tl.tensor) -> tl.tensor:
    """Rounding alone would carry the GPU's NaN, which has every bit set but the sign, into -0."""
    return nearest_tf32(tl.minimum(x.to(tl.int32, bitcast=True), 0x7FC00000))


@triton.jit
def tf32_matmul(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor | None = None) -> tl.tensor:
    """One product on an NVIDIA GPU, with the precision of fp16 and the range of fp32."""
    return tl.dot(tf32_operand(a), b.to(tl.float32), accumulator, input_precision="tf32")


@triton.jit
def rounded(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """An operand of `pair_product`."""
    if C.pairs == "bf16":
        x = x.to(tl.bfloat16)
    elif C.pairs == "tf32":
        x = nearest_tf32(x)
    return x


@triton.jit
def pair_product(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, C: tl.constexpr) -> tl.tensor:
    """A product among a chunk's tokens, in the precision `C.pairs`."""
    if C.pairs == "tf32" and is_cuda():
        product = tl.dot(a, b, total, input_precision="tf32")
    else:
        product = matmul(a, b, total)
    return product


@triton.jit
def diagonal(square: tl.tensor) -> tl.tensor:
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0.0), 1)
