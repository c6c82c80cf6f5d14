"""Promises: accurate, for any gate and any shape; deterministic. The engines' tests go further."""

import pytest
import torch
from support.helpers import ON_GPU, assert_identical


@pytest.mark.parametrize("lengths", [(0, 33, 0, 6), (0, 0)], ids=str)
def test_ragged_and_empty_sequences(variant, backend, lengths):
    variant.assert_accurate(variant.make(lengths))


def test_a_dense_batch(subject, backend):
    subject.assert_accurate(subject.make((17, 17), packed=False))


def test_any_gate(subject, backend):
    arguments = subject.make((20,))
    gate = arguments["w" if "w" in arguments else "g"]
    for token, value in (0, -90), (3, -2), (9, -torch.inf), (16, -200):
        gate[0, token, 0] = value
    subject.assert_accurate(arguments)


def test_deterministic(variant, backend):
    """Only a GPU has races, which show on a large grid."""
    many = 1 if backend == "torch" else 40
    longest = 60 if variant.family in ("serving", "recurrent") else 300
    arguments = variant.make((longest, 37, 1) * many if ON_GPU else (3,))
    if ON_GPU and "kda" in variant.name:  # whose gradients take a packed batch a token at a time
        arguments = variant.make((9,) * 3 * many, packed=False)
    cotangents = variant.cotangents(arguments)
    first = variant.run(arguments, cotangents=cotangents)
    for _ in range(29 if ON_GPU else 1):
        assert_identical(variant.run(arguments, cotangents=cotangents), first)
