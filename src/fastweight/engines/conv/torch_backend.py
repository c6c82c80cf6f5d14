"""The PyTorch back end: a loop over tiles of tokens that stay in the cache. Any device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastweight.engines.conv.problem import Gradients, Problem
from fastweight.engines.conv.torch_stream import Stream
from fastweight.engines.delta.torch_activations import norm_backward, norm_factor
from fastweight.runtime.activations import silu, silu_and_slope
from fastweight.runtime.chunks import token_tiles


def _unit_heads(p: Problem, y: Tensor) -> Tensor:
    return y[..., : p.unit_heads * p.head_dim].unflatten(-1, (p.unit_heads, p.head_dim))


def _summed(p: Problem, inputs: Sequence[Tensor], taps: Sequence[Tensor]) -> Tensor:
    total = inputs[0] * taps[0]
    for x, tap in zip(inputs[1:], taps[1:], strict=True):
        total.addcmul_(x, tap)
    return total if p.bias is None else total.add_(p.bias.to(total.dtype))


def _activated(p: Problem, total: Tensor) -> Tensor:
    y = silu(total, p.batch_invariant) if p.silu else total
    if p.unit_heads:
        heads = _unit_heads(p, y)
        heads.mul_(norm_factor(heads))
    return y


def _total_gradient(p: Problem, total: Tensor, d_out: Tensor) -> Tensor:
    """Back through `_activated`, in new memory."""
    y, slope = silu_and_slope(total, p.batch_invariant) if p.silu else (total, None)
    gradient = d_out.to(total.dtype, copy=True, memory_format=torch.contiguous_format)
    if p.unit_heads:
        d_heads = _unit_heads(p, gradient)
        d_heads.copy_(norm_backward(_unit_heads(p, y), d_heads))
    return gradient if slope is None else gradient.mul_(slope)


def _taps(p: Problem) -> Tensor:
    return p.weight.to(p.working_dtype).T.contiguous()


def _window(p: Problem, rows: slice, time: slice) -> Tensor:
    """A tile's inputs, after those that its first token reaches back to."""
    start = time.start - p.reach
    x = p.x[rows, max(start, 0) : time.stop].to(p.working_dtype)
    if start >= 0:
        return x
    if p.initial_state is None:
        return pad(x, (0, 0, -start, 0))
    return torch.cat([p.initial_state[rows, :, start:].mT.to(x.dtype), x], 1)


def _if_seen(p: Problem, x: Tensor, rows: slice, time: slice, tap: int) -> Tensor:
    """Zeros for the tokens that are too young for this tap."""
    if p.ages is None or tap == p.reach:
        return x
    return x.where(p.ages[rows, time, None] >= p.reach - tap, 0)


def _inputs(p: Problem, rows: slice, time: slice) -> list[Tensor]:
    """What each tap reads."""
    window, count = _window(p, rows, time), time.stop - time.start
    return [_if_seen(p, window[:, n : n + count], rows, time, n) for n in range(p.reach + 1)]


def _outputs(p: Problem) -> Tensor:
    out, taps = p.x.new_empty(p.x.shape), _taps(p).unbind()
    for rows, times in token_tiles(p.x):
        for time in times:
            out[rows, time] = _activated(p, _summed(p, _inputs(p, rows, time), taps))
    return out


def _step(p: Problem, state: Tensor, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    """One token, for which transposing the state and the weight would be most of the work."""
    dtype = p.working_dtype
    inputs = *state.to(dtype).unbind(2), p.x[:, 0].to(dtype)
    y = _activated(p, _summed(p, inputs, p.weight.to(dtype).unbind(1)))
    final = torch.stack(inputs[1:], 2).to(p.x.dtype) if want_final_state else None
    return y[:, None].to(p.x.dtype), final


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    tokens = p.x.shape[1]
    if p.cu_seqlens is not None:
        stream = Stream(p)
        out = stream.gathered(_outputs(stream.problem)).to(p.x.dtype)
        last = stream.problem.x[0, stream.ends] if want_final_state else None
    elif tokens == 1 and p.reach and p.initial_state is not None and p.ages is None:
        return _step(p, p.initial_state, want_final_state)
    else:
        out = _outputs(p)
        last = _window(p, slice(None), slice(tokens, tokens)) if want_final_state else None
    if last is None:
        return out, None
    return out, last.mT.to(p.x.dtype, copy=True, memory_format=torch.contiguous_format)


def _backward(
    p: Problem,
    d_out: Tensor,
    d_final: Tensor | None,
    idle: Tensor | None = None,
    d_inner: Tensor | None = None,
) -> Gradients:
    """It walks back in time, and carries the gradients of the inputs before a tile.

    `d_inner` has those of the final states within a stream, each `reach` rows late. They start an
    input's sum as `d_final` does, so that a sequence rounds as it would alone.
    """
    taps, dx = _taps(p), p.x.new_empty(p.x.shape)
    d_taps, d_bias = torch.zeros_like(taps), torch.zeros_like(taps[0])
    carried = taps.new_zeros(p.x.shape[0], p.reach, p.x.shape[2])
    if d_final is not None:
        carried.copy_(d_final.mT)
    for rows, times in token_tiles(p.x):
        for time in reversed(times):
            inputs, count = _inputs(p, rows, time), time.stop - time.start
            gradient = _total_gradient(p, _summed(p, inputs, taps.unbind()), d_out[rows, time])
            if idle is not None:
                gradient.masked_fill_(idle[rows, time], 0)
            d_window = pad(carried[rows], (0, 0, count, 0))
            if d_inner is not None:
                d_window[:, :count] = d_inner[rows, time]
            for n, tap in enumerate(taps):  # later tokens first, wherever a tile ends
                d_window[:, n : n + count].addcmul_(_if_seen(p, gradient, rows, time, n), tap)
                d_taps[n] += (gradient * inputs[n]).sum((0, 1))
            if p.bias is not None:
                d_bias += gradient.sum((0, 1))
            carried[rows], dx[rows, time] = d_window[:, : p.reach], d_window[:, p.reach :]
    return Gradients(dx, d_taps.T, d_bias, carried.mT)


def backward(p: Problem, d_out: Tensor | tuple[Tensor, ...], d_final: Tensor | None) -> Gradients:
    d_out = torch.cat(d_out, 2) if isinstance(d_out, tuple) else d_out
    if p.cu_seqlens is None:
        d = _backward(p, d_out, d_final)
    else:
        stream = Stream(p)
        d_inner = None
        if d_final is not None:
            length = stream.problem.x.shape[1]
            late = d_final.new_zeros(1, length + p.reach, p.x.shape[2])
            late[0, stream.ends + p.reach] = d_final.mT
            d_inner, d_final = late, late[:, length:].mT
        d = _backward(stream.problem, stream.spread(d_out), d_final, stream.idle_rows(), d_inner)
        d = d._replace(x=stream.gathered(d.x), initial_state=d.x[0, stream.starts].mT)
    pairs: Any = zip(p, d, strict=False)
    return Gradients._make(None if x is None else dx.to(x.dtype) for x, dx in pairs)
