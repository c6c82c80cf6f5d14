"""A kernel that does not compile costs its own calls alone: one try, and one warning."""

import importlib
import logging
import time
import warnings
from unittest import mock

import pytest
from support.helpers import DEVICE, HAS_HOPPER, ON_GPU, assert_within_bounds

from fastweight import use_backend
from fastweight.runtime import backends, compile, plan
from fastweight.runtime.compile import CompileError
from fastweight.testing.check import backend_for, check
from fastweight.testing.records import RECORDS

pytest.importorskip("triton")

ENGINES = {
    "chunk_gated_delta_rule": {"key_dim": 64, "value_dim": 64},
    "fused_recurrent_gated_delta_rule_update": {"key_dim": 32, "value_dim": 16},
    "chunk_rwkv6": {"key_dim": 48},
}
each_engine = pytest.mark.parametrize("name", ENGINES)


def case_of(name, lengths=(5,), **changes):
    return RECORDS[name].case.but(lengths=lengths, **ENGINES[name] | changes)


def assert_accurate(case):
    arguments = case.arguments(DEVICE)
    assert_within_bounds(case.run(arguments), case.exact(arguments), arguments["v"].dtype)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """The interpreter is chosen unasked, and every kernel is new."""

    def choose(requested, *first, original=backends.kernel_backends):
        return original("hopper" if requested == "auto" and not ON_GPU else requested, *first)

    monkeypatch.setattr(backends, "kernel_backends", choose)
    monkeypatch.setattr(compile, "KERNELS", {})


@pytest.fixture
def refuse(monkeypatch):
    """Makes the compiler fail on the kernels that a function picks, and lists those tries."""
    tries = []

    def refuse(picks):
        def compile_some(kernels, original=compile._compile):
            for kernel in kernels:
                if picks(kernel):
                    tries.append(kernel)
                    kernel.failure = CompileError("ptxas miscompiled a kernel, at 0x60")
            if ON_GPU and (others := [kernel for kernel in kernels if not kernel.failure]):
                original(others)
            for kernel in kernels:
                kernel.is_built = True

        def unbuilt(kernel, *arguments, original=compile.Kernel.__init__):
            original(kernel, *arguments)
            kernel.is_built = False

        monkeypatch.setattr(compile, "_compile", compile_some)
        monkeypatch.setattr(compile.Kernel, "__init__", unbuilt)
        return tries

    return refuse


@each_engine
def test_a_refused_kernel_is_tried_once_and_warns_once(refuse, name):
    tries = refuse(lambda kernel: True)
    with pytest.warns(UserWarning, match="slower PyTorch back end.*0x60") as warned:
        [assert_accurate(case_of(name, lengths)) for lengths in ((5,), (5,), (7, 2))]
    assert sum("fastweight" in str(warning.message) for warning in warned) == 1
    assert len(tries) == len(set(tries)) > 0


@each_engine
def test_a_forced_back_end_raises(refuse, name):
    refuse(lambda kernel: True)
    case = case_of(name)
    for _ in range(2):
        with use_backend("triton"), pytest.raises(CompileError, match="0x60"):
            case.run(case.arguments(DEVICE))


def test_a_refused_kernel_that_a_call_does_not_need_costs_it_nothing(refuse):
    refuse(lambda kernel: kernel.function.__name__ == "walk_decays")
    chunked, walked = case_of("chunk_rwkv6"), case_of("chunk_rwkv6", recurrent=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backend_for(chunked.operator, **chunked.arguments(DEVICE)) == "triton"
    with pytest.warns(UserWarning, match="slower PyTorch"):
        assert backend_for(walked.operator, **walked.arguments(DEVICE)) == "torch"


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
def test_a_refused_hopper_layer_leaves_the_others_on_hopper(refuse):
    refuse(lambda x: x.function.__name__ == "fused_forward" and x.variant.config.state_v_first)
    good = RECORDS["chunk_gated_delta_rule"].case.but(lengths=(3,))
    bad = good.but(fused=True, state_v_first=True)
    with pytest.warns(UserWarning, match="not using its Hopper back end"):
        assert backend_for(bad.operator, **bad.arguments(DEVICE)) == "triton"
    assert backend_for(good.operator, **good.arguments(DEVICE)) == "hopper"
    with use_backend("hopper"), pytest.raises(CompileError):
        bad.run(bad.arguments(DEVICE))


@each_engine
def test_kernels_that_do_not_import(monkeypatch, name):
    def broken(module, original=importlib.import_module):
        if module.startswith("fastweight.engines"):
            raise AttributeError("module 'triton.language' has no attribute 'dot'")
        return original(module)

    monkeypatch.setattr(backends, "_module", backends._module.__wrapped__)
    monkeypatch.setattr(importlib, "import_module", broken)
    with pytest.warns(UserWarning, match="slower PyTorch back end.*no attribute 'dot'"):
        assert_accurate(case_of(name))
    with use_backend("triton"), pytest.raises(CompileError, match="no attribute 'dot'"):
        assert_accurate(case_of(name))


def test_a_long_compile_is_announced_once(monkeypatch, caplog):
    compile._announce.cache_clear()
    monkeypatch.setattr(compile, "_compile", lambda kernels: time.sleep(0.3))
    with caplog.at_level(logging.WARNING, "fastweight"):
        plan.compile_kernels([mock.Mock(is_built=False)])
        assert not caplog.records
        monkeypatch.setattr(compile, "_PATIENCE", 0)
        for _ in range(2):
            plan.compile_kernels([mock.Mock(is_built=False)])
    assert ["compiling" in record.message for record in caplog.records] == [True]


def test_check_fails_where_a_kernel_does_not_compile(refuse, capsys):
    refuse(lambda kernel: True)
    name = "fused_recurrent_gated_delta_rule_update"
    assert not check([case_of(name)], DEVICE)
    assert "FAILED (CompileWarning: fastweight is using its slower" in capsys.readouterr().out
