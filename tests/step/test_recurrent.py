"""`fused_recurrent_gated_delta_rule` and `fused_recurrent_kda`, gradients included."""

from unittest import mock

import pytest
import torch
from support.helpers import ON_GPU, assert_identical, assert_within_bounds, run
from support.pools import FUSED, make_tokens

from fastweight import (
    batch_invariant,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    use_backend,
)
from fastweight.engines.step import operator
from fastweight.runtime.plan import forget_plans
from fastweight.testing.accuracy import (
    differentiable,
    evaluate,
    evaluate_exactly,
    random_cotangents,
)

LENGTHS = 0, 9, 1, 0, 4


@pytest.fixture
def walked(monkeypatch):
    """Long sequences too go a token at a time, as they do from a pool."""
    monkeypatch.setattr(operator, "_MOST_WALKED", 2**30)


def recurrent(**arguments):
    per_channel = arguments["g"].ndim == 4
    return (fused_recurrent_kda if per_channel else fused_recurrent_gated_delta_rule)(**arguments)


def assert_accurate(arguments, gradients=True, slack=1):
    cotangents = random_cotangents(arguments) if gradients else None
    results = evaluate(recurrent, arguments, cotangents)
    exact = evaluate_exactly(arguments, cotangents)
    assert_within_bounds(results, exact, arguments["v"].dtype, slack)
    return results


@pytest.mark.parametrize(
    "options",
    [
        {"dims": (128, 128)},
        {"dtype": "fp32", "dims": (32, 32), **FUSED},
        {"dtype": "fp16", "channel_beta": True, "heads": (2, 2)},
        {"dtype": "fp32", "channel_gate": True},
        {"lower_bound": -5.0, **FUSED},
        {"channel_gate": True, "lower_bound": -5.0, **FUSED},
        {"channel_gate": True, "channel_beta": True, **FUSED},
        {"dtype": "fp32", "channel_gate": True, "channel_beta": True, "dims": (20, 9), **FUSED},
    ],
    ids=str,
)
def test_outputs_and_gradients(portable_backend, options):
    results = assert_accurate(make_tokens(LENGTHS, **options))
    assert results["final_state"].dtype == torch.float32


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_fp64(packed, fused):
    options = {"channel_gate": True, "channel_beta": True, "heads": (2, 6), "dims": (5, 3)}
    arguments = make_tokens([11, 11], dtype="fp64", packed=packed, fused=fused, **options)
    assert_accurate(arguments | ({"allow_neg_eigval": True, "dt_bias": None} if fused else {}))


def test_no_states_and_no_beta(portable_backend):
    arguments = make_tokens([5, 5], packed=False, channel_gate=True) | {"scale": 0.3}
    arguments |= {"initial_state": None, "output_final_state": False}
    results = run(arguments | {"beta": None}, recurrent)
    ones = arguments | {"beta": torch.ones_like(arguments["beta"])}
    exact = evaluate_exactly(ones, random_cotangents(arguments))
    del exact["dbeta"]
    assert_within_bounds(results, exact, torch.bfloat16)


@pytest.mark.parametrize("lengths", [[0], [0, 0], []], ids=str)
@pytest.mark.parametrize("channel_gate", [False, True])
def test_no_tokens(portable_backend, lengths, channel_gate):
    arguments = make_tokens(lengths, channel_gate, dims=(128, 128))
    results = run(arguments, recurrent)
    assert torch.equal(results["final_state"], arguments["initial_state"])
    assert torch.equal(results["dinitial_state"], random_cotangents(arguments)["final_state"])


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(
    ("dims", "heads"),
    [((48, 48), (1, 4)), ((100, 100), (1, 1)), ((96, 192), (1, 3)), ((256, 512), (1, 1))],
    ids=str,
)
def test_head_sizes(portable_backend, dims, heads, v_first):
    arguments = make_tokens([2], dims=dims, heads=heads, fused=True, state_v_first=v_first)
    assert_accurate(arguments, gradients=False)


@pytest.mark.parametrize("channel_gate", [False, True])
def test_any_gate(portable_backend, channel_gate):
    arguments = make_tokens([12], channel_gate, dtype="fp32", dims=(32, 32))
    for token, gate in (0, -90), (3, -0.25), (4, -2), (6, -torch.inf), (9, -200):
        arguments["g"][0, token, 0] = gate
    arguments["g"][0, :, 1], arguments["beta"][0, :, 1] = -1.5, 0  # a state that only fades
    results = assert_accurate(arguments)
    faded = arguments["initial_state"][0, 1] * torch.tensor(-18.0).exp()
    torch.testing.assert_close(results["final_state"][0, 1], faded, atol=0, rtol=1e-5)


