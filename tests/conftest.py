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

from helpers import HAS_HOPPER, HAS_TRITON, ON_GPU

import fastweight
from fastweight.engines.delta import operator
from fastweight.runtime.backends import choose_backend

if HAS_TRITON and not ON_GPU:
    import emulator  # noqa: F401


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-all",
        action="store_true",
        help="without a GPU, skip no test of the Hopper kernels",
    )
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="take every offline case to machine code, for every target",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    slow = not ON_GPU and (parameters.get("backend") == "hopper" or "force" in item.fixturenames)
    if (
        slow
        and not item.get_closest_marker("emulated")
        and not item.config.getoption("emulate_all")
    ):
        pytest.skip("needs a Hopper GPU, or --emulate-all")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("needs an 80 GB GPU")


def _forcing(name, monkeypatch):
    if name != "torch" and not HAS_TRITON:
        pytest.skip("needs Triton")
    if name == "hopper":
        if not HAS_HOPPER:
            pytest.skip("needs a Hopper GPU")
        monkeypatch.setattr(operator, "choose_backend", _skip_if_unfit)
    with fastweight.use_backend(name):
        yield name


def _skip_if_unfit(forced, q, max_key_dim, fits_hopper):
    """Calls that force another back end, as an fp64 reference does, go ahead."""
    if forced == "hopper" and not fits_hopper:
        pytest.skip("not a layer for the Hopper kernels")
    return choose_backend(forced, q, max_key_dim, fits_hopper)


@pytest.fixture(params=["torch", "triton", "hopper"])
def backend(request, monkeypatch):
    """Runs the test on each back end that serves its layer."""
    yield from _forcing(request.param, monkeypatch)


@pytest.fixture(params=["triton", "hopper"])
def kernel_backend(request, monkeypatch):
    yield from _forcing(request.param, monkeypatch)


@pytest.fixture(params=["torch", "triton"])
def step_backend(request, monkeypatch):
    """The back ends of the recurrent, serving and diagonal-decay functions."""
    yield from _forcing(request.param, monkeypatch)


@pytest.fixture
def triton_backend(monkeypatch):
    yield from _forcing("triton", monkeypatch)


@pytest.fixture
def hopper_backend(monkeypatch):
    yield from _forcing("hopper", monkeypatch)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_long_sequences.py")
