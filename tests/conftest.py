"""Tests run on a GPU if there is one. Without one, Triton's interpreter runs the kernels."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from helpers import HAS_TRITON, ON_GPU

import fastweight

if HAS_TRITON and not ON_GPU:
    import interpreter  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("needs an 80 GB GPU")


def _forcing(name):
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    with fastweight.use_backend(name):
        yield name


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Runs the test on each back end."""
    yield from _forcing(request.param)


@pytest.fixture
def triton_backend():
    yield from _forcing("triton")


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_long_sequences.py")
