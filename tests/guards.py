"""NaN around buffers, to show a stray read or write."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MARGIN = 1 << 15


class Guarded(TorchDispatchMode):
    """Every `empty` tensor is NaN, and so is a margin on each side of it."""

    def __init__(self):
        super().__init__()
        self.blocks = []

    def guard(self, like):
        block = torch.full(
            (like.numel() + 2 * MARGIN,), torch.nan, dtype=like.dtype, device=like.device
        )
        self.blocks.append(block)
        return block[MARGIN:-MARGIN].view(like.shape)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        fresh = function.__name__.startswith(("empty", "new_empty"))
        return self.guard(result) if fresh and result.is_floating_point() else result

    def assert_margins_untouched(self):
        assert all(b[:MARGIN].isnan().all() and b[-MARGIN:].isnan().all() for b in self.blocks)
