"""Promises that take tens of thousands of tokens. The back ends share one run of the token loop."""

import pytest
import torch
from support import diagonal
from support.helpers import (
    FAST_BACKENDS,
    assert_close_to_fp64_chunks,
    assert_within_bounds,
    make,
    run,
)
from support.pieces import exact_in_pieces

from fastweight import reference, use_backend
from fastweight.testing.accuracy import evaluate_exactly, random_cotangents


def assert_accurate_in_both_precisions(arguments):
    """q, k and v are bf16, so their fp32 copies have the same exact results."""
    cotangents = random_cotangents(arguments)
    exact = exact_in_pieces(arguments, cotangents, reference.gated_delta_rule)
    for backend in FAST_BACKENDS:
        for dtype in torch.bfloat16, torch.float32:
            with use_backend(backend):
                cast = {name: arguments[name].to(dtype) for name in "qkv"}
                assert_within_bounds(run(arguments | cast, cotangents=cotangents), exact, dtype)


@pytest.mark.parametrize("model", ["gated_delta_rule", "rwkv6", "gsa"])
def test_the_loop_in_pieces_equals_the_whole(model):
    arguments = make([23]) if model == "gated_delta_rule" else diagonal.make(model, [23])
    call = arguments, random_cotangents(arguments), getattr(reference, model)
    assert_within_bounds(exact_in_pieces(*call, size=5), evaluate_exactly(*call), torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("kda", [False, True])
def test_65537_tokens(kda):
    assert_accurate_in_both_precisions(make([65537], dims=(32, 32), channel_gate=kda))


@pytest.mark.slow
@pytest.mark.parametrize("beta", [1.0, 1e-3])
def test_no_decay_for_32k_tokens(beta):
    arguments = make([32768], dims=(32, 32))
    arguments |= {"g": arguments["g"] * 0, "beta": arguments["beta"] * beta}
    assert_accurate_in_both_precisions(arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "decay", "beta"), [(65537, 1, 1.0), (32768, 0, 1.0), (32768, 0, 1e-3)]
)
def test_at_the_head_size_of_the_hopper_kernels(hopper_backend, tokens, decay, beta):
    arguments = make([tokens])
    arguments |= {"g": arguments["g"] * decay, "beta": arguments["beta"] * beta}
    assert_close_to_fp64_chunks(arguments, run(arguments))
