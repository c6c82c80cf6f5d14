"""`rms_norm_gated`, beyond what `tests/contract` holds every operator to."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import DEVICE
from support.layer import assert_accurate, case_of, make
from support.strategies import SEEDS, quick

from fastweight import rms_norm_gated
from fastweight.reference import layer as reference
from fastweight.runtime import chunks
from fastweight.testing.inputs import Noise
from fastweight.testing.layer import NORM

CASE = case_of(NORM)


def of_shape(*shape, seed=0):
    randn = Noise(seed, DEVICE)
    return {"x": randn(*shape), "gate": randn(*shape), "weight": randn(shape[-1])}


def test_the_definition_is_pytorchs_norm():
    x, gate, weight = (x.double() for x in of_shape(3, 7).values())
    expected = torch.nn.functional.rms_norm(x, (7,), weight, 0.1) * torch.nn.functional.silu(gate)
    torch.testing.assert_close(reference.rms_norm_gated(x, gate, weight, eps=0.1), expected)


@pytest.mark.parametrize(
    "shape", [(48,), (3, 100), (2, 3, 2), (2, 1, 3, 2, 5), (0, 8), (2, 0, 3, 8), (2, 4100)], ids=str
)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_any_axes(portable_backend, shape, activation):
    assert_accurate(CASE, of_shape(*shape), activation=activation, eps=1e-3)


def test_many_tiles(portable_backend, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CACHE_ELEMENTS", 4096)
    assert_accurate(CASE, of_shape(2, 9, 2, 1000))


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_extreme_gates_and_a_row_of_zeros(portable_backend, activation):
    arguments = of_shape(3, 8)
    arguments["gate"][0] = torch.tensor([-1e4, -100, -88, -20, 20, 88, 100, 1e4])
    arguments["x"][1] = 0
    assert_accurate(CASE, arguments, activation=activation)


def test_squares_beyond_fp16(portable_backend):
    case = case_of(NORM, dtype="fp16")
    arguments = case.arguments(DEVICE)
    results = assert_accurate(
        case, arguments, x=arguments["x"] * 300, gate=arguments["gate"].float()
    )
    assert (results["o"].dtype, results["dgate"].dtype) == (torch.float16, torch.float32)


@quick(20)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.floats(1e-3, 1e3), SEEDS)
def test_the_scale_of_x_does_not_matter(shape, factor, seed):
    x, gate, weight = of_shape(*shape, seed=seed).values()
    expected = rms_norm_gated(x, gate, weight, eps=0)
    torch.testing.assert_close(rms_norm_gated(x * factor, gate, weight, eps=0), expected)


BAD = [
    ("activation: expected 'silu' or 'sigmoid', got None", {"activation": None}),
    *(("eps: expected a finite number", {"eps": x}) for x in (-1.0, float("nan"), None)),
    ("x: expected a tensor .* with at least one channel", {"x": torch.ones((), device=DEVICE)}),
    ("gate: expected shape", {"gate": torch.ones(1, 8, 32, device=DEVICE)}),
]


@pytest.mark.parametrize(("message", "changes"), BAD)
def test_bad_arguments(message, changes):
    with pytest.raises(ValueError, match=message):
        rms_norm_gated(**make(NORM) | changes)
