"""Decoding on a CPU: a few states at a time are stepped where they lie, and stay in the cache.

One sequence's arithmetic takes as long as thirty calls into PyTorch, so this makes few. Sequences
and heads share one batch axis: tokens are `[batch, T, channels or 1]`, and states `[batch, K, V]`.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.delta.torch_activations import Activations
from fastweight.engines.step.request import Request
from fastweight.runtime.constants import CPU_CACHE_ELEMENTS, NORM_EPSILON
from fastweight.runtime.decay import Decay
from fastweight.runtime.rows import read_rows, write_rows

_LEAST_NORM = {
    dtype: torch.tensor(NORM_EPSILON**0.5, dtype=dtype, device="cpu")
    for dtype in (torch.float32, torch.float64)
}


def takes(p: Problem) -> bool:
    """Whether a dense problem is one for this module."""
    return p.v.is_cpu and not p.batch_invariant and p.v.numel() > 0


def _operands(p: Problem) -> list[Tensor]:
    """q, k, v, beta and the log gate, activated."""
    dtype, (rows, tokens, heads, _), gate, beta = p.state_dtype, p.v.shape, p.g, p.beta
    if p.A_log is not None or p.beta_ceiling is not None:
        activations = Activations(p)
        gate, beta = activations.gate, activations.beta
    q, k, v, shape = p.q, p.k, p.v, (rows * heads, tokens, -1)
    if not v.dtype == beta.dtype == gate.dtype == dtype:
        q, k, v, beta, gate = (x.to(dtype) for x in (q, k, v, beta, gate))
    if p.normalize or k.shape[2] < heads:
        both = torch.stack((q, k))
        if p.normalize:
            both.div_(torch.linalg.vector_norm(both, 2, 4, True).hypot_(_LEAST_NORM[dtype]))
        if k.shape[2] < heads:
            both = both.repeat_interleave(heads // k.shape[2], 3)
        q, k = both.unbind()
    if tokens > 1:
        q, k, v, beta, gate = (x.transpose(1, 2) for x in (q, k, v, beta, gate))
    return [x.reshape(*shape) for x in (q, k, v, beta, gate)]


def _walk(
    p: Problem, operands: Sequence[Tensor], start: Tensor, end: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, and the last states in `end` or in new memory. `end` may be `start`."""
    scale, outputs, v_first = p.query_scale, [], p.state_v_first
    tokens = (
        [operands] if p.v.shape[1] == 1 else zip(*(x.split(1, 1) for x in operands), strict=True)
    )
    for q, k, v, beta, gate in tokens:
        by_row = gate if v_first or gate.shape[2] == 1 else gate.mT
        start = end = Decay.of(by_row).apply(start, out=end)
        state = start.mT if v_first else start
        state.addcmul_(k.mT, torch.baddbmm(v, k, state, alpha=-1).mul_(beta))
        outputs.append(torch.baddbmm(v, q, state, beta=0, alpha=scale))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), start


def _count_lanes(p: Problem) -> int:
    _, _, heads, width = p.v.shape
    return max(CPU_CACHE_ELEMENTS // (heads * width * p.k.shape[3]), 1)


def _blocks(p: Problem, lanes: int) -> Iterator[tuple[slice, Sequence[Tensor]]]:
    """Sequences that are stepped together, and their operands."""
    operands, (rows, _, heads, _) = _operands(p), p.v.shape
    parts = [operands]
    if rows > lanes:
        parts = [*map(list, zip(*(x.split(lanes * heads) for x in operands), strict=True))]
    return ((slice(n * lanes, (n + 1) * lanes), part) for n, part in enumerate(parts))


def _by_token(p: Problem, outputs: list[Tensor]) -> Tensor:
    out = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    rows, tokens, heads, _ = p.v.shape
    return (
        out.view(rows, 1, heads, -1)
        if tokens == 1
        else out.view(rows, heads, tokens, -1).transpose(1, 2)
    )


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    given, dtype, shape, lanes = p.initial_state, p.state_dtype, p.state_shape, _count_lanes(p)
    if given is None:
        given = p.v.new_zeros((), dtype=dtype).expand(shape)
    elif given.dtype != dtype:
        given = given.to(dtype)
    if shape[0] <= lanes:
        out, states = _walk(p, _operands(p), given.flatten(0, 1), None)
        outputs, final = [out], states.view(*shape)
    else:
        final = given.new_empty(shape)
        outputs = [
            _walk(p, operands, given[rows].flatten(0, 1), final[rows].flatten(0, 1))[0]
            for rows, operands in _blocks(p, lanes)
        ]
    out = _by_token(p, outputs)
    return out if p.v.dtype == dtype else out.to(p.v.dtype), final if want_final_state else None


def _continue(p: Problem, r: Request, operands: Sequence[Tensor], slots: list[int]) -> Tensor:
    """The outputs of the sequences that have these slots."""
    pool, dtype = r.pool, p.state_dtype
    if pool is None:
        shape = operands[0].shape[0], *p.state_shape[2:]
        return _walk(p, operands, p.v.new_zeros(shape, dtype=dtype), None)[0]
    real = [r.first_slot <= slot < pool.shape[0] for slot in slots]
    if real == [True] and pool.dtype == dtype:
        state = pool[slots[0]]
        return _walk(p, operands, state, state if r.writes_back else None)[0]
    index, wanted = torch.tensor(slots), torch.tensor(real)
    states = read_rows(pool, index, wanted).to(dtype).contiguous()
    out = _walk(p, operands, *[states.flatten(0, 1)] * 2)[0]
    if r.writes_back:
        write_rows(pool, (index,), wanted, states)
    if r.skips_padding:
        out.view(len(slots), -1).masked_fill_(~wanted[:, None], 0)
    return out


def serve(p: Problem, r: Request) -> None:
    """A request for outputs and the pool's next states, and nothing else."""
    slots = [*range(p.v.shape[0])] if r.slots is None else r.slots.tolist()
    outputs = [_continue(p, r, own, slots[rows]) for rows, own in _blocks(p, _count_lanes(p))]
    if r.out is not None:
        r.out.copy_(_by_token(p, outputs))
