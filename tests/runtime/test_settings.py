"""`use_backend` and `batch_invariant`, across threads and under `torch.compile`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import ON_GPU, make

from fastweight import batch_invariant, chunk_gated_delta_rule, use_backend
from fastweight.ops import delta
from fastweight.runtime.settings import BACKEND, INVARIANCE
from fastweight.testing.check import backend_for

each_setting = pytest.mark.parametrize(
    ("block", "setting", "first", "second"),
    [(use_backend, BACKEND, "torch", "triton"), (batch_invariant, INVARIANCE, True, False)],
    ids=["use_backend", "batch_invariant"],
)


@pytest.fixture
def threads():
    """Two functions, each of which makes a call on a thread of its own."""
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in (a, b)]


@each_setting
def test_blocks_that_overlap_on_two_threads(threads, block, setting, first, second):
    (a, b), of_a, of_b = threads, block(first), block(second)

    def seen():
        return a(setting.get), b(setting.get), setting.get()

    a(of_a.__enter__)
    assert seen() == (first, first, first)
    b(of_b.__enter__)
    assert seen() == (first, second, second)
    a(of_a.__exit__, None, None, None)
    assert seen() == (second, second, second)
    b(of_b.__exit__, None, None, None)
    assert seen() == (None, None, None)


@each_setting
def test_blocks_end_in_any_order_and_on_any_thread(threads, block, setting, first, second):
    outer, inner = block(first), block(second)
    outer.__enter__()
    inner.__enter__()
    outer.__exit__(None, None, None)
    assert setting.get() == second
    threads[0](inner.__exit__, None, None, None)
    assert setting.get() is None


@each_setting
def test_an_error_ends_a_block(block, setting, first, second):
    with block(first):
        with pytest.raises(KeyError), block(second):
            raise KeyError
        assert setting.get() == first


def test_a_block_that_opens_during_planning_does_not_reach_the_plan(threads, monkeypatch):
    arguments, block = make([3], dtype="fp64"), use_backend("triton")  # which refuses fp64

    def interrupted(*given, original=delta.checked_problem, **named):
        threads[0](block.__enter__)
        return original(*given, **named)

    monkeypatch.setattr(delta, "checked_problem", interrupted)
    try:
        assert backend_for(chunk_gated_delta_rule, **arguments) == "torch"
    finally:
        block.__exit__(None, None, None)


def test_compiled_code_follows_its_own_thread(threads):
    torch.compiler.reset()
    compiled = torch.compile(chunk_gated_delta_rule, backend="aot_eager", fullgraph=True)
    arguments, own = make([3], dtype="fp64"), use_backend("torch")
    compiled(**arguments)
    threads[0](own.__enter__)
    with use_backend("triton"):
        with pytest.raises(ValueError, match="triton back end"):
            compiled(**arguments)
        assert threads[0](lambda: compiled(**arguments))[0].dtype == torch.float64
    threads[0](own.__exit__, None, None, None)


def test_a_block_inside_compiled_code():
    def function(**arguments):
        with batch_invariant(), use_backend("torch"):
            return chunk_gated_delta_rule(**arguments)

    torch.compiler.reset()
    arguments = make([3], dtype="fp64")
    with use_backend("triton"):
        o, _ = torch.compile(function, backend="aot_eager", fullgraph=True)(**arguments)
        assert (BACKEND.get(), INVARIANCE.get()) == ("triton", None)
    assert torch.equal(o, function(**arguments)[0])


def chosen():
    return backend_for(chunk_gated_delta_rule, **make([3], dtype="fp32"))


def test_a_block_overrides_the_variable(triton_backend, monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_BACKEND", "torch")
    assert chosen() == "triton"
    with use_backend("auto"):
        assert chosen() == ("triton" if ON_GPU else "torch")
    assert chosen() == "triton"


def test_the_variable_is_read_at_every_call(monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_BACKEND", "torch")
    assert chosen() == "torch"
    monkeypatch.setenv("FASTWEIGHT_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"FASTWEIGHT_BACKEND: expected one of .*, got 'cuda'"):
        chunk_gated_delta_rule(**make([3], dtype="fp32"))


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="got 'fast'"), use_backend("fast"):
        pass
