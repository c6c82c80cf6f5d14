"""Dispatch modes that show a stray read or write, and a needless copy."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastweight.runtime import backends, chunks, plan
from fastweight.runtime.settings import BACKEND
from fastweight.testing.accuracy import differentiable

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
        wanted = fresh and result.is_floating_point() and not result.is_meta
        return self.guard(result) if wanted else result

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


@contextmanager
def inside_plans(mode):
    """A dispatch mode sees an operator as one call, so it is entered below that."""
    original, depth = plan.Replay.__call__, []

    def replay(self, tensors):
        device = tensors[0].device
        self._allocate = lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device=device)
        with nullcontext() if depth else mode:
            depth.append(self)
            try:
                return original(self, tensors)
            finally:
                depth.pop()

    with mock.patch.object(plan.Replay, "__call__", replay):
        yield mode


@contextmanager
def unchecked_values():
    """As on a GPU."""
    plan.forget_plans()
    with mock.patch.object(backends, "checks_values", return_value=False):
        yield
    plan.forget_plans()


@contextmanager
def as_on_a_device():
    """The PyTorch back ends then leave lengths and slots unread, and take the paths for that."""

    def visits(batch, tokens, offsets, chunk, lanes):
        if offsets is None:
            return chunks.plan_visits(batch, tokens, None, chunk, lanes)
        return chunks.gathered_visits(tokens, offsets, chunk)

    with (
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        mock.patch("fastweight.engines.delta.torch_backend.plan_visits", visits),
    ):
        yield


def run_guarded(run, arguments, cotangents):
    """`run(arguments, cotangents=...)` past the checks of values, with NaN around every buffer."""
    guarded = Guarded()
    inputs = {name: guarded.guard(x).copy_(x) for name, x in differentiable(arguments).items()}
    cotangents = {name: guarded.guard(x).copy_(x) for name, x in cotangents.items()}
    with unchecked_values(), inside_plans(guarded):
        results = run(arguments | inputs, cotangents=cotangents)
    # PyTorch may allocate nothing but zeros, and the results of arithmetic.
    if BACKEND.get() != "torch":
        assert len(guarded.blocks) > len(inputs) + len(cotangents)
    guarded.assert_margins_untouched()
    torch.testing.assert_close(inputs, differentiable(arguments), rtol=0, atol=0, equal_nan=True)
    return results
