"""Where the samples of a packed batch lie, from any of the ways that transformers says it.

All become `seq_idx` `[B, T]`, which changes where a sample starts. Unlike offsets, its shape does
not depend on the number of samples, so nothing is read on the host.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastweight.runtime.checks import INDICES, check_offsets, check_tensor

_MASKED = -1e3  # an additive mask below this hides a key


def _counted(changes: Tensor) -> Tensor:
    """From whether each token but the first starts a sample."""
    return pad(changes, (1, 0)).cumsum(1, dtype=torch.int32)


def starts_of(seq_idx: Tensor) -> Tensor:
    """The tokens that follow another sample."""
    return pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0))


def filled_at(starts: Tensor, x: Tensor, value: float) -> Tensor:
    """x is `[B, T, ...]`."""
    return x.masked_fill(starts.view(*starts.shape, *[1] * (x.ndim - 2)), value)


def ages_of(starts: Tensor) -> Tensor:
    """How many tokens of its own sample precede each."""
    token = torch.arange(starts.shape[1], dtype=torch.int32, device=starts.device)
    return token - (token * starts).cummax(1).values


def renumbered(seq_idx: Tensor) -> Tensor:
    """So that it rises along each row: a label may have been used twice."""
    return starts_of(seq_idx).cumsum(1, dtype=torch.int32)


def from_offsets(offsets: Tensor, rows: int, tokens: int, device: torch.device) -> Tensor:
    """They count the tokens of all rows. Spare tokens are one more sample."""
    check_tensor("cu_seq_lens_q", offsets, "N+1", (None,), INDICES)
    if not torch.compiler.is_compiling():
        check_offsets(offsets, rows * tokens, "cu_seq_lens_q")
    every = torch.arange(rows * tokens, device=device)
    owners = torch.searchsorted(offsets.to(device, torch.long).contiguous(), every, right=True)
    return renumbered(owners.view(rows, tokens))


def from_jumps(positions: Tensor) -> Tensor:
    """As masks have it: a sample starts where positions do not rise by 1."""
    return _counted(positions.diff() != 1)


def from_restarts(positions: Tensor, padding: Tensor | None) -> Tensor:
    """As FlashAttention has it: at the least position, unless there is any padding."""
    restarts = positions[:, 1:] == positions.min()
    return _counted(restarts if padding is None else restarts & padding.to(positions.device).all())


def from_mask(mask: Tensor) -> Tensor:
    """Of `[B, heads, T, T]`: a sample starts where no token from there on sees an earlier one."""
    seen = (mask if mask.dtype == torch.bool else mask > _MASKED).any(1)
    token = torch.arange(seen.shape[1], device=seen.device)
    sees_any, earliest = seen.max(2)
    earliest = earliest.where(sees_any, token).flip(1).cummin(1).values.flip(1)
    return _counted((earliest >= token)[:, 1:])


def convolve_apart(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, dilation: int
) -> Tensor:
    """A causal convolution of `[B, D, T]` that stays within samples, summed in fp32 at least.

    Tokens that `seq_idx` lacks are a cache's, in front, and belong to the first sample.
    """
    length, reach = x.shape[2], (weight.shape[1] - 1) * dilation
    owners = pad(renumbered(seq_idx), (reach + length - seq_idx.shape[1], 0))[..., None]
    padded, taps = pad(x.mT, (0, 0, reach, 0)), weight.T.to(x.dtype).contiguous()
    total = (padded[:, reach:] * taps[-1]).to(torch.promote_types(x.dtype, torch.float32))
    for index in range(weight.shape[1] - 1):
        earlier = slice(index * dilation, index * dilation + length)
        together = (owners[:, earlier] == owners[:, reach:]).to(x.dtype)
        total = total.addcmul(padded[:, earlier] * taps[index], together)
    return (total if bias is None else total + bias).to(x.dtype).mT
