"""`causal_conv1d`, beyond what `tests/contract` holds every operator to."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import DEVICE, offsets
from support.layer import assert_accurate, case_of, make
from support.strategies import SEEDS, quick

from fastweight import causal_conv1d
from fastweight.reference import layer as reference
from fastweight.runtime import chunks
from fastweight.testing.layer import CONVOLUTION


def test_the_token_loop_is_pytorchs_convolution():
    x, weight, bias, state = (
        torch.randn(shape, dtype=torch.float64) for shape in [(2, 9, 5), (5, 4), 5, (2, 5, 3)]
    )
    history = torch.cat([state, x.mT], 2)
    expected = torch.nn.functional.conv1d(history, weight[:, None], bias, groups=5).mT
    results = reference.causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True)
    torch.testing.assert_close(results, (expected, history[..., -3:]))


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_sequences_shorter_than_the_width(portable_backend, width, activation):
    assert_accurate(case_of(CONVOLUTION, (1, 0, 2, 3, 1, 9), width=width), activation=activation)


@pytest.mark.parametrize("width", [1, 5, 9])
@pytest.mark.parametrize(("lengths", "packed"), [((1, 0, 2, 12), True), ((1, 1), False)])
def test_any_width(width, lengths, packed):
    assert_accurate(case_of(CONVOLUTION, lengths, width=width, packed=packed))


@pytest.mark.parametrize("length", [127, 128, 129, 130])
@pytest.mark.slow
def test_a_state_that_spans_two_chunks(portable_backend, length):
    assert_accurate(case_of(CONVOLUTION, (3, length, 1), dtype="bf16"))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_tiles_that_are_shorter_than_the_width(monkeypatch, packed, tokens):
    monkeypatch.setattr(chunks, "CPU_CACHE_ELEMENTS", 96 * tokens)
    assert_accurate(case_of(CONVOLUTION, (7, 7, 7), dtype="fp64", packed=packed))


@pytest.mark.parametrize("tokens", [0, 1])
@pytest.mark.parametrize("states", [False, True])
def test_a_dense_batch_of_one_token_or_none(portable_backend, tokens, states):
    assert_accurate(case_of(CONVOLUTION, (tokens,) * 3, packed=False, states=states))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_weights_and_states_of_another_dtype(portable_backend, dtype):
    case = case_of(CONVOLUTION, dtype="bf16")
    arguments = case.arguments(DEVICE)
    others = {name: arguments[name].to(dtype) for name in ("weight", "bias", "initial_state")}
    results = assert_accurate(case, arguments, **others)
    assert results["o"].dtype == results["final_state"].dtype == torch.bfloat16
    assert {results[f"d{name}"].dtype for name in others} == {dtype}


@quick(25)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 6), SEEDS)
def test_pieces_equal_one_pass(pieces, width, seed):
    case = case_of(CONVOLUTION, [sum(pieces)] * 2, dtype="fp64", width=width, packed=False)
    arguments = case.arguments(DEVICE, seed)
    expected, outputs, state = causal_conv1d(**arguments), [], arguments["initial_state"]
    for x in arguments["x"].split(pieces, 1):
        y, state = causal_conv1d(**arguments | {"x": x, "initial_state": state})
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs, 1), state), expected)


def test_the_final_state_is_not_a_view_of_the_input():
    x = torch.ones(1, 4, 1, device=DEVICE)
    _, state = causal_conv1d(x, torch.ones(1, 2, device=DEVICE), output_final_state=True)
    x.zero_()
    assert state.item() == 1


BAD = {
    "activation: expected None or 'silu', got 'gelu'": {"activation": "gelu"},
    "weight: expected a width W of at least 1": {"weight": torch.ones(96, 0, device=DEVICE)},
    r"weight: expected shape \[D=96, W\]": {"weight": torch.ones(96, 1, 4, device=DEVICE)},
    r"initial_state: expected shape \[N=4, D=96, W-1=3\]": {
        "initial_state": torch.ones(4, 96, 4, device=DEVICE)
    },
    "x: expected 1 to .* channels": {"x": torch.ones(1, 8, 0, device=DEVICE)},
    "cu_seqlens: expected offsets that never decrease": {"cu_seqlens": offsets(0, 5, 3, 6, 8)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message, monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        causal_conv1d(**make(CONVOLUTION) | BAD[message])


def test_a_forced_back_end_names_what_it_lacks(triton_backend):
    with pytest.raises(ValueError, match="weight: on the triton back end, expected a width W of 2"):
        causal_conv1d(**make(CONVOLUTION, width=5))
    with pytest.raises(ValueError, match="x: on the triton back end, expected bfloat16"):
        causal_conv1d(**make(CONVOLUTION, dtype="fp64"))
