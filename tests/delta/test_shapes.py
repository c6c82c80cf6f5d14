"""Promise: any shape."""

import pytest
import torch
from support.helpers import (
    DEVICE,
    assert_accurate,
    assert_identical,
    assert_within_bounds,
    make,
    run,
    small_dims,
)

import fastweight
from fastweight.testing.accuracy import random_cotangents


@pytest.mark.parametrize("length", [*range(18), 63, 64, 65])
def test_short_dense_batches(backend, length):
    assert_accurate(make([length] * 2, dims=small_dims(backend), packed=False))


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        *[
            (dims, "bf16")
            for dims in [(48, 48), (100, 100), (96, 192), (256, 512), (8, 1), (17, 129)]
        ],
        *[(dims, "fp16") for dims in [(48, 100), (256, 64)]],
        *[(dims, "fp32") for dims in [(100, 48), (128, 128), (256, 40)]],
    ],
    ids=str,
)
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.slow
def test_head_sizes(backend, dims, dtype, v_first):
    heads = (1, 1) if v_first else (1, 2)
    assert_accurate(make([3, 67], heads, dims, dtype, fused=v_first, state_v_first=v_first))


@pytest.mark.parametrize("ratio", [1, 2, 3, 4])
def test_head_ratios(backend, ratio):
    assert_accurate(make([67], heads=(2, 2 * ratio)))


def test_keys_too_long_for_the_kernels_go_to_pytorch():
    assert_accurate(make([70], dims=(300, 16)))


@pytest.mark.emulated
def test_empty_sequences_pass_states_and_gradients_through(backend):
    arguments = make([0, 64, 0, 6])
    assert arguments["cu_seqlens"].tolist() == [0, 0, 64, 64, 70]
    results = assert_accurate(arguments)
    assert torch.equal(results["final_state"][::2], arguments["initial_state"][::2])
    assert torch.equal(
        results["dinitial_state"][::2], random_cotangents(arguments)["final_state"][::2]
    )


@pytest.mark.emulated
def test_only_empty_sequences(backend):
    assert_accurate(make([0, 0], fused=True, state_v_first=True))


@pytest.mark.emulated
def test_no_sequences(backend):
    packed = make([])
    dense = {
        name: x[:0] if isinstance(x, torch.Tensor) else x
        for name, x in make([5], packed=False).items()
    }
    for arguments in packed, dense:
        results = run(arguments)
        assert results["o"].shape == arguments["v"].shape
        assert results["final_state"].shape == (0, 2, 128, 128)


def test_a_dense_batch_larger_than_one_cpu_step(backend):
    assert_accurate(make([3] * 9, packed=False))


def test_lengths_on_the_host_change_nothing(backend):
    arguments = make([70, 3])
    assert_identical(
        run(arguments | {"cu_seqlens_cpu": arguments["cu_seqlens"].cpu()}), run(arguments)
    )


def test_one_token_at_a_time_equals_one_call(backend):
    arguments = make([6], dtype="fp32", packed=False)
    o, final = fastweight.chunk_gated_delta_rule(**arguments)
    state = arguments["initial_state"]
    for t in range(6):
        token = (arguments[name][:, t : t + 1] for name in ("q", "k", "v", "g", "beta"))
        o_t, state = fastweight.chunk_gated_delta_rule(*token, None, state, True)
        torch.testing.assert_close(o_t, o[:, t : t + 1])
    torch.testing.assert_close(state, final)


@pytest.mark.gpu
def test_2048_sequences_of_32_heads(backend):
    lengths = [n % 4 for n in range(2047)] + [130]
    if backend != "hopper":
        assert_accurate(make(lengths, heads=(16, 32), dims=(32, 32)), reference_device=DEVICE)
        return
    arguments = make(lengths, heads=(16, 32))  # the token loop would keep 25 GB of states
    results = run(arguments)
    with fastweight.use_backend("triton"):
        assert_within_bounds(results, run(arguments), torch.bfloat16)
