"""Promises for the diagonal family: accurate; finite and right for any gate."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.diagonal import (
    MODELS,
    assert_accurate,
    each_model,
    exact_results,
    gate_of,
    make,
    operator_for,
    run,
    tokens_of,
    without_states,
)
from support.helpers import DEVICE, FAST_BACKENDS, assert_identical, assert_within_bounds
from support.pieces import exact_in_pieces
from support.strategies import LENGTHS, SEEDS, quick

import fastweight
from fastweight.bench.contenders import CONTENDERS
from fastweight.testing.accuracy import (
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
    with_paired_states,
)
from fastweight.testing.diagonal import DiagonalCase


@pytest.mark.emulated
@each_model
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_outputs_and_gradients(backend, model, dtype):
    """The first sequence decays mildly and the last hard, so both ways of scoring pairs run."""
    arguments = make(model, [67, 0, 20], dtype=dtype)
    gate_of(arguments)[:, 67:] *= 100
    assert_accurate(arguments)


@each_model
def test_reverse_with_values_first(backend, model):
    arguments = make(model, [67, 0, 20], state_v_first=True) | {"reverse": True}
    gate_of(arguments)[:, 67:] *= 100
    assert_accurate(arguments)


@each_model
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_token_at_a_time(backend, model, dtype, reverse):
    if reverse and dtype == "fp32":
        pytest.skip("order and precision are independent")
    arguments = make(model, [1, 0, 8], dtype=dtype, hard=True, state_v_first=reverse)
    assert_accurate(arguments | {"reverse": reverse})


@each_model
@pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])
def test_no_states(backend, model, options):
    arguments = without_states(make(model, [8] if options else [70], packed=False)) | options
    assert_accurate(arguments)
    final = operator_for(arguments)(**arguments)[1]
    assert final == ((None, None) if model == "gsa" else None)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("rwkv6", "o"),
        ("rwkv6", "final_state"),
        ("gsa", "final_key_state"),
        ("gsa", "final_value_state"),
    ],
)
def test_loss_on_one_result(backend, model, name):
    arguments = make(model, [70])
    assert_accurate(arguments, {name: random_cotangents(arguments)[name]})


@pytest.mark.parametrize(("model", "scale"), [("rwkv6", 1), ("gla", 0), ("gsa", -0.3)])
def test_scale(backend, model, scale):
    assert_accurate(make(model, [20]) | {"scale": scale})


@pytest.mark.parametrize("model", ["rwkv6", "gsa"])
def test_gates_and_states_keep_their_own_dtypes(backend, model):
    arguments = make(model, [70])
    dtypes = {"w": torch.float32, "u": torch.float64, "initial_state": torch.bfloat16}
    dtypes |= {"g": torch.float32, "s": torch.float16, "initial_key_state": torch.bfloat16}
    dtypes |= {"cu_seqlens": torch.int32}
    arguments |= {n: arguments[n].to(dtype) for n, dtype in dtypes.items() if n in arguments}
    for name, x in assert_accurate(arguments).items():
        like = arguments["v" if name == "o" else name[1:]] if name[0] != "f" else torch.ones(1)
        assert x.dtype == like.dtype, name


def _at(value, *tokens):
    return lambda g: g.index_fill_(1, torch.tensor(tokens, device=DEVICE), value)


GATES = {
    "minus 2 for 60": (60, lambda g: g.fill_(-2)),
    "minus 2 for 65": (65, lambda g: g.fill_(-2)),
    "minus 3 for 40": (40, lambda g: g.fill_(-3)),
    "minus 6 for 20": (20, lambda g: g.fill_(-6)),
    "none": (65, lambda g: g.fill_(0)),
    "just mild": (64, lambda g: g.fill_(-0.74)),
    "all resets": (20, lambda g: g.fill_(-torch.inf)),
    "minus 200 on a boundary": (40, _at(-200, 16)),
    "minus 90 then mild": (64, lambda g: g[:, :40].copy_(-90 * torch.rand_like(g[:, :40]))),
    "some resets": (70, _at(-torch.inf, 5, 63, 64)),
    "one channel of minus 8000": (40, lambda g: g[..., 3].fill_(-8000)),
}


@pytest.mark.parametrize(
    ("model", "dtype"), [("rwkv6", "bf16"), ("gsa", "bf16"), ("gla", "fp16"), ("gla", "fp32")]
)
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.slow
def test_any_gate(backend, model, dtype, gates):
    torch.manual_seed(0)
    length, change = GATES[gates]
    arguments = make(model, [length], dtype=dtype, heads=1, group=1)
    change(gate_of(arguments))
    if model == "gsa":
        arguments["s"] = -arguments["g"].expm1()
    assert_accurate(arguments)


@each_model
@pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])
def test_a_reset_forgets_any_state(backend, model, options):
    arguments = make(model, [8]) | options
    gate_of(arguments)[:, 0] = -torch.inf
    huge = {n: x * 1e30 for n, x in arguments.items() if n.startswith("initial")}
    read = int(model == "rwkv6")  # whose first token reads the state before its gate
    o, expected = (
        operator_for(x)(**with_paired_states(x))[0] for x in (arguments | huge, arguments)
    )
    assert torch.equal(o[:, read:], expected[:, read:])


@pytest.mark.parametrize("model", ["rwkv6", "gla"])
def test_a_nan_gate_is_not_hidden(backend, model):
    arguments = make(model, [9])
    gate_of(arguments)[0, 3, 1, 5] = torch.nan
    o, _ = operator_for(arguments)(**arguments)
    assert o[0, 4:, 1].isnan().all()
    assert o[0, :, 0].isfinite().all()


@pytest.mark.emulated
@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_bf16_keeps_its_range(backend, magnitude):
    arguments = make("gla", [64])
    arguments["g"].fill_(-0.74)
    arguments |= {name: arguments[name] * magnitude for name in ("k", "initial_state")}
    cotangents = {name: x / magnitude for name, x in random_cotangents(arguments).items()}
    results, exact = run(arguments, cotangents=cotangents), exact_results(arguments, cotangents)
    for name in ("dk", "dinitial_state"):  # back to a size at which they are judged relatively
        results[name], exact[name] = results[name].double() * magnitude, exact[name] * magnitude
    assert_within_bounds(results, exact, torch.bfloat16)


@pytest.mark.parametrize(
    ("model", "tokens", "decay"), [("rwkv6", 65537, 1), ("gla", 32768, 0), ("gsa", 32768, 0)]
)
@pytest.mark.slow
def test_long_sequences(model, tokens, decay):
    """The inputs are bf16, so their fp32 copies have the same exact results."""
    arguments = make(model, [tokens], (16, 16), heads=1, group=1, slots=16)
    gate_of(arguments).mul_(decay)
    if model == "gsa":  # what never decays must stay small enough for a softmax
        arguments["s"] /= 16
    loop = getattr(fastweight.reference, model)
    exact = exact_in_pieces(arguments, random_cotangents(arguments), loop)
    for backend in FAST_BACKENDS:
        for dtype in torch.bfloat16, torch.float32:
            with fastweight.use_backend(backend):
                cast = {
                    name: x.to(dtype) for name, x in arguments.items() if name in ("u", *"qrkvsgw")
                }
                results = run(arguments | cast, cotangents=random_cotangents(arguments))
            assert_within_bounds(results, exact, dtype)


@quick(40)
@given(
    st.sampled_from(MODELS),
    LENGTHS,
    SEEDS,
    st.tuples(*[st.integers(1, 20)] * 3),
    st.tuples(*[st.booleans()] * 3),
)
def test_pytorch_equals_the_token_loop_in_fp64(model, lengths, seed, dims, flags):
    options = {"slots": dims[2], "hard": flags[0], "state_v_first": flags[1]}
    arguments = make(model, lengths, dims[:2], "fp64", seed, **options)
    with fastweight.use_backend("torch"):
        assert_accurate(arguments | {"reverse": flags[2]})


@quick(6)
@given(st.sampled_from(MODELS), LENGTHS, SEEDS, st.sampled_from([0, 1, 10, 3000]))
def test_any_packing_and_gate_strength(backend, model, lengths, seed, strength):
    arguments = make(model, lengths, seed=seed, heads=1, group=1)
    gate_of(arguments).mul_(strength)
    assert_accurate(arguments)


@quick(4)
@given(st.sampled_from(MODELS), st.integers(0, 40), SEEDS)
def test_decoding_continues_a_prefill(backend, model, cut, seed):
    arguments = make(model, [cut + 3], dtype="fp32", seed=seed, packed=False)
    call = with_paired_states(arguments)
    expected, outputs = operator_for(call)(**call), []
    for part in slice(cut), *[slice(t, t + 1) for t in range(cut, cut + 3)]:
        call |= {name: x[:, part].contiguous() for name, x in tokens_of(arguments).items()}
        o, call["initial_state"] = operator_for(call)(**call)
        call["reverse"] = False
        outputs.append(o)
    results = torch.cat(outputs, 1), call["initial_state"]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


def test_fla_s_name_for_the_gate():
    arguments = make("gla", [5], dtype="fp64") | {"reverse": False}
    renamed = run(arguments, lambda g, **rest: fastweight.fused_recurrent_gla(gk=g, **rest))
    assert_identical(renamed, run(arguments))


@pytest.mark.gpu
@pytest.mark.skipif(
    os.environ.get("FASTWEIGHT_TEST_PEERS") != "1", reason="fla compiles for minutes"
)
@each_model
def test_no_worse_than_fla(model):
    peer = CONTENDERS["fla"].load(DiagonalCase(model, (), 1, 1, 1))
    worse = []
    for decay, rows in ("mild", 2), ("mild", 66), ("one hard channel", 2), ("hard", 2):
        options = {"heads": 4, "group": 1, "hard": decay == "hard", "packed": False}
        arguments = make(model, [300 if rows == 2 else 130] * rows, **options)
        gate_of(arguments)[..., 0] *= 1000 if decay == "one hard channel" else 1
        exact = exact_results(arguments, device=DEVICE)
        theirs = relative_errors(run(arguments, peer), exact)
        for backend in FAST_BACKENDS:
            with fastweight.use_backend(backend):
                ours = relative_errors(run(arguments), exact)
            print(backend, decay, {n: f"{ours[n]:.2e} against {theirs[n]:.2e}" for n in ours})
            worse += [(backend, decay, n) for n in ours if ours[n] > 1.25 * theirs[n]]
    assert not worse


@pytest.mark.parametrize("model", ["gla", "rwkv6", "gsa"])
@pytest.mark.parametrize(
    ("tokens", "mean"), [(300, 16), pytest.param(32768, 1.5, marks=pytest.mark.slow)]
)
def test_states_beyond_the_range_of_fp16_in_pytorch(model, tokens, mean):
    arguments = make(model, [tokens], heads=1, dims=(16, 16), slots=16, dtype="fp16")
    gate_of(arguments).zero_()
    arguments["r" if model == "rwkv6" else "q"] /= 256
    for name in "sv" if model == "gsa" else "kv":
        arguments[name] += mean
    if model == "gsa":  # slots that differ, or the softmax's gradient would cancel
        arguments["s"] *= torch.linspace(0.2, 2, 16, device=DEVICE)
        arguments["k"] /= 64
    operator = getattr(fastweight, f"chunk_{model}")
    cotangents = {"o": random_cotangents(arguments)["o"] / 4096}
    with fastweight.use_backend("torch"):
        exact = evaluate_exactly(arguments, cotangents, operator)
        results = evaluate(
            operator, arguments | ({"checkpoint_level": 0} if model == "gsa" else {}), cotangents
        )
    assert exact["final_value_state" if model == "gsa" else "final_state"].max() > 65504
    fitting = [name for name, x in exact.items() if name[0] == "d" and x.abs().max() < 6e4]
    assert {"dq", "dg"} <= {*fitting} or {"dr", "dw"} <= {*fitting}
    assert_within_bounds(*({n: x[n] for n in fitting} for x in (results, exact)), torch.float16)
