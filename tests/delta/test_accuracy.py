"""Promises: accurate; finite and right for any gate; right on correlated keys."""

import os

import pytest
import torch
from support.helpers import (
    DEVICE,
    assert_accurate,
    assert_within_bounds,
    make,
    run,
    with_spare_tokens,
)

import fastweight
from fastweight.bench.contenders import CONTENDERS
from fastweight.testing.accuracy import (
    bound,
    differentiable,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
)
from fastweight.testing.delta import DeltaCase

DTYPES = ["bf16", "fp16", "fp32"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.emulated
def test_outputs_and_gradients(backend, dtype, fused):
    assert_accurate(make(dtype=dtype, fused=fused, state_v_first=fused))


@pytest.mark.parametrize("fused", [False, True])
def test_fp64(fused):
    results = assert_accurate(make(heads=(2, 4), dims=(20, 12), dtype="fp64", fused=fused))
    assert results["final_state"].dtype == torch.float64


def test_gradcheck():
    arguments = make([3, 2], dims=(3, 2), dtype="fp64", fused=True)
    leaves = {name: x.requires_grad_() for name, x in differentiable(arguments).items()}

    def function(*tensors):
        given = arguments | dict(zip(leaves, tensors, strict=True))
        return fastweight.chunk_gated_delta_rule(**given)

    assert torch.autograd.gradcheck(function, tuple(leaves.values()))


def test_no_states(backend):
    arguments = make([70, 70], packed=False) | {"initial_state": None, "output_final_state": False}
    assert "final_state" not in assert_accurate(arguments)


@pytest.mark.parametrize("name", ["o", "final_state"])
def test_loss_on_one_result(backend, name):
    arguments = make()
    assert_accurate(arguments, {name: random_cotangents(arguments)[name]})


def test_negative_eigenvalues_without_dt_bias(backend):
    assert_accurate(make(fused=True) | {"allow_neg_eigval": True, "dt_bias": None})


@pytest.mark.emulated
def test_a_bounded_gate(backend):
    arguments = make([0, 67, 3], (2, 4), fused=True, state_v_first=True, lower_bound=-5.0)
    arguments["g"][0, 5], arguments["g"][0, 9] = 1e4, -1e4
    assert_accurate(with_spare_tokens(arguments, 2))


@pytest.mark.parametrize("scale", [1, 0, -0.3])
def test_scale(backend, scale):
    assert_accurate(make([70]) | {"scale": scale})


def test_gates_and_states_keep_their_own_dtypes(backend):
    arguments = make(fused=True)
    dtypes = {"g": torch.bfloat16, "beta": torch.float16, "initial_state": torch.bfloat16}
    dtypes |= {"A_log": torch.float64, "dt_bias": torch.bfloat16, "cu_seqlens": torch.int32}
    arguments |= {name: arguments[name].to(dtype) for name, dtype in dtypes.items()}
    results = assert_accurate(arguments)
    assert (results.pop("o").dtype, results.pop("final_state").dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    assert all(x.dtype == arguments[name[1:]].dtype for name, x in results.items())


def _constant(value):
    return lambda g: g.fill_(value)


def _at(value, *tokens):
    return lambda g: g.index_fill_(1, torch.tensor(tokens, device=DEVICE), value)


GATES = {
    "minus 2 for 60": (60, _constant(-2)),
    "minus 2 for 65": (65, _constant(-2)),
    "minus 20": (65, _constant(-20)),
    "all resets": (65, _constant(-torch.inf)),
    "minus 200 on a boundary": (70, _at(-200, 16)),
    "minus 90 then mild": (130, lambda g: g[:, :40].copy_(-90 * torch.rand_like(g[:, :40]))),
    "minus 1e4 then mild": (130, _at(-1e4, 0, 1, 2, 70)),
    "some resets": (130, _at(-torch.inf, 5, 63, 64, 100)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.emulated
def test_any_gate(backend, dtype, gates):
    torch.manual_seed(0)
    length, change = GATES[gates]
    arguments = make([length], dtype=dtype)
    change(arguments["g"])
    assert_accurate(arguments)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("shift", [-12.0, 0.0, 5.0, 100.0])
def test_raw_gates_of_a_fresh_qwen(backend, dtype, shift):
    arguments = make([130], dtype=dtype, fused=True, state_v_first=True)
    arguments["A_log"].copy_(torch.tensor([16.0, 0.1]).log())
    arguments["dt_bias"].fill_(1)
    arguments["g"][:, ::3] += shift
    assert_accurate(arguments)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_reset_forgets_any_state(backend, dtype):
    arguments = make([70], dtype=dtype)
    arguments["g"][:, 0] = -torch.inf
    huge = run(arguments | {"initial_state": arguments["initial_state"] * 1e30})
    assert torch.equal(huge["o"], run(arguments)["o"])
    assert not huge["dinitial_state"].any()


def test_a_nan_gate_is_not_hidden(backend):
    arguments = make([9])
    arguments["g"][0, 3, 1] = torch.nan
    o, _ = fastweight.chunk_gated_delta_rule(**arguments)
    assert o[0, 3:, 1].isnan().all()
    assert o[0, :, 0].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_beta_of_zero_and_one(backend, dtype):
    arguments = make([70], dtype=dtype)
    assert_accurate(arguments | {"beta": arguments["beta"].round()})


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
@pytest.mark.emulated
def test_bf16_keeps_its_range(backend, magnitude):
    arguments = make([70])
    arguments |= {name: arguments[name] * magnitude for name in ("v", "initial_state")}
    cotangents = {name: x / magnitude for name, x in random_cotangents(arguments).items()}
    results = evaluate(fastweight.chunk_gated_delta_rule, arguments, cotangents)
    exact = evaluate_exactly(arguments, cotangents)
    for name in ("dv", "dinitial_state"):  # back to a size at which they are judged relatively
        results[name], exact[name] = results[name].double() * magnitude, exact[name] * magnitude
    assert_within_bounds(results, exact, torch.bfloat16)


@pytest.mark.emulated
def test_long_keys_that_decay_keeps_stable(backend):
    arguments = make([130])
    assert_accurate(arguments | {"k": arguments["k"] * 11, "g": arguments["g"] - 6})


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_rows_under_the_norm(backend, dtype):
    arguments = make([70], dtype=dtype, fused=True, state_v_first=True)
    arguments["q"][:, 10:20] = arguments["k"][:, 15:25] = 0
    arguments["v"] *= 100
    cotangents = {name: x / 100 for name, x in random_cotangents(arguments).items()}
    assert_accurate(arguments, cotangents)


def repeated_key(dtype, beta, seed=0, heads=(1, 2)):
    arguments = make([256], heads, dtype=dtype, seed=seed)
    arguments["k"][:] = arguments["k"][:, :1].clone()
    return arguments | {"g": arguments["g"] * 0, "beta": torch.full_like(arguments["beta"], beta)}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", [0, 1])
def test_one_key_repeated(backend, dtype, seed):
    assert_accurate(repeated_key(dtype, 0.99, seed), slack=4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.emulated
def test_one_key_repeated_from_a_zero_state(backend, dtype):
    arguments = repeated_key(dtype, 0.99)
    arguments["initial_state"].zero_()
    results, exact = run(arguments), evaluate_exactly(arguments, random_cotangents(arguments))
    # Each write erases 99% of all there is to decay, so dg vanishes. It is judged absolutely, on
    # the scale of dbeta, which sums the same paths.
    size, dg = exact["dbeta"].norm(), exact.pop("dg")
    assert dg.norm() < 0.02 * size
    assert (results.pop("dg").cpu() - dg).norm() <= 4 * bound("dg", arguments["v"].dtype) * size
    assert_within_bounds(results, exact, arguments["v"].dtype, slack=4)


def test_keys_of_one_channel_are_all_correlated(backend):
    assert_accurate(make([3, 67], dims=(1, 1)), slack=4)


@pytest.mark.slow
def test_dg_of_one_undecayed_head_is_accurate_on_average(backend):
    """Such a dg is close to one number, `sum(S * dS)`, which by chance may be near zero.

    Its error does not shrink with it, so a single draw can pass any relative bound.
    """
    errors, sizes = [], []
    for seed in range(8):
        arguments = make([3, 67], dims=(96, 192), seed=seed)
        exact = evaluate_exactly(arguments, random_cotangents(arguments))["dg"]
        errors.append((run(arguments)["dg"].cpu() - exact).norm())
        sizes.append(exact.norm())
    assert max(errors) <= bound("dg", torch.bfloat16) * torch.stack(sizes).square().mean().sqrt()


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_key_reflected_stays_finite(backend, dtype):
    assert all(x.isfinite().all() for x in run(repeated_key(dtype, 1.9)).values())


@pytest.mark.gpu
@pytest.mark.xdist_group("fla")
@pytest.mark.skipif(
    os.environ.get("FASTWEIGHT_TEST_PEERS") != "1", reason="fla compiles for minutes"
)
@pytest.mark.parametrize(
    ("inputs", "allowed"), [("mild", 1.25), ("strong", 1.25), ("reflected", 1)]
)
def test_no_worse_than_fla(backend, inputs, allowed):
    arguments = make([300, 37, 175], heads=(2, 8))
    if inputs == "strong":
        arguments["g"] *= 64
    if inputs == "reflected":
        arguments = repeated_key("bf16", 1.9, heads=(2, 8))
    exact = evaluate_exactly(arguments, random_cotangents(arguments), device=DEVICE)
    ours = relative_errors(run(arguments), exact)
    theirs = relative_errors(run(arguments, CONTENDERS["fla"].load(DeltaCase(()))), exact)
    print({name: f"{ours[name]:.1e} against {theirs[name]:.1e}" for name in ours})
    assert all(ours[name] <= allowed * theirs[name] for name in ours)
