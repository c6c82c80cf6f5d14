"""Tests run on a GPU if there is one. Without one, the kernels are interpreted or emulated."""

import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from support.backends import forcing
from support.helpers import HAS_TRITON, ON_GPU

from fastweight.runtime import backends, plan
from fastweight.runtime.buffer import buffers_in

if HAS_TRITON and not ON_GPU:
    from support import emulator  # noqa: F401


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-all",
        action="store_true",
        help="without a GPU, skip no test that can be interpreted or emulated",
    )
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="take every offline case to machine code, for every target",
    )


def _is_emulated(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return not ON_GPU and (parameters.get("backend") == "hopper" or "force" in item.fixturenames)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    wanted = item.get_closest_marker("emulated") or item.config.getoption("emulate_all")
    if _is_emulated(item) and not wanted:
        pytest.skip("needs a Hopper GPU, or --emulate-all")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("needs an 80 GB GPU")


def _call_as_declared(function, arguments, results, tensors, original=plan._call):
    """Kernels and fakes rely on what a plan was told of a PyTorch function's results."""
    original(function, arguments, results, tensors)
    for buffer in buffers_in(results) if function.__name__ != "_prefill" else ():
        made = tensors[buffer.index]
        assert (made.shape, made.dtype) == (buffer.shape, buffer.dtype), function


@pytest.fixture(autouse=True)
def _fresh_plans(monkeypatch):
    """A plan made under one test's patches must not serve another."""
    monkeypatch.setattr(plan, "_call", _call_as_declared)
    plan.forget_plans()
    backends.warn_once.cache_clear()


@pytest.fixture(params=["torch", "triton", "hopper"])
def backend(request, monkeypatch):
    """Runs the test on each back end that serves its layer."""
    yield from forcing(request.param, monkeypatch)


@pytest.fixture(params=["triton", "hopper"])
def kernel_backend(request, monkeypatch):
    yield from forcing(request.param, monkeypatch)


@pytest.fixture(params=["torch", "triton"])
def portable_backend(request, monkeypatch):
    """The back ends of the recurrent, serving and diagonal-decay functions."""
    yield from forcing(request.param, monkeypatch)


@pytest.fixture
def triton_backend(monkeypatch):
    yield from forcing("triton", monkeypatch)


@pytest.fixture
def hopper_backend(monkeypatch):
    yield from forcing("hopper", monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Emulating is slow. The longest tests start first, so that workers finish together."""
    for item in items:
        if _is_emulated(item):
            item.add_marker("slow")
    longest = "test_offline_compile.py", "test_launches.py", "test_long_sequences.py"
    items.sort(key=lambda item: item.path.name not in longest)
