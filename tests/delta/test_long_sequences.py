"""Promises that take tens of thousands of tokens. The back ends share one run of the token loop."""

from itertools import product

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


def exact_together(calls):
    """The exact results of calls of one sequence each, as the rows of one run of the token loop."""
    gates = torch.broadcast_tensors(*(x["g"].view(*x["beta"].shape, -1) for x in calls))
    names = "q", "k", "v", "beta", "initial_state"
    batch = {name: torch.cat([x[name] for x in calls]) for name in names}
    batch |= {"g": torch.cat(gates), "output_final_state": True}
    cotangents = {n: torch.cat([x] * len(calls)) for n, x in random_cotangents(calls[0]).items()}
    exact = exact_in_pieces(batch, cotangents, reference.gated_delta_rule)
    for n, call in enumerate(calls):
        own = {name: x[n, None] for name, x in exact.items()}
        yield own if call["g"].ndim == 4 else own | {"dg": own["dg"].sum(3)}


def assert_accurate_in_both_precisions(*calls):
    """q, k and v are bf16, so their fp32 copies have the same exact results."""
    for arguments, exact in zip(calls, exact_together(calls), strict=True):
        for backend, dtype in product(FAST_BACKENDS, (torch.bfloat16, torch.float32)):
            with use_backend(backend):
                cast = {name: arguments[name].to(dtype) for name in "qkv"}
                results = run(arguments | cast, cotangents=random_cotangents(arguments))
            assert_within_bounds(results, exact, dtype)


@pytest.mark.parametrize("model", ["gated_delta_rule", "rwkv6", "gsa"])
def test_the_loop_in_pieces_equals_the_whole(model):
    arguments = make([23]) if model == "gated_delta_rule" else diagonal.make(model, [23])
    call = arguments, random_cotangents(arguments), getattr(reference, model)
    assert_within_bounds(exact_in_pieces(*call, size=5), evaluate_exactly(*call), torch.float64)


@pytest.mark.slow
def test_65537_tokens():
    calls = [make([65537], dims=(32, 32), channel_gate=kda) for kda in (False, True)]
    assert_accurate_in_both_precisions(*calls)


@pytest.mark.slow
def test_no_decay_for_32k_tokens():
    arguments = make([32768], dims=(32, 32))
    arguments["g"] *= 0
    assert_accurate_in_both_precisions(arguments, arguments | {"beta": arguments["beta"] * 1e-3})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "decay", "beta"),
    [(65537, 1, 1.0), (32768, 0, 1.0), (32768, 0, 1e-3), (32768, 1e-3, 1e-3)],
)
@pytest.mark.parametrize("channel_gate", [False, True], ids=["gdn", "kda"])
def test_at_the_head_size_of_the_hopper_kernels(hopper_backend, tokens, decay, beta, channel_gate):
    arguments = make([tokens], channel_gate=channel_gate)
    arguments |= {"g": arguments["g"] * decay, "beta": arguments["beta"] * beta}
    assert_close_to_fp64_chunks(arguments, run(arguments))
