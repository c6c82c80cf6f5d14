"""What the token loops share: packing, direction and the layout of states."""

from collections.abc import Callable

import torch
from torch import Tensor

States = tuple[Tensor, ...]
# From dense `[B, T, heads, ...]` tensors and states to each token's output and the final states.
Loop = Callable[[list[Tensor], States], tuple[list[Tensor], States]]


def covered(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """With zeros after the last sequence, so that a NaN there reaches no gradient."""
    if cu_seqlens is None:
        return x
    end = int(cu_seqlens[-1])
    return torch.cat([x[:, :end], torch.zeros_like(x[:, end:])], 1)


def over_sequences(
    loop: Loop,
    tokens: list[Tensor],
    starts: list[tuple[Tensor | None, Tensor, Tensor]],
    cu_seqlens: Tensor | None,
    reverse: bool,
    state_v_first: bool,
) -> tuple[Tensor, States]:
    """Run `loop` on each sequence, in the dtype of v. `tokens` begins with q, k and v.

    A start is an initial state, if any, and the tensors whose channels are its rows and columns.
    """
    q, _, v = tokens[:3]
    tokens = [x.to(v.dtype) for x in tokens]
    number = v.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    states = tuple(
        v.new_zeros(number, v.shape[2], rows.shape[3], columns.shape[3])
        if given is None
        else (given.mT if state_v_first else given).to(v.dtype)
        for given, rows, columns in starts
    )

    def run(tokens: list[Tensor], states: States) -> tuple[Tensor, States]:
        outputs, states = loop([x.flip(1) for x in tokens] if reverse else tokens, states)
        if outputs:
            return torch.stack(outputs[::-1] if reverse else outputs, dim=1), states
        return tokens[2].repeat_interleave(q.shape[2] // v.shape[2], dim=2), states

    spare = 0 if cu_seqlens is None else v.shape[1] - int(cu_seqlens[-1])
    tokens = [x[:, : v.shape[1] - spare] for x in tokens]
    if cu_seqlens is None or number == 0:
        o, states = run(tokens, states)
    else:
        pieces = zip(*(torch.split(x, cu_seqlens.diff().tolist(), 1) for x in tokens), strict=True)
        runs = [run(list(x), tuple(s[n, None] for s in states)) for n, x in enumerate(pieces)]
        o = torch.cat([output for output, _ in runs], dim=1)
        states = tuple(map(torch.cat, zip(*(final for _, final in runs), strict=True)))
    o = torch.nn.functional.pad(o, (0, 0, 0, 0, 0, spare))
    return o, tuple(x.mT for x in states) if state_v_first else states
