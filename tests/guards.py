"""Dispatch modes that show a stray read or write, and a needless copy."""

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


class WholeCopies(TorchDispatchMode):
    """Records the operators that read all of a watched tensor and make a new one."""

    def __init__(self, watched):
        super().__init__()
        self.watched, self.seen = {(x.data_ptr(), x.numel()) for x in watched}, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        copies = function.__name__.startswith(("clone", "_to_copy", "copy_"))
        read = [(x.data_ptr(), x.numel()) for x in args if isinstance(x, torch.Tensor)]
        if copies and self.watched.intersection(read):
            self.seen.append(function)
        return function(*args, **(kwargs or {}))
