"""Promise: it touches only its own memory, also with tiles that are partly empty."""

import pytest
from support import guards
from support.helpers import assert_within_bounds, make, run

from fastweight.testing.accuracy import evaluate_exactly, random_cotangents


def run_guarded(arguments):
    return guards.run_guarded(run, arguments, random_cotangents(arguments))


@pytest.mark.parametrize(
    "options",
    [
        {"fused": True, "state_v_first": True},
        {"dims": (100, 100)},
        {"dims": (96, 192)},
        {"dims": (100, 48), "dtype": "fp32"},
        {"dims": (100, 48), "channel_gate": True, "fused": True},
    ],
    ids=str,
)
@pytest.mark.emulated
def test_nan_around_every_buffer(backend, options):
    arguments = make([0, 5, 67, 0], **options)
    exact = evaluate_exactly(arguments, random_cotangents(arguments))
    assert_within_bounds(run_guarded(arguments), exact, arguments["v"].dtype)
