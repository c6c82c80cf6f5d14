"""Sizes that need a GPU: no overflow, and the same bits from every kernel on a large grid."""

import pytest
import torch
from support.helpers import (
    assert_accurate,
    assert_close_to_fp64_chunks,
    assert_identical,
    assert_within_bounds,
    chunked_rule,
    make,
    run,
)

from fastweight import chunk_gated_delta_rule
from fastweight.testing.accuracy import evaluate, evaluate_exactly, random_cotangents

pytestmark = pytest.mark.gpu


@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("kda", [False, True])
def test_offsets_past_32_bits(backend, monkeypatch, kda):
    if kda and backend == "torch":
        pytest.skip("its gates would fill the GPU")
    if backend == "hopper":  # which would split the single row in time
        monkeypatch.setenv("FASTWEIGHT_BATCH_INVARIANT", "1")
    row = make([17477], heads=(16, 64), packed=False, channel_gate=kda)
    row["g"] = row["g"].bfloat16() if kda else row["g"]
    cotangents = random_cotangents(row)
    alone = evaluate(chunked_rule, row, cotangents)

    def batched(tensors):
        """The row comes last, after 15 of zeros."""
        padding = {
            n: x.new_zeros(1, *x.shape[1:]) for n, x in tensors.items() if torch.is_tensor(x)
        }
        return tensors | {n: torch.cat([x] * 15 + [tensors[n]]) for n, x in padding.items()}

    batch = batched(row)
    assert batch["v"].numel() > 2**31
    last = {
        n: x[-1:].clone() for n, x in evaluate(chunked_rule, batch, batched(cotangents)).items()
    }
    del batch
    torch.cuda.empty_cache()
    if backend != "torch":
        assert_identical(last, alone)
    else:  # cuBLAS picks its kernels by the batch size
        assert_within_bounds(last, {n: x.double() for n, x in alone.items()}, torch.bfloat16, 0.1)


LARGE_GRIDS = {
    "wide scan": {"lengths": [700, 37, 1, 1310] * 2, "heads": (16, 32)},
    "relayed": {"lengths": [700, 0, 37, 1, 1310, 500, 64] * 3, "heads": (16, 32), "states": False},
    "split scan": {"lengths": [8191], "heads": (2, 8)},
    "split, 32 heads": {"lengths": [12000, 37], "heads": (32, 32), "fused": True},
    "fused": {"lengths": [700, 37, 1, 1310] * 2, "heads": (16, 32), "fused": True},
    "odd group": {"lengths": [1500, 37], "heads": (8, 24), "dtype": "fp16", "fused": True},
    "fp16": {"lengths": [1500, 37], "heads": (8, 24), "dtype": "fp16", "state_v_first": True},
    "64": {"lengths": [700, 37, 1, 1310], "heads": (16, 32), "dims": (64, 64)},
    "96/192": {"lengths": [700, 37, 1, 1310], "heads": (16, 16), "dims": (96, 192)},
    "100": {"lengths": [700, 37, 1, 1310], "heads": (16, 32), "dims": (100, 100)},
    "256/512": {"lengths": [700, 37, 1, 1310], "heads": (8, 16), "dims": (256, 512)},
    "fp32": {"lengths": [700, 37, 1, 300], "heads": (16, 32), "dims": (128, 128), "dtype": "fp32"},
}


@pytest.mark.parametrize("grid", LARGE_GRIDS)
@pytest.mark.parametrize("kda", [False, True])
def test_a_large_grid_is_right_30_times_bit_for_bit(kernel_backend, grid, kda):
    arguments = make(**LARGE_GRIDS[grid], channel_gate=kda, hard_share=0.02 * kda)
    first = run(arguments)
    for _ in range(29):
        assert_identical(run(arguments), first)
    assert_close_to_fp64_chunks(arguments, first)


def test_offsets_are_checked_on_request(backend, monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    arguments = make()
    assert_accurate(arguments)
    arguments["cu_seqlens"][-1] += 1
    with pytest.raises(
        ValueError, match="cu_seqlens: expected offsets from 0 to at most T=137, got 0 to 138"
    ):
        chunk_gated_delta_rule(**arguments)


@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_more_programs_than_descriptors_can_be_addressed_for(kernel_backend):
    one = make([1], packed=False) | {"initial_state": None, "output_final_state": False}
    many = {n: x.expand(2**17, *x.shape[1:]) if torch.is_tensor(x) else x for n, x in one.items()}
    o, _ = chunk_gated_delta_rule(**many)
    assert torch.equal(o[:1], o[-1:])
    assert_within_bounds({"o": o[-1:]}, evaluate_exactly(one, None), torch.bfloat16)
