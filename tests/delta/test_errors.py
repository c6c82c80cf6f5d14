"""Promise: bad input gets a ValueError that names the argument, what came and what was expected."""

import re

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, assert_identical, make, offsets, zeros

import fastweight
from fastweight.testing.accuracy import differentiable


def sized(tokens, width):
    return dict.fromkeys("qkv", zeros(1, tokens, 2, width))


BAD = [
    ({"q": None}, "q: expected a tensor [B, T, Hk, K], got NoneType"),
    ({"q": zeros(10, 2, 8)}, "q: expected shape [B, T, Hk, K], got [10, 2, 8]"),
    ({"q": zeros(1, 10, 2, 8, dtype=torch.int64)}, "torch.float64, got torch.int64"),
    ({"k": zeros(1, 10, 2, 9)}, "k: expected shape [B=1, T=10, Hk=2, K=8], got [1, 10, 2, 9]"),
    (
        {"k": zeros(1, 10, 2, 8, dtype=torch.half)},
        "k: expected dtype torch.bfloat16, got torch.float16",
    ),
    ({"k": zeros(1, 10, 2, 8, device="meta")}, f"k: expected device {DEVICE}, got meta"),
    ({"v": zeros(1, 4, 10, 6)}, "v: expected shape [B=1, T=10, Hv, V], got [1, 4, 10, 6]"),
    ({"v": zeros(1, 10, 3, 6)}, "v: expected a multiple of the 2 key heads, got 3 heads"),
    (
        {"v": zeros(1, 10, 4, 0)},
        "v: expected at least one head and one channel, got shape [1, 10, 4, 0]",
    ),
    (sized(10, 0), "q: expected at least one head and one channel, got shape [1, 10, 2, 0]"),
    (sized(2**30 + 1, 8), "q: expected at most 1073741824 tokens in all, got 1073741825"),
    (sized(10, 2**22), "v: expected Hv * max(K, V) of at most 8388607, got 8388608"),
    ({"g": zeros(1, 10, 4, 8)}, "g: expected shape [B=1, T=10, Hv=4], got [1, 10, 4, 8]"),
    ({"g": zeros(1, 10, 4, device="meta")}, f"g: expected device {DEVICE}, got meta"),
    ({"beta": None}, "beta: expected a tensor [B, T, Hv], got NoneType"),
    ({"beta": zeros(1, 10, 4, dtype=torch.bool)}, "got torch.bool"),
    ({"scale": torch.tensor(1.0)}, "scale: expected a number or None, got Tensor"),
    (
        {"state_v_first": True},
        "initial_state: expected shape [N=2, Hv=4, V=6, K=8], got [2, 4, 8, 6]",
    ),
    ({"cu_seqlens": None}, "initial_state: expected shape [N=1, Hv=4, K=8, V=6], got [2, 4, 8, 6]"),
    ({"cu_seqlens": [0, 4, 10]}, "cu_seqlens: expected a tensor [N+1], got list"),
    ({"cu_seqlens": offsets()}, "cu_seqlens: expected at least one offset, got none"),
    ({"cu_seqlens": offsets(0, 4, 10, dtype=torch.float32)}, "torch.int64, got torch.float32"),
    (
        {"cu_seqlens": offsets(0, 4, 10).to("meta")},
        f"cu_seqlens: expected device {DEVICE}, got meta",
    ),
    (
        {"cu_seqlens": offsets(1, 4, 10)},
        "cu_seqlens: expected offsets from 0 to at most T=10, got 1 to 10",
    ),
    ({"cu_seqlens": offsets(0, 4, 11)}, "offsets from 0 to at most T=10, got 0 to 11"),
    ({"cu_seqlens": offsets(0, 12, 10)}, "never decrease, got 10 after 12 at index 2"),
    ({"use_gate_in_kernel": True}, "A_log: expected a tensor [Hv], got NoneType"),
    ({"use_gate_in_kernel": True, "A_log": zeros(2)}, "A_log: expected shape [Hv=4], got [2]"),
    (
        {"use_gate_in_kernel": True, "A_log": zeros(4), "dt_bias": zeros(32)},
        "dt_bias: expected shape [Hv=4], got [32]",
    ),
    ({"A_log": zeros(4)}, "A_log: expected None unless use_gate_in_kernel=True, got a value"),
    ({"dt_bias": zeros(4)}, "dt_bias: expected None unless use_gate_in_kernel=True, got a value"),
    (
        {"allow_neg_eigval": True},
        "allow_neg_eigval: expected False unless use_beta_sigmoid_in_kernel",
    ),
]


def good():
    return make([4, 6], heads=(2, 4), dims=(8, 6))


@pytest.mark.parametrize(("change", "message"), BAD, ids=range(len(BAD)))
def test_bad_arguments(backend, monkeypatch, change, message):
    if ON_GPU:
        monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    arguments = good()
    with pytest.raises(ValueError, match=re.escape(message)):
        fastweight.chunk_gated_delta_rule(**arguments | change)
    assert_identical(differentiable(arguments), differentiable(good()))


def test_packing_needs_one_row():
    arguments = make([5, 5], packed=False) | {"cu_seqlens": offsets(0, 5, 10)}
    with pytest.raises(ValueError, match="packed inputs with batch size 1, got batch size 2"):
        fastweight.chunk_gated_delta_rule(**arguments)


def test_an_unknown_keyword():
    with pytest.raises(TypeError, match="head_first"):
        fastweight.chunk_gated_delta_rule(**good(), head_first=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": (257, 8)}, "at most 256, got 257"),
        ({"dtype": "fp64"}, "float32, got torch.float64"),
    ],
)
def test_a_forced_back_end_that_cannot_serve(triton_backend, options, message):
    with pytest.raises(ValueError, match=f"q: on the triton back end, .*{message}"):
        fastweight.chunk_gated_delta_rule(**make([3], **options))