@pytest.mark.parametrize(("beta", "slack"), [(0.99, 1), (1.9, 4)])
def test_one_key_repeated(portable_backend, walked, beta, slack):
    arguments = make_tokens([64], dtype="fp32")
    arguments["k"][:] = arguments["k"][:, :1].clone()
    arguments |= {"g": arguments["g"] * 0, "beta": arguments["beta"] * 0 + beta}
    assert_accurate(arguments, gradients=False, slack=slack)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "gate"), [(65537, None), (32768, 0.0), (32768, -3e-5)])
def test_long_sequences(triton_backend, walked, tokens, gate):
    arguments = make_tokens([tokens], dtype="fp32")
    if gate is not None:
        arguments |= {"g": arguments["g"] * 0 + gate, "beta": arguments["beta"] * 1e-3}
    with use_backend("torch"):  # in fp64, which other tests hold to the token loop at 1e-11
        exact = evaluate_exactly(arguments, None, chunk_gated_delta_rule)
    assert_within_bounds(evaluate(recurrent, arguments, None), exact, torch.float32)


def test_a_weak_decay_is_not_rounded_at_every_token(portable_backend, walked):
    arguments = make_tokens([300], dtype="fp32", heads=(1, 1))
    arguments |= {"g": arguments["g"] * 0 - 500.5 * 2**-24, "beta": arguments["beta"] * 0}
    assert_accurate(arguments, gradients=False, slack=0.25)


def test_any_strides(portable_backend):
    arguments = make_tokens([3, 3], True, True, packed=False, **FUSED)
    expected = run(arguments, recurrent)
    exact = {name: x.double() for name, x in expected.items()}
    sliced = {
        n: torch.cat([x, x], -1)[..., : x.shape[-1]] for n, x in differentiable(arguments).items()
    }
    assert_within_bounds(run(arguments | sliced, recurrent), exact, torch.bfloat16, 0.1)
    reversed_axes = {
        name: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
        for name, x in differentiable(arguments).items()
    }
    assert_within_bounds(run(arguments | reversed_axes, recurrent), exact, torch.bfloat16, 0.1)


def test_batch_invariance(portable_backend):
    number = 300 if ON_GPU else 3
    arguments = make_tokens([1] * number, dims=(128, 128) if ON_GPU else (32, 32), packed=False)
    first = arguments | {name: x[:1] for name, x in differentiable(arguments).items()}
    with batch_invariant():
        alone, batched = evaluate(recurrent, first, None), evaluate(recurrent, arguments, None)
    assert_identical({name: x[:1] for name, x in batched.items()}, alone)


@pytest.mark.parametrize(
    ("function", "options", "change", "message"),
    [
        (fused_recurrent_kda, {}, {}, r"g: expected shape \[B=1, T=3, Hv=2, K=32\]"),
        (fused_recurrent_gated_delta_rule, {"channel_gate": True}, {}, r"g: expected shape"),
        (chunk_gated_delta_rule, {"channel_beta": True}, {}, r"beta: expected shape"),
        (chunk_gated_delta_rule, {}, {"beta": None}, r"beta: expected a tensor"),
        (recurrent, {}, {"beta": torch.ones(1, 3, 2, 32)}, r"beta: expected shape .*V=16"),
        (recurrent, {"channel_gate": True, **FUSED}, {"dt_bias": torch.ones(2)}, r"Hv \* K=64"),
    ],
)
def test_bad_input(function, options, change, message):
    with pytest.raises(ValueError, match=message):
        function(**make_tokens([3], **options) | change)


def test_a_long_sequence_goes_by_chunks_unless_it_must_be_invariant(portable_backend):
    arguments = make_tokens([40], dims=(128, 128))
    with mock.patch.object(operator, "_MOST_WALKED", 64):
        walked = fused_recurrent_gated_delta_rule(**arguments)
    forget_plans()
    results = fused_recurrent_gated_delta_rule(**arguments)
    assert all(map(torch.equal, results, chunk_gated_delta_rule(**arguments)))
    assert not torch.equal(results[1], walked[1])
    with batch_invariant():
        invariant = fused_recurrent_gated_delta_rule(**arguments)
    torch.testing.assert_close(invariant[1], walked[1], rtol=1e-5, atol=1e-5)


def test_padded_offsets_do_not_make_long_sequences_step():
    arguments = make_tokens([600] + [0] * 200, dtype="fp32", states=False)
    by_chunks = chunk_gated_delta_rule(**arguments)[0]
    assert torch.equal(fused_recurrent_gated_delta_rule(**arguments)[0], by_chunks)
    with batch_invariant():
        assert not torch.equal(fused_recurrent_gated_delta_rule(**arguments)[0], by_chunks)
