"""States at other places than a batch's end, for callers that need them. Autograd sees these."""

import torch
from torch import Tensor


def inputs_before(x: Tensor, positions: Tensor, count: int) -> Tensor:
    """`[B, positions, D, count]`: the tokens of x before each, and zeros where x has none."""
    index = positions[:, None] + torch.arange(-count, 0, device=x.device)
    present = (index >= 0) & (index < x.shape[1])
    x = x if x.shape[1] else torch.nn.functional.pad(x, (0, 0, 0, 1))
    return x[:, index.where(present, 0)].where(present[..., None], 0).mT


def continued(initial: Tensor | None, inputs: Tensor, lengths: Tensor) -> Tensor:
    """The `[N, D, count]` states after `lengths` tokens, of which `inputs` ends with the last."""
    count = inputs.shape[2]
    column = torch.arange(count, device=inputs.device)
    index = (column + lengths.clamp(0, count)[:, None, None]).expand(inputs.shape)
    older = 0 if initial is None else initial.to(inputs.dtype).gather(2, index.clamp(max=count - 1))
    return inputs.where(index >= count, older)


def spans(tokens: int, offsets: Tensor | None, device: torch.device) -> Tensor:
    """The offsets of a batch. All rows of a dense one share the one pair."""
    return torch.arange(2, device=device) * tokens if offsets is None else offsets.long()
