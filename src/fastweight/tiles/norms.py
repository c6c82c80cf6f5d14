"""The L2 norm as a factor per row, so that a normalised tile is never formed or rounded."""

import triton
import triton.language as tl

from fastweight.runtime.constants import NORM_EPSILON

_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def factor_of_squares(squares: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    if NORMALIZE:
        factor = tl.rsqrt(tl.sum(squares, 1) + _EPSILON)
    else:
        factor = tl.full([squares.shape[0]], 1.0, tl.float32)
    return factor


@triton.jit
def norm_factor(x: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """What each row is multiplied by: its inverse length, or 1."""
    wide = x.to(tl.float32)
    return factor_of_squares(wide * wide, NORMALIZE)


@triton.jit
def norm_backward(x: tl.tensor, factor: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """Complete a gradient for `x` that was taken with the norm factor held constant."""
    unit = x.to(tl.float32) * factor[:, None]
    return gradient - unit * tl.sum(unit * gradient, 1)[:, None]
