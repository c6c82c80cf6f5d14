"""Promises: empty sequences change no result, and cost next to nothing."""

from itertools import accumulate

import pytest
from support.guards import run_guarded
from support.helpers import DEVICE, TOKENWISE, assert_identical, offsets

from fastweight import batch_invariant, use_backend
from fastweight.bench.timing import peak_mib
from fastweight.runtime import compile, plan
from fastweight.testing.accuracy import evaluate_exactly


def padded_offsets(lengths, before, after):
    return offsets(*accumulate((0,) * (1 + before) + lengths + (0,) * after))


@pytest.fixture
def chunked(trained):
    if trained.name.startswith("fused_recurrent"):
        pytest.skip("its long sequences take the chunked form")
    return trained


@pytest.fixture
def launched(monkeypatch):
    """The kernels that calls start. None is compiled or run."""
    kernels = []
    monkeypatch.setattr(plan, "compile_kernels", list)
    monkeypatch.setattr(plan, "_accompanied", set())
    monkeypatch.setattr(compile.Kernel, "load", lambda _: None)
    monkeypatch.setattr(compile.Kernel, "start", lambda kernel, *_: kernels.append(kernel))
    return kernels


def large_batch(subject, before):
    """Its arguments, the same with empty sequences around them, and cotangents."""
    lengths = (150, 1, 64, 37) * 40
    arguments = subject.packed(lengths, states=False)
    padded = arguments | {"cu_seqlens": padded_offsets(lengths, before, 2000)}
    return arguments, padded, subject.cotangents(arguments)


def assert_right_in_laps(subject, backend, monkeypatch, states):
    """With so few places, programs take several laps on a batch that is quick to interpret."""
    if backend != "torch":
        monkeypatch.setattr("fastweight.tiles.laps._FEWEST_PROGRAMS", 1)
    arguments = subject.packed((0, 3, 0, 0, 66, 0, 0), states=states)
    results = run_guarded(subject.run, arguments, subject.cotangents(arguments))
    subject.assert_accurate(arguments, results)


@pytest.mark.emulated
def test_laps_without_states(chunked, backend, monkeypatch):
    assert_right_in_laps(chunked, backend, monkeypatch, states=False)


@pytest.mark.slow
def test_laps_with_states(chunked, backend, monkeypatch):
    assert_right_in_laps(chunked, backend, monkeypatch, states=True)


@pytest.mark.slow
def test_a_target_without_laps(chunked, backend, monkeypatch):
    if backend != "triton":
        pytest.skip("only the Triton kernels have such targets")
    monkeypatch.setattr("fastweight.tiles.laps._compiles_laps", lambda _: False)
    assert_right_in_laps(chunked, backend, monkeypatch, states=False)


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 1500])
def test_a_large_grid_in_laps_is_right_30_times_bit_for_bit(chunked, backend, before):
    if backend == "torch":
        pytest.skip("it has no grid")
    arguments, padded, cotangents = large_batch(chunked, before)
    first = chunked.run(padded, cotangents=cotangents)
    for _ in range(29):
        assert_identical(chunked.run(padded, cotangents=cotangents), first)
    with use_backend("torch"):
        exact = evaluate_exactly(arguments, cotangents, chunked.case().operator, DEVICE)
    chunked.assert_close(arguments, first, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 1500])
def test_padding_changes_no_bit(chunked, backend, before):
    if backend == "torch":
        pytest.skip("a loop in Python")
    arguments, padded, cotangents = large_batch(chunked, before)
    with batch_invariant():
        results = [chunked.run(x, cotangents=cotangents) for x in (arguments, padded)]
    assert_identical(*({n: x for n, x in each.items() if n in TOKENWISE} for each in results))


@pytest.mark.emulated
def test_padding_changes_no_kernel_under_batch_invariance(chunked, backend, launched):
    if backend == "torch":
        pytest.skip("it has no kernels")
    arguments = chunked.packed((70, 3), states=False)
    cotangents = chunked.cotangents(arguments)

    def kernels(empty):
        launched.clear()
        padded = arguments | {"cu_seqlens": padded_offsets((70, 3), 0, empty)}
        with batch_invariant():
            chunked.run(padded, cotangents=cotangents)
        return [*launched]

    # Both take the wide scans, and only the first has enough sequences for laps.
    assert kernels(2046) == kernels(300) != []


@pytest.mark.emulated
@pytest.mark.usefixtures("launched")
def test_padding_takes_little_memory(chunked, backend):
    if backend == "torch":
        pytest.skip("on a device it cannot read the lengths")
    heads = {"heads": 8} if chunked.family == "diagonal" else {"key_heads": 8, "value_heads": 8}
    sizes = heads | {"key_dim": 128, "value_dim": 128}
    arguments = chunked.packed((2048, 2048), states=False, **sizes)
    cotangents = chunked.cotangents(arguments)

    def peak(empty):
        padded = arguments | {"cu_seqlens": padded_offsets((2048, 2048), 0, empty)}
        return peak_mib(lambda: chunked.run(padded, cotangents=cotangents), DEVICE)

    assert peak(2046) <= 1.3 * peak(0)
