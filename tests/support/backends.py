"""Forcing a back end for the length of a test."""

import importlib
from dataclasses import replace

import pytest
from support.helpers import HAS_HOPPER, HAS_TRITON

import fastweight
from fastweight.engines.delta.config import fits_hopper

COSTLY = "kda", "layer", "pool"  # families that a run without a GPU checks in part, to save time
_UNFIT = "not a layer for the Hopper kernels"


def forcing(name, monkeypatch):
    if name != "torch" and not HAS_TRITON:
        pytest.skip("needs Triton")
    if name == "hopper":
        if not HAS_HOPPER:
            pytest.skip("needs a Hopper GPU")
        for engine in "delta", "kda":
            module = f"fastweight.engines.{engine}.hopper.backend"
            monkeypatch.setattr(f"{module}.fits_hopper", _skip_if_unfit)
        diagonal = importlib.import_module("fastweight.engines.diagonal.hopper.backend")
        fits = diagonal.fits_hopper
        monkeypatch.setattr(diagonal, "fits_hopper", lambda p: fits(p) or pytest.skip(_UNFIT))
    with fastweight.use_backend(name):
        yield name


def _skip_if_unfit(layer):
    """A call that is only off its boundaries goes ahead, and so does one on another back end."""
    if not fits_hopper(replace(layer, aligned=True)):
        pytest.skip(_UNFIT)
    return fits_hopper(layer)
