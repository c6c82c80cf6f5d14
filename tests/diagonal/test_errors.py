"""Promise for the diagonal family: bad input gets a ValueError that says what is wrong."""

import re

import pytest
import torch
from support.diagonal import each_model, make, operator_for
from support.helpers import DEVICE, ON_GPU, offsets, zeros

import fastweight
from fastweight.testing.accuracy import with_paired_states

BAD = [
    ("gla", {"q": None}, "q: expected a tensor [B, T, H, K], got NoneType"),
    ("rwkv6", {"r": zeros(10, 2, 8)}, "r: expected shape [B, T, H, K], got [10, 2, 8]"),
    (
        "gla",
        {"k": zeros(1, 10, 1, 8)},
        "k: expected shape [B=1, T=10, H=2, K=8], got [1, 10, 1, 8]",
    ),
    ("gla", {"v": zeros(1, 10, 2, 6, dtype=torch.half)}, "v: expected dtype torch.bfloat16, got"),
    ("gla", {"v": zeros(1, 10, 2, 0)}, "v: expected at least one head and one channel"),
    ("gla", {"v": zeros(1, 10, 2, 2**22)}, "v: expected heads times channels of at most 8388607"),
    (
        "gla",
        dict.fromkeys("qkv", zeros(1, 2**30 + 1, 2, 8)),
        "q: expected at most 1073741824 tokens",
    ),
    ("gla", {"g": zeros(1, 10, 2)}, "g: expected shape [B=1, T=10, H=2, K=8], got [1, 10, 2]"),
    ("gla", {"g": None, "reverse": False}, "g: expected a tensor [B, T, H, K], got NoneType"),
    ("gla", {"gk": zeros(1, 10, 2, 8), "reverse": False}, "gk: expected None when g is given"),
    ("gla", {"state_v_first": True}, "initial_state: expected shape [N=2, H=2, V=6, K=8], got"),
    ("gla", {"scale": "1"}, "scale: expected a number or None, got str"),
    ("rwkv6", {"w": zeros(1, 10, 2, 8, device="meta")}, f"w: expected device {DEVICE}, got meta"),
    ("rwkv6", {"u": zeros(16)}, "u: expected shape [H=2, K=8], got [16]"),
    ("rwkv6", {"u": None}, "u: expected a tensor [H, K], got NoneType"),
    ("rwkv6", {"cu_seqlens": offsets(0, 4, 11)}, "cu_seqlens: expected offsets from 0 to at most"),
    ("gsa", {"cu_seqlens": offsets(0, 12, 10)}, "never decrease, got 10 after 12 at index 2"),
    ("gsa", {"k": zeros(1, 10, 3, 8)}, "q: expected a multiple of the 3 heads of k, got 2 heads"),
    (
        "gsa",
        {"s": zeros(1, 10, 2, 64)},
        "s: expected shape [B=1, T=10, H=1, M], got [1, 10, 2, 64]",
    ),
    ("gsa", {"g": zeros(1, 10, 1, 8)}, "g: expected shape [B=1, T=10, H=1, M=64], got"),
    ("gsa", {"initial_state": zeros(2, 1, 8, 64)}, "expected a pair (Sk, Sv) or None, got Tensor"),
    ("gsa", {"initial_state": [None]}, "initial_state: expected a pair (Sk, Sv) or None, got 1"),
    ("gsa", {"initial_state": (None, zeros(2, 1, 8, 64))}, "initial_state[1]: expected shape [N=2"),
    ("gsa", {"checkpoint_level": 3}, "checkpoint_level: expected 0, 1 or 2, got 3"),
]


@pytest.mark.parametrize(("model", "change", "message"), BAD, ids=range(len(BAD)))
def test_bad_arguments(backend, monkeypatch, model, change, message):
    if ON_GPU:
        monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    arguments = with_paired_states(make(model, [4, 6], (8, 6))) | change
    with pytest.raises(ValueError, match=re.escape(message)):
        operator_for(arguments)(**arguments)


@each_model
def test_an_unknown_keyword(model):
    arguments = with_paired_states(make(model))
    with pytest.raises(TypeError, match="head_first"):
        operator_for(arguments)(**arguments, head_first=False)


def test_a_forced_back_end_that_cannot_serve(triton_backend):
    with pytest.raises(ValueError, match="at most 256, got 257"):
        fastweight.chunk_gla(**make("gla", [3], (257, 8)))
    with pytest.raises(ValueError, match=r"s: expected at most 256 slots .*, got 257"):
        fastweight.chunk_gsa(**with_paired_states(make("gsa", [3], slots=257)))
