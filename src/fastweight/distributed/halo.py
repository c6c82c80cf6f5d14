"""The short convolution across ranks. A rank's *halo* is the few inputs before its first token."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastweight.distributed.shard import Group, checked_lengths, offsets_on_host, process_group
from fastweight.engines.conv.states import continued, inputs_before, spans
from fastweight.ops.layer import causal_conv1d, checked_conv_input


class _Summed(torch.autograd.Function):
    """Over the ranks, each of which has a loss of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def convolve_across_ranks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    group: Group,
    lengths: Sequence[int] | None,
) -> tuple[Tensor, Tensor | None]:
    """`causal_conv1d` on this rank's tokens, as `fastweight.distributed` has them.

    Each rank fills in what it holds of every halo and final state, and one sum joins those. So a
    halo may span any number of ranks, and all ranks have the same graph.
    """
    x, group = checked_conv_input(x, weight, bias, initial_state, cu_seqlens), process_group(group)
    rank, size, tokens = dist.get_rank(group), group.size(), x.shape[1]
    lengths = checked_lengths(lengths, tokens, rank, size)
    start, total = sum(lengths[:rank]), sum(lengths)
    if cu_seqlens is not None:
        offsets_on_host(cu_seqlens, None, total)
    offsets = spans(total, cu_seqlens, x.device)
    places = [offsets.new_full((1,), sum(lengths[:n])) for n in range(size)]
    places += [offsets[1:]] if output_final_state else []
    held = inputs_before(x, torch.cat(places) - start, weight.shape[1] - 1)
    inputs = _Summed.apply(held, group)
    halo = inputs[:, rank, None].expand(-1, offsets.shape[0] - 1, -1, -1).flatten(0, 1)
    y, _ = causal_conv1d(
        x,
        weight,
        bias,
        activation=activation,
        initial_state=continued(initial_state, halo, start - offsets[:-1]),
        cu_seqlens=None if cu_seqlens is None else (cu_seqlens - start).clamp(0, tokens),
    )
    if not output_final_state:
        return y, None
    final = continued(initial_state, inputs[:, size:].flatten(0, 1), offsets.diff())
    return y, final.contiguous()
