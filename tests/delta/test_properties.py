"""Seeded property tests over lengths, gates and options."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    ON_GPU,
    assert_accurate,
    assert_identical,
    assert_within_bounds,
    make,
    run,
)
from support.strategies import LENGTHS, SEEDS, quick

from fastweight import chunk_gated_delta_rule, use_backend
from fastweight.testing.accuracy import bound, evaluate_exactly, random_cotangents
from fastweight.testing.check import backend_for


@quick(40)
@given(
    LENGTHS,
    SEEDS,
    st.tuples(*[st.integers(1, 3)] * 2),
    st.tuples(*[st.integers(1, 20)] * 2),
    st.booleans(),
    st.booleans(),
)
def test_pytorch_equals_the_token_loop_in_fp64(lengths, seed, heads, dims, fused, v_first):
    heads = heads[0], heads[0] * heads[1]
    with use_backend("torch"):
        assert_accurate(
            make(lengths, heads, dims, "fp64", seed, fused=fused, state_v_first=v_first)
        )


def make_for(backend, lengths, seed, finest=True, **options):
    """Arguments that this back end serves itself: in bf16, or in the finest dtype that it takes."""
    dtype = "bf16" if not finest else "fp16" if backend == "hopper" else "fp32"
    arguments = make(lengths, dtype=dtype, seed=seed, **options)
    assert backend_for(chunk_gated_delta_rule, **arguments) == backend
    return arguments


@pytest.mark.emulated
@quick(30 if ON_GPU else 8)
@given(LENGTHS, SEEDS, st.sampled_from([0, 1, 30, 3000]), st.booleans())
def test_any_packing_and_gate_strength(backend, lengths, seed, strength, finest):
    arguments = make_for(backend, lengths, seed, finest)
    assert_accurate(arguments | {"g": arguments["g"] * strength})


def test_dg_of_one_undecayed_head(triton_backend):
    """It is nearly `sum(S ⊙ dS')`, which cancels here. So it is judged against that sum's terms."""
    arguments = make([128], seed=13409)
    cotangents = random_cotangents(arguments)
    results, exact = run(arguments), evaluate_exactly(arguments, cotangents)
    terms = (exact["final_state"] * cotangents["final_state"].cpu())[0, 0].norm()
    dg, exact_dg = results["dg"][0, :, 0].cpu(), exact["dg"][0, :, 0]
    assert exact_dg.square().mean().sqrt() < terms / 4
    assert (dg - exact_dg).square().mean().sqrt() < bound("o", torch.bfloat16) * terms
    for x in results, exact:
        x["dg"] = x["dg"][..., 1:]
    assert_within_bounds(results, exact, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.emulated
@quick(6)
@given(st.integers(0, 100), SEEDS)
def test_a_sequence_can_be_cut_anywhere(backend, cut, seed):
    arguments = make_for(backend, [100], seed, packed=False)

    def in_two_calls(initial_state, output_final_state, **tokens):
        outputs, state = [], initial_state
        for part in slice(cut), slice(cut, None):
            piece = {name: x[:, part].contiguous() for name, x in tokens.items()}
            o, state = chunk_gated_delta_rule(**piece, initial_state=state, output_final_state=True)
            outputs.append(o)
        return torch.cat(outputs, 1), state

    if backend == "hopper":
        exact = evaluate_exactly(arguments, random_cotangents(arguments))
        assert_within_bounds(run(arguments, in_two_calls), exact, torch.float16)
    else:
        pieces, whole = run(arguments, in_two_calls), run(arguments)
        torch.testing.assert_close(pieces, whole, atol=1e-4, rtol=1e-4)


@pytest.mark.emulated
@quick(6)
@given(st.integers(1, 99), SEEDS)
def test_outputs_do_not_depend_on_later_tokens(backend, cut, seed):
    arguments, other = (make_for(backend, [100], s) for s in (seed, seed + 1))
    before = chunk_gated_delta_rule(**arguments)[0][:, :cut]
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, cut:] = other[name][:, cut:]
    after, atol = chunk_gated_delta_rule(**arguments)[0][:, :cut], 1e-6
    if backend == "hopper":  # the last place of fp16, as a chunk's rows share a scale
        atol = 2**-10 * float(before.abs().max())
    torch.testing.assert_close(after, before, atol=atol, rtol=0)


def test_repeated_runs_are_identical(backend):
    arguments = make([70, 3], fused=True, state_v_first=True)
    assert_identical(run(arguments), run(arguments))
