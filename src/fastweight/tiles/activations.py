"""Activations for kernels that apply one to every element that they move."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of Triton's, whose exponential and division look after subnormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root
