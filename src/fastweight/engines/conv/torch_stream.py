"""A packed batch as one dense sequence, in which each sequence follows its own initial state."""

import torch
from torch import Tensor

from fastweight.engines.conv.problem import Problem
from fastweight.runtime.groups import sequence_offsets, without_spare_tokens


class Stream:
    """It is laid out on the device. Outputs at the states' and the spare rows mean nothing."""

    def __init__(self, p: Problem) -> None:
        assert p.cu_seqlens is not None
        tokens, number, reach, device = p.x.shape[1], p.sequences, p.reach, p.x.device
        self._offsets = offsets = sequence_offsets(p.x, p.cu_seqlens)
        every = torch.arange(tokens, device=device)
        states_before = torch.searchsorted(offsets[:-1], every, right=True)
        self._rows, self._length = every + states_before * reach, tokens + number * reach
        state_rows = torch.arange(number * reach, device=device).view(number, reach)
        self.starts, self.ends = offsets[:-1, None] + state_rows, offsets[1:, None] + state_rows
        x = self.spread(p.x, p.initial_state)
        self.problem = p._replace(x=x, initial_state=None, cu_seqlens=None)

    def spread(self, x: Tensor, states: Tensor | None = None) -> Tensor:
        """With zeros for spare tokens, and for states that are not given."""
        dtype = x.dtype if states is None else torch.promote_types(x.dtype, states.dtype)
        stream = x.new_zeros((1, self._length, x.shape[2]), dtype=dtype)
        stream.index_copy_(1, self._rows, without_spare_tokens(x, self._offsets).to(dtype))
        if states is not None:
            stream[0, self.starts] = states.mT.to(dtype)
        return stream

    def gathered(self, stream: Tensor) -> Tensor:
        """The reverse of `spread`, for the tokens."""
        return without_spare_tokens(stream.index_select(1, self._rows), self._offsets)

    def idle_rows(self) -> Tensor:
        """`[1, rows, 1]`: those that are no token of a sequence."""
        return ~self.spread(torch.ones_like(self._rows, dtype=torch.bool)[None, :, None])
