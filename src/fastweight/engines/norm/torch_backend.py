"""The PyTorch back end: a loop over tiles of rows that stay in the cache. Any device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.norm.problem import Gradients, Problem
from fastweight.runtime.activations import sigmoid, silu, silu_and_slope
from fastweight.runtime.chunks import token_tiles
from fastweight.runtime.groups import without_spare_tokens


def _by_token(x: Tensor) -> Tensor:
    """`[B, T, H, D]`, which is a view unless x has more axes."""
    return x.flatten(0, -4) if x.ndim > 3 else x[(None,) * (3 - x.ndim)][:, :, None]


def _tiles(p: Problem, results: list[Tensor], *inputs: Tensor) -> Iterator[list[Tensor]]:
    """Views of the contiguous `results`, and then the inputs in the working dtype."""
    dtype = torch.promote_types(p.x.dtype, torch.float32)
    outputs = [_by_token(x) for x in results]
    given = [_by_token(without_spare_tokens(x, p.cu_seqlens)) for x in inputs]
    for rows, times in token_tiles(outputs[0].flatten(2)) if p.x.numel() else ():
        for time in times:
            tiles = [x[rows, time].to(dtype).contiguous() for x in given]
            yield [x[rows, time] for x in outputs] + tiles


def _factor(p: Problem, x: Tensor) -> Tensor:
    """Spare tokens are zeros, which must stay so even with no epsilon."""
    eps = max(p.eps, torch.finfo(x.dtype).tiny)
    return x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _weighted(p: Problem, x: Tensor) -> Tensor:
    """In place."""
    return x if p.weight is None else x.mul_(p.weight.to(x.dtype))


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor]:
    (out,), activation = p.empty_results(), silu if p.silu else sigmoid
    for y, x, gate in _tiles(p, [out], p.x, p.gate):
        torch.mul(_weighted(p, x * _factor(p, x)), activation(gate, p.batch_invariant), out=y)
    return (out,)


def backward(p: Problem, d_out: Tensor) -> Gradients:
    results = [x.new_empty(x.shape) for x in (p.x, p.gate)]
    dtype = torch.promote_types(p.x.dtype, torch.float32)
    d_weight: Any = None if p.weight is None else p.x.new_zeros(p.weight.shape, dtype=dtype)
    for dx, d_gate, x, gate, gradient in _tiles(p, results, p.x, p.gate, d_out):
        if p.silu:
            opening, slope = silu_and_slope(gate, p.batch_invariant)
        else:
            opening = sigmoid(gate, p.batch_invariant)
            slope = opening * sigmoid(-gate, p.batch_invariant)
        factor = _factor(p, x)
        unit, d_unit = x * factor, opening.mul_(gradient)
        torch.mul(_weighted(p, slope.mul_(gradient)), unit, out=d_gate)
        if p.weight is not None:
            d_weight += (d_unit * unit).sum((0, 1, 2))
        along = (_weighted(p, d_unit) * unit).mean(-1, keepdim=True)
        torch.mul(d_unit.sub_(unit.mul_(along)), factor, out=dx)
    return Gradients(
        results[0], results[1], None if p.weight is None else d_weight.to(p.weight.dtype)
    )
