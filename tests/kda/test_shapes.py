"""Promises: any shape; batch invariance; clear errors."""

import pytest
import torch
from support.helpers import DEVICE, assert_accurate, assert_identical, part_of, run
from support.kda import make

from fastweight import batch_invariant, chunk_kda, fused_recurrent_kda
from fastweight.testing.accuracy import random_cotangents


@pytest.mark.parametrize(
    "length",
    [0, 1, 17, 33, *(pytest.param(n, marks=pytest.mark.slow) for n in [*range(2, 17), 63, 64, 65])],
)
@pytest.mark.parametrize("states", [False, True])
def test_short_dense_batches(backend, length, states):
    arguments = make([length] * 2, (1, 1), packed=False)
    arguments["g"] -= 0.1
    assert_accurate(
        arguments | ({} if states else {"initial_state": None, "output_final_state": False})
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dims", "dtype"),
    [
        *[((1, 3), (100, 48), "bf16"), ((2, 2), (48, 100), "fp16"), ((1, 4), (96, 192), "bf16")],
        *[((1, 1), (256, 512), "bf16"), ((2, 4), (8, 1), "bf16"), ((1, 2), (128, 128), "bf16")],
        *[((1, 2), (100, 48), "fp32"), ((1, 1), (256, 40), "fp32")],
    ],
    ids=str,
)
def test_head_shapes(backend, heads, dims, dtype):
    assert_accurate(make([3, 67], heads, dims, dtype, fused=True, state_v_first=heads[0] == 1))


def test_keys_too_long_for_the_kernels_go_to_pytorch():
    assert_accurate(make([40], dims=(300, 16)))


def test_only_empty_sequences(backend):
    assert_accurate(make([0, 0], fused=True))


def test_batch_invariance(backend):
    lengths = 70, 1, 33
    arguments = make(lengths, hard_share=0.02)
    cotangents = random_cotangents(arguments)

    with batch_invariant():
        together = run(arguments)
        for n in range(3):
            own = arguments | part_of(arguments, lengths, n) | {"cu_seqlens": None}
            alone = run(own, cotangents=part_of(cotangents, lengths, n))
            assert_identical(alone, part_of(together, lengths, n))


def test_the_recurrent_form_takes_long_sequences_and_gradients_by_chunks(backend):
    long, short = make([70]), make([3])
    assert_identical(run(long, operator=fused_recurrent_kda), run(long))
    assert torch.equal(run(short, operator=fused_recurrent_kda)["dg"], run(short)["dg"])


BAD = [
    (r"g: expected shape \[B=1, T=5, Hv=2, K=64\]", {"g": torch.zeros(1, 5, 2, device=DEVICE)}),
    (r"dt_bias: expected shape \[Hv \* K=128\]", {"dt_bias": torch.zeros(2, device=DEVICE)}),
    (r"beta: expected shape \[B=1, T=5, Hv=2\]", {"beta": torch.ones(1, 5, 2, 64, device=DEVICE)}),
    *[
        ("lower_bound: expected a negative number or None", {"lower_bound": x})
        for x in (0.0, 5, -torch.inf, torch.nan, "-5")
    ],
    (
        "lower_bound: expected None unless use_gate_in_kernel=True",
        {"lower_bound": -5.0, "use_gate_in_kernel": False, "A_log": None, "dt_bias": None},
    ),
]


@pytest.mark.parametrize(("message", "changes"), BAD)
def test_bad_arguments(message, changes):
    with pytest.raises(ValueError, match=message):
        chunk_kda(**make([5], dims=(64, 64), fused=True) | changes)
