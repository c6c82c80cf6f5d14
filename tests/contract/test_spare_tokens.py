"""Promises: offsets may end before the tokens do. Those after give zeros, and are never read."""

import pytest
import torch
from support.guards import as_on_a_device, run_guarded
from support.helpers import ON_GPU, TOKENWISE, offsets, with_spare_tokens

from fastweight.testing.accuracy import differentiable


def assert_spare_tokens_are_ignored(subject, lengths, spare):
    """With NaN in them, in their cotangents and in fresh memory."""
    arguments = subject.packed(lengths)
    cotangents = with_spare_tokens(subject.cotangents(arguments), spare)
    results = run_guarded(subject.run, with_spare_tokens(arguments, spare), cotangents)
    covered = {n: x[:, : sum(lengths)] if n in TOKENWISE else x for n, x in results.items()}
    rests = {name: x[:, sum(lengths) :] for name, x in results.items() if name in TOKENWISE}
    assert not [name for name, x in rests.items() if x.shape[1] != spare or not x.eq(0).all()]
    subject.assert_accurate(arguments, covered)


@pytest.mark.emulated
def test_offsets_that_end_early(variant, backend):
    lengths = (10, 20, 0) if variant.name.startswith("chunk") else (2, 3, 0)
    assert_spare_tokens_are_ignored(variant, lengths, 18)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "spare"), [((0, 60, 0, 6), 5), ((0, 0), 3), ((1,), 70)], ids=str
)
def test_few_sequences_and_many_spare_tokens(variant, backend, lengths, spare):
    if variant.family == "serving":
        lengths = tuple(min(length, 5) for length in lengths)
    assert_spare_tokens_are_ignored(variant, lengths, spare)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "spare"), [((1500, 3), 2000), ((37,) * 200, 999)], ids=["split", "many"]
)
def test_large_grids(trained, backend, lengths, spare):
    if backend == "torch" or "kda" in trained.name:
        pytest.skip("a loop in Python")
    arguments = trained.packed(lengths)
    cotangents = trained.cotangents(arguments)
    longer = with_spare_tokens(arguments, spare), with_spare_tokens(cotangents, spare)
    results, full = run_guarded(trained.run, *longer), trained.run(arguments)
    for name, x in results.items():
        expected = with_spare_tokens({name: full[name]}, spare)[name].nan_to_num(0)
        assert (x - expected).float().norm() <= 6e-3 * expected.float().norm(), name
        assert name not in TOKENWISE or x[:, -spare:].eq(0).all()


@pytest.mark.skipif(ON_GPU, reason="there the other tests take these paths")
def test_the_paths_that_pytorch_takes_on_a_device(variant, backend):
    if backend != "torch":
        pytest.skip("not PyTorch")
    with as_on_a_device():
        assert_spare_tokens_are_ignored(variant, (2, 0, 5), 4)


def test_no_sequence_at_all(trained, backend):
    arguments = trained.packed((3,)) | {"cu_seqlens": offsets(0)}
    for name, x in differentiable(arguments).items():
        if name.startswith("initial"):
            arguments[name] = x[:0]
        elif name in TOKENWISE:
            x.fill_(torch.nan)
    results = trained.run(arguments)
    assert results["o"].shape[1] == 3
    assert not [name for name, x in results.items() if not x.eq(0).all()]
