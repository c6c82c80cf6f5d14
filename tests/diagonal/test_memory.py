"""The diagonal family touches only its own memory, also with tiles that are partly empty."""

import pytest
import torch
from support import guards
from support.diagonal import exact_results, make, run
from support.helpers import assert_within_bounds

from fastweight.testing.accuracy import random_cotangents


def run_guarded(arguments):
    return guards.run_guarded(run, arguments, random_cotangents(arguments))


@pytest.mark.parametrize(
    ("model", "sizes"),
    [("rwkv6", {"dims": (100, 100)}), ("gsa", {"dims": (100, 48), "slots": 20, "group": 1})],
)
@pytest.mark.parametrize("lengths", [[0, 5, 67, 0], [0, 2, 0]], ids=str)
def test_nan_around_every_buffer(backend, model, sizes, lengths):
    arguments = make(model, lengths, heads=2, **sizes) | {"reverse": False}
    results = run_guarded(arguments)
    assert_within_bounds(results, exact_results(arguments), torch.bfloat16)
