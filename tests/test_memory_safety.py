"""Promise: it touches only its own memory."""

import pytest
import torch
from guards import Guarded
from helpers import DEVICE, assert_accurate, assert_identical, assert_within_bounds, make, run

from fastweight.bench.accuracy import differentiable, evaluate_exactly, random_cotangents
from fastweight.engines.delta import operator
from fastweight.engines.delta.problem import Gradients, Problem


def run_guarded(backend, arguments):
    """Past the checks, as unchecked offsets are on a GPU."""
    guarded = Guarded()
    inputs = {name: guarded.guard(x).copy_(x) for name, x in differentiable(arguments).items()}
    cotangents = [guarded.guard(x).copy_(x) for x in random_cotangents(arguments).values()]
    fused = "A_log" in arguments
    problem = Problem(
        **inputs,
        cu_seqlens=arguments["cu_seqlens"],
        normalize=fused,
        beta_ceiling=1 if fused else None,
        state_v_first=arguments.get("state_v_first", False),
    )
    module = operator._module(operator._choose(backend, problem.q, problem.v, fused))
    with guarded:
        o, state = module.forward(problem, True)
        gradients = module.backward(problem, *cotangents)
    guarded.assert_margins_untouched()
    assert_identical(inputs, differentiable(arguments))
    named = zip(Gradients._fields, gradients, strict=True)
    return {"o": o, "final_state": state} | {f"d{n}": x for n, x in named if x is not None}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fused": True, "state_v_first": True},
        {"dims": (100, 100)},
        {"dims": (96, 192)},
        {"dims": (100, 48), "dtype": "fp32"},
    ],
    ids=str,
)
@pytest.mark.emulated
def test_nan_around_every_buffer(backend, options):
    arguments = make([0, 5, 67, 0], **options)
    exact = evaluate_exactly(arguments, random_cotangents(arguments))
    assert_within_bounds(run_guarded(backend, arguments), exact, arguments["v"].dtype)


@pytest.mark.parametrize(
    "offsets",
    [
        [0, 70, 140, 5000],
        [-500, -3, 20, 130],
        [130, 70, 3, 0],
        [0, 120, 10, 130],
        [0, 2**40, -(2**40), 7],
    ],
    ids=str,
)
def test_bad_offsets_stay_in_bounds(backend, offsets):
    arguments = make([60, 60, 10]) | {"cu_seqlens": torch.tensor(offsets, device=DEVICE)}
    assert run_guarded(backend, arguments)["o"].shape == arguments["v"].shape


@pytest.mark.emulated
def test_a_nan_sequence_does_not_reach_its_neighbours(backend):
    arguments = make([5, 70, 9])
    clean = assert_accurate(arguments)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, 5:75] = torch.nan
    arguments["initial_state"][1] = torch.nan

    def neighbours(results):
        tokens = [*range(5), *range(75, 84)]
        return {n: x[::2] if n.endswith("state") else x[:, tokens] for n, x in results.items()}

    assert_identical(neighbours(run(arguments)), neighbours(clean))
