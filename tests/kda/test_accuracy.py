"""Promises: accurate; finite and right for any gate; right on correlated keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import helpers
from support.helpers import (
    DEVICE,
    assert_accurate,
    assert_identical,
    assert_within_bounds,
    offsets,
    run,
)
from support.kda import assert_accurate_where_dA_log_vanishes, make
from support.strategies import LENGTHS, SEEDS, quick

from fastweight import chunk_kda, use_backend
from fastweight.testing.accuracy import evaluate, evaluate_exactly, random_cotangents

each_dtype = pytest.mark.parametrize(
    "dtype", ["bf16", pytest.param("fp16", marks=pytest.mark.slow), "fp32"]
)
FUSED = {"fused": True, "state_v_first": True}


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize(
    "options", [{}, FUSED, FUSED | {"lower_bound": -5.0}], ids=["given", "softplus", "bounded"]
)
def test_outputs_and_gradients(backend, dtype, options):
    assert_accurate(make((0, 67, 0, 6), dtype=dtype, **options))


@quick(40)
@given(
    LENGTHS,
    SEEDS,
    st.tuples(*[st.integers(1, 3)] * 2),
    st.tuples(*[st.integers(1, 20)] * 2),
    st.sampled_from([{}, FUSED, {"fused": True, "lower_bound": -2.0}]),
    st.sampled_from([0, 0.1]),
)
def test_pytorch_equals_the_token_loop_in_fp64(lengths, seed, heads, dims, options, hard):
    heads = heads[0], heads[0] * heads[1]
    with use_backend("torch"):
        assert_accurate(make(lengths, heads, dims, "fp64", seed, hard_share=hard, **options))


@pytest.mark.slow
@quick(8)
@given(LENGTHS, SEEDS, st.sampled_from([0, 1, 30, 3000]), st.sampled_from(["bf16", "fp32"]))
def test_any_packing_and_gate_strength(backend, lengths, seed, strength, dtype):
    arguments = make(lengths, dtype=dtype, seed=seed)
    assert_accurate(arguments | {"g": arguments["g"] * strength})


def _at(value, *tokens):
    return lambda g: g.index_fill_(1, torch.tensor(tokens, device=DEVICE), value)


GATES = {
    "minus 2 for 60": (60, lambda g: g.fill_(-2)),
    "minus 2 for 65": (65, lambda g: g.fill_(-2)),
    "minus 5": (65, lambda g: g.fill_(-5)),
    "minus 20": (40, lambda g: g.fill_(-20)),
    "all resets": (40, lambda g: g.fill_(-torch.inf)),
    "minus 200 on a boundary": (40, _at(-200, 16)),
    "minus 90 then mild": (70, lambda g: g[:, :40].copy_(-90 * torch.rand_like(g[:, :40]))),
    "some resets": (70, _at(-torch.inf, 5, 31, 63, 64)),
    "channels far apart": (70, lambda g: g[..., ::2].copy_(-90 * torch.rand_like(g[..., ::2]))),
    "resets of single channels": (
        70,
        lambda g: g.masked_fill_(torch.rand_like(g) < 0.05, -torch.inf),
    ),
}


@each_dtype
@pytest.mark.parametrize("gates", GATES)
def test_any_gate(backend, dtype, gates):
    torch.manual_seed(0)
    length, change = GATES[gates]
    arguments = make([length], dtype=dtype)
    change(arguments["g"])
    assert_accurate(arguments)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("shift", [-12.0, 0.0, 100.0])
def test_raw_gates_of_a_fresh_layer(backend, dtype, bound, shift):
    arguments = make([40], dtype=dtype, lower_bound=bound, **FUSED)
    arguments["A_log"].copy_(torch.tensor([16.0, 1.0]).log())
    arguments["dt_bias"].mul_(1.3).sub_(4.6)
    arguments["g"][:, ::3] += shift
    assert_accurate(arguments)


@pytest.mark.slow
def test_no_decay_and_weak_decay_for_32k_tokens():
    arguments = make([32768], dims=(8, 4), dtype="fp32")
    arguments["g"][:, :, 1] = -1e-6
    arguments["beta"] /= 1000
    exact = evaluate_exactly(arguments, None)
    assert_within_bounds(evaluate(chunk_kda, arguments, None), exact, torch.float32)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_reset_leaves_no_trace(backend, dtype):
    """Patched models keep packed samples apart by it."""
    arguments = make([40], dtype=dtype)
    arguments["g"][:, 21] = -torch.inf
    louder = {"initial_state": arguments["initial_state"] * 1e6, "v": arguments["v"].clone()}
    louder["v"][:, :21] *= 1e6
    results, others = (evaluate(chunk_kda, x, None) for x in (arguments, arguments | louder))
    assert torch.equal(others["final_state"], results["final_state"])
    assert torch.equal(others["o"][:, 21:], results["o"][:, 21:])


def test_a_nan_gate_is_not_hidden(backend):
    arguments = make([9])
    arguments["g"][0, 3, 1, 5] = torch.nan
    o, _ = chunk_kda(**arguments)
    assert o[0, 3:, 1].isnan().all()
    assert o[0, :, 0].isfinite().all()


@each_dtype
def test_beta_of_zero_one_and_two(backend, dtype):
    arguments = make([70], dtype=dtype)
    assert_accurate(arguments | {"beta": (2 * arguments["beta"]).round()})


def test_one_key_repeated_with_a_small_beta(backend):
    """Its gradient then comes from the kept pairs."""
    assert_accurate(repeated_key("bf16", 0.2), slack=4)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_raw_gates_in_bf16(backend, bound):
    arguments = make([70], (1, 3), lower_bound=bound, **FUSED)
    assert_accurate(arguments | {"g": arguments["g"].bfloat16()})


def test_a_gradient_of_A_log_that_vanishes_by_chance(portable_backend):
    arguments = make([8, 8], (1, 3), (32, 16), **FUSED) | {"cu_seqlens": offsets(0, 5, 8)}
    assert_accurate_where_dA_log_vanishes(arguments, run(arguments))


def test_negative_eigenvalues_without_dt_bias(backend):
    assert_accurate(make([70], **FUSED) | {"allow_neg_eigval": True, "dt_bias": None})


def repeated_key(dtype, beta):
    arguments = make([192], dtype=dtype)
    arguments["k"][:] = arguments["k"][:, :1].clone()
    return arguments | {"g": arguments["g"] * 0, "beta": torch.full_like(arguments["beta"], beta)}


@each_dtype
def test_one_key_repeated(backend, dtype):
    assert_accurate(repeated_key(dtype, 0.99), slack=4)


@pytest.mark.slow
@each_dtype
def test_one_key_reflected_stays_finite(backend, dtype):
    assert all(x.isfinite().all() for x in run(repeated_key(dtype, 1.9)).values())


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_bf16_keeps_its_range(backend, magnitude):
    arguments = make([70])
    arguments |= {name: arguments[name] * magnitude for name in ("v", "initial_state")}
    cotangents = {name: x / magnitude for name, x in random_cotangents(arguments).items()}
    results, exact = run(arguments, cotangents=cotangents), evaluate_exactly(arguments, cotangents)
    for name in ("dv", "dinitial_state"):  # back to a size at which they are judged relatively
        results[name], exact[name] = results[name].double() * magnitude, exact[name] * magnitude
    assert_within_bounds(results, exact, torch.bfloat16)


def test_equal_channels_are_the_gated_delta_rule():
    arguments = helpers.make([70, 3], dims=(8, 4), dtype="fp64")
    results = run(arguments | {"g": arguments["g"][..., None].expand(-1, -1, -1, 8)})
    torch.testing.assert_close(results | {"dg": results["dg"].sum(3)}, run(arguments))


def test_safe_gate_changes_nothing():
    for arguments in make([5]), make([5], lower_bound=-5.0, **FUSED):
        assert_identical(run(arguments | {"safe_gate": True, "lower_bound": -5.0}), run(arguments))
