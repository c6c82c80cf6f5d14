"""Sizes that need a GPU: no overflow, and the same bits from every kernel on a large grid."""

import pytest
import torch
from support.diagonal import assert_close_to_fp64_chunks, gate_of, make, run
from support.helpers import assert_identical

import fastweight
from fastweight.testing.accuracy import random_cotangents

pytestmark = pytest.mark.gpu


@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("model", "sizes"), [("rwkv6", {}), ("gsa", {"slots": 16})])
def test_offsets_past_32_bits(kernel_backend, model, sizes):
    row = make(model, [17477], (64, 128), heads=64, group=1, packed=False, **sizes)
    cotangents = random_cotangents(row)

    def batched(tensors):
        """The row comes last, after 15 of zeros."""
        rows = {n: x for n, x in tensors.items() if torch.is_tensor(x) and n != "u"}
        return tensors | {n: torch.cat([torch.zeros_like(x)] * 15 + [x]) for n, x in rows.items()}

    batch = batched(row)
    assert batch["v"].numel() > 2**31
    with fastweight.batch_invariant():  # or the single row is split in time
        last = {n: x[-1:].clone() for n, x in run(batch, None, batched(cotangents)).items()}
        alone = {n: x[-1:] for n, x in run(row).items()}
    del batch
    torch.cuda.empty_cache()
    if model == "rwkv6":  # du is summed over a longer axis
        torch.testing.assert_close(last.pop("du"), alone.pop("du"))
    assert_identical(last, alone)


LARGE_GRIDS = {
    "rwkv6": ("rwkv6", {"heads": 32}),
    "rwkv6, fused": ("rwkv6", {"lengths": [300] * 128, "packed": False}),
    "rwkv6, split": ("rwkv6", {"lengths": [8191]}),
    "rwkv6, walked": ("rwkv6", {"lengths": [1, 3, 0, 8] * 20, "heads": 32}),
    "rwkv6, 100": ("rwkv6", {"dims": (100, 100), "lengths": [700, 37, 1, 300] * 8}),
    "gla": ("gla", {"dims": (256, 512)}),
    "gla, 96/192": ("gla", {"dims": (96, 192), "lengths": [700, 37, 1, 300] * 8}),
    "gla, fp16": ("gla", {"dtype": "fp16", "lengths": [700, 37, 1, 300] * 8}),
    "gla, fp32": ("gla", {"dtype": "fp32", "lengths": [700, 37, 1, 300] * 8}),
    "gsa": ("gsa", {"dims": (512, 512), "heads": 2, "group": 1}),
    "gsa, grouped": ("gsa", {"lengths": [700, 37, 1, 300] * 8}),
    "gsa, split": ("gsa", {"lengths": [8191]}),
}


@pytest.mark.parametrize("grid", LARGE_GRIDS)
def test_a_large_grid_is_right_30_times_bit_for_bit(kernel_backend, grid):
    model, fields = LARGE_GRIDS[grid]
    arguments = make(model, **{"lengths": [700, 37, 1, 1310] * 2} | fields) | {"reverse": False}
    gate_of(arguments)[:, ::200] *= 1000  # so that some chunks decay hard
    first = run(arguments)
    for _ in range(29):
        assert_identical(run(arguments), first)
    assert_close_to_fp64_chunks(arguments, first)
