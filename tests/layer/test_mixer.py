"""`gated_delta_mixer`, beyond what `tests/contract` holds every operator to."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    DEVICE,
    TOKENWISE,
    assert_identical,
    assert_within_bounds,
    part_of,
    with_spare_tokens,
)
from support.layer import assert_accurate, case_of, make
from support.strategies import SEEDS, quick

from fastweight import batch_invariant, gated_delta_mixer
from fastweight.integrations import transformers_layer
from fastweight.testing.accuracy import (
    MIXER_STATES,
    differentiable,
    evaluate,
    random_cotangents,
    with_paired_states,
)
from fastweight.testing.layer import CONVOLUTION, MIXER, NORM

OPTIONS = {
    "beta up to 2": {"allow_neg_eigval": True},
    "another norm": {"activation": "sigmoid", "eps": 1e-2, "scale": 3.0},
    "a bounded gate": {"lower_bound": -5.0},
    "no optional weights": {"dt_bias": None, "norm_weight": None, "conv_bias": None},
    **{f"no {name}": {name: None} for name in MIXER_STATES},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options(portable_backend, options):
    assert_accurate(case_of(MIXER, (0, 5, 2)), **OPTIONS[options])


@pytest.mark.parametrize("lengths", [(0, 5, 2), (1, 1), (3, 67)], ids=str)
@pytest.mark.parametrize("bound", [None, -5.0])
def test_a_gate_per_channel(portable_backend, lengths, bound):
    case = case_of(MIXER, lengths, channel_gate=True)
    arguments = with_spare_tokens(case.arguments(DEVICE), 2)
    del arguments["key_dim"]  # which is the last size of a
    assert_accurate(case, arguments, lower_bound=bound, activation="sigmoid")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dims"),
    [((1, 3), (100, 48)), ((3, 3), (48, 100)), ((1, 4), (96, 192)), ((1, 1), (256, 512))],
    ids=str,
)
def test_head_shapes(portable_backend, heads, dims):
    assert_accurate(case_of(MIXER, (3, 0, 40), heads, dims, "fp16", state_v_first=True))


@pytest.mark.emulated
@pytest.mark.slow
def test_the_published_heads(backend):
    case = case_of(MIXER, (0, 131, 2), dims=(128, 128), dtype="bf16")
    arguments = case.arguments(DEVICE)
    del arguments["key_dim"]  # which is V by default
    assert_accurate(case, with_spare_tokens(arguments, 2))


def test_a_bounded_gate_reads_no_spare_token():
    assert_accurate(case_of(MIXER), with_spare_tokens(make(MIXER), 3), lower_bound=-5.0)


def test_any_gate(portable_backend):
    arguments = make(MIXER, (20,))
    for token, value in (0, 2000), (3, -100), (9, 1e30), (16, 4000):
        arguments["a"][0, token, 0] = value
    assert_accurate(case_of(MIXER), arguments)


@quick(10)
@given(st.lists(st.integers(0, 5) | st.just(40), min_size=1, max_size=4), SEEDS)
def test_pieces_equal_one_pass(pieces, seed):
    case = case_of(MIXER, [sum(pieces)] * 2, dtype="fp64", packed=False)
    arguments = with_paired_states(case.arguments(DEVICE, seed))
    expected, outputs, state = gated_delta_mixer(**arguments), [], arguments["initial_state"]
    for start, end in pairwise([0, *accumulate(pieces)]):
        own = {name: x[:, start:end] for name, x in arguments.items() if name in TOKENWISE}
        y, state = gated_delta_mixer(**arguments | own | {"initial_state": state})
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs, 1), state), expected)


def test_samples_that_are_marked_in_place_of_offsets(portable_backend):
    """As a patched model marks them, by resets and ages."""
    lengths = 5, 1, 2, 9
    case = case_of(MIXER, lengths, states=False)
    arguments = case.arguments(DEVICE)
    seq_idx = torch.arange(4).repeat_interleave(torch.tensor(lengths))[None].to(DEVICE)

    def by_marks(qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, key_dim, **_):
        a, _, ages = transformers_layer._packing(
            {"seq_idx": seq_idx}, qkv, a, transformers_layer._RESETTING
        )
        weights = conv_weight, None, A_log, dt_bias, norm_weight
        return transformers_layer._mix(
            (qkv, z, a, b), weights, (key_dim,), False, None, None, ages
        )[0]

    results = evaluate(by_marks, arguments, random_cotangents(arguments))
    assert_within_bounds(results, case.exact(arguments), torch.float32)


def test_it_keeps_its_inputs_and_one_tensor_like_v():
    arguments, kept = make(MIXER), []
    inputs = {x.requires_grad_().data_ptr() for x in differentiable(arguments).values()}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        y, _ = gated_delta_mixer(**with_paired_states(arguments))
    others = [x for x in kept if x.is_floating_point() and x.numel() and x.data_ptr() not in inputs]
    assert [(x.shape, x.dtype) for x in others] == [(y.shape, y.dtype)]


def test_no_final_state_is_a_pair_of_none():
    assert gated_delta_mixer(**make(MIXER, states=False))[1] == (None, None)


@pytest.mark.parametrize("function", [CONVOLUTION, NORM, MIXER])
def test_batch_invariance(portable_backend, function):
    if portable_backend == "torch" and DEVICE.type != "cpu":
        pytest.skip("there PyTorch's sums round by the shape of the batch")
    lengths = (9, 1, 3) if portable_backend == "triton" else (70, 1, 5000, 3)
    case = case_of(function, lengths, dims=(20, 13))
    arguments = case.arguments(DEVICE)
    cotangents = random_cotangents(arguments)

    with batch_invariant():
        together = case.run(arguments)
        for n in 0, 1, len(lengths) - 1:
            dense = {name: x for name, x in arguments.items() if name != "cu_seqlens"}
            own, expected = dense | part_of(arguments, lengths, n), part_of(together, lengths, n)
            alone = case.run(own, cotangents=part_of(cotangents, lengths, n))
            assert_identical(expected, {name: alone[name] for name in expected})


BAD = [
    (r"qkv: expected 2 \* Hk \* K \+ Hv \* V channels, for K=24", {"key_dim": 24}),
    ("qkv: expected .* an Hk that divides Hv", {"key_dim": 8}),
    ("key_dim: expected a positive integer, got 32.0", {"key_dim": 32.0}),
    ("initial_state: expected a pair", {"initial_state": torch.ones(2, 2, device=DEVICE)}),
    (r"initial_state\[1\]: expected shape \[N=4, Hv=2, V=16, K=32\]", {"state_v_first": True}),
    (r"a: expected shape \[B=1, T=8, Hv=2\]", {"a": torch.ones(1, 8, 3, device=DEVICE)}),
    (r"a: expected shape \[B=1, T=8, Hv=2, K=32\]", {"a": torch.ones(1, 8, 2, 9, device=DEVICE)}),
    (r"dt_bias: expected shape \[Hv \* K=64\]", {"a": torch.ones(1, 8, 2, 32, device=DEVICE)}),
    ("lower_bound: expected a negative number", {"lower_bound": 5.0}),
    ("activation: expected 'silu' or 'sigmoid'", {"activation": "swish"}),
    ("A_log: expected a tensor", {"A_log": None}),
]


@pytest.mark.parametrize(("message", "changes"), BAD)
def test_bad_arguments(message, changes):
    with pytest.raises(ValueError, match=message):
        gated_delta_mixer(**with_paired_states(make(MIXER)) | changes)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_the_last_row_of_a_batch_past_32_bits(kernel_backend):
    case = case_of(MIXER, [17477] * 16, (16, 32), (128, 128), "bf16", packed=False, states=False)
    arguments = case.arguments(DEVICE)
    cotangents = random_cotangents(arguments)

    def last_row(tensors):
        return {name: x[-1:] for name, x in tensors.items() if name in TOKENWISE}

    with batch_invariant():
        alone = case.run(arguments | last_row(arguments), cotangents=last_row(cotangents))
        assert_identical(last_row(case.run(arguments, cotangents=cotangents)), last_row(alone))
