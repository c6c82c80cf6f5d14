"""Batch invariance for the PyTorch back end, whose library calls round by their shapes.

On a CPU each sequence becomes a problem of its own. On a device the lengths are not known, so the
batch becomes one packed problem, in which every visit has the same shape.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem


def _pieces(
    p: Problem, d_out: Tensor | None = None, d_final: Tensor | None = None
) -> Iterator[tuple[Problem, Tensor | None, Tensor | None]]:
    """Problems of one row and their cotangents, in fresh memory, as alignment matters too."""
    rows, tokens = p.v.shape[:2]
    offsets = p.cu_seqlens
    if offsets is None:
        offsets = torch.arange(rows + 1, device=p.v.device) * tokens
    parts = [(slice(None), slice(None))]
    if p.v.device.type == "cpu":
        bounds = enumerate(pairwise(offsets.tolist()))
        parts, offsets = [(slice(*time), slice(n, n + 1)) for n, time in bounds], None

    def copy(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    tokenwise = [None if x is None else x.flatten(0, 1) for x in (*p[:5], d_out)]
    for time, sequences in parts:
        *inputs, d_piece = (None if x is None else copy(x[None, time]) for x in tokenwise)
        initial, d_state = (None if x is None else x[sequences] for x in (p.initial_state, d_final))
        piece = Problem._make([*inputs, initial, *p[6:]])
        yield piece._replace(cu_seqlens=offsets, batch_invariant=False), d_piece, d_state


def _joined_in_time(pieces: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(pieces), 1).view(like.shape)


def _joined_states(states: Sequence[Tensor]) -> Tensor | None:
    return None if states[0] is None else torch.cat(list(states))


def invariant_forward(
    forward: Callable[..., tuple[Tensor, Tensor | None]], p: Problem, want_final_state: bool
) -> tuple[Tensor, Tensor | None]:
    results = [forward(piece, want_final_state) for piece, _, _ in _pieces(p)]
    outputs, states = zip(*results, strict=True)
    return _joined_in_time(outputs, p.v), _joined_states(states)


def invariant_backward(
    backward: Callable[..., Gradients], p: Problem, d_out: Tensor, d_final: Tensor | None
) -> Gradients:
    # The parameters' gradients are summed over the pieces before they are rounded.
    A_log, dt_bias = (None if x is None else x.to(p.state_dtype) for x in (p.A_log, p.dt_bias))
    pieces = _pieces(p._replace(A_log=A_log, dt_bias=dt_bias), d_out, d_final)
    *tokenwise, states, d_A_log, d_dt_bias = zip(*(backward(*x) for x in pieces), strict=True)
    parameters = (
        None if x is None else torch.stack(shares).sum(0).to(x.dtype)
        for x, shares in ((p.A_log, d_A_log), (p.dt_bias, d_dt_bias))
    )
    joined = map(_joined_in_time, tokenwise, p[:5])
    return Gradients._make([*joined, _joined_states(states), *parameters])
