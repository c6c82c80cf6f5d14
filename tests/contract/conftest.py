"""Every test here runs for each operator's record, on each back end that has kernels for it."""

from typing import NamedTuple

import pytest
import torch
from support.backends import COSTLY, forcing
from support.helpers import DEVICE, ON_GPU, assert_within_bounds

from fastweight.runtime.settings import BACKEND
from fastweight.testing.accuracy import random_cotangents
from fastweight.testing.records import RECORDS

# The sizes that the engines' own tests have too, so that they share their kernels.
_SIZES = {
    "chunked": {},
    "diagonal": {"key_dim": 64, "value_dim": 64, "state_v_first": False},
    "kda": dict.fromkeys(("key_dim", "value_dim"), 64 if ON_GPU else 16),  # slow to interpret
    "layer": {"key_dim": 32, "value_dim": 16},
    "pool": {"key_dim": 32, "value_dim": 16},
    "recurrent": {"key_dim": 32 if ON_GPU else 16, "value_dim": 16},
    "serving": {"key_dim": 32, "value_dim": 16},
}
_DELTA_RULES = "chunked", "kda"  # families. Their Hopper kernels take heads of 128
_ON_HOPPER = *_DELTA_RULES, "diagonal"
_FUSED = {"fused": True, "state_v_first": True}
# Options that take other paths: changes to the case, and then to the arguments.
_VARIANTS = {
    "fused": ("chunk_gated_delta_rule", _FUSED, {}),
    # With two heads, the gradients that have one number for each can be near zero by chance.
    "fused kda": ("fused_recurrent_kda", _FUSED | {"value_heads": 3}, {}),
    "bounded kda": ("chunk_kda", _FUSED | {"lower_bound": -5.0, "value_heads": 3}, {}),
    "sigmoid norm": ("rms_norm_gated", {}, {"activation": "sigmoid", "weight": None}),
    "drafts of kda": ("serve_gated_delta_mixer", {"draft": True, "channel_gate": True}, {}),
    "abc": ("chunk_gsa", {}, {"g": None, "checkpoint_level": 0}),
}


class Subject(NamedTuple):
    name: str
    changes: dict
    options: dict

    @property
    def family(self):
        return RECORDS[self.name].family

    @property
    def serves(self):
        """Whether it is for inference only."""
        return self.family in ("serving", "pool")

    @property
    def values(self):
        """The name of the argument whose dtype the output has."""
        return "qkv" if self.name.endswith("mixer") else "x" if self.family == "layer" else "v"

    def gate(self, arguments):
        """The name of the log gate, without which a test is skipped."""
        if self.values != "v":
            pytest.skip("it has no log gate")
        return "w" if "w" in arguments else "g"

    def packed(self, lengths, **changes):
        """`make` for a test of offsets, which is skipped for an operator that takes none."""
        if self.name == "rms_norm_gated":
            pytest.skip("it has no sequences")
        return self.make(lengths, **changes)

    def case(self, lengths=(3, 5), **changes):
        heads = {"heads": 2} if self.name.endswith("gla") else {}
        on_hopper = self.family in _DELTA_RULES and BACKEND.get() == "hopper"
        sizes = ({} if on_hopper else _SIZES[self.family]) | heads | self.changes
        return RECORDS[self.name].case.but(lengths=tuple(lengths), **sizes | changes)

    def make(self, lengths=(3, 5), **changes):
        """Arguments for a call."""
        return self.case(lengths, **changes).arguments(DEVICE) | self.options

    def run(self, arguments, wrap=lambda function: function, cotangents=None):
        """Its results, with gradients if it has any."""
        return self.case().run(arguments, wrap, cotangents)

    def cotangents(self, arguments):
        return {} if self.serves else random_cotangents(arguments)

    def assert_accurate(self, arguments, results=None):
        results = results or self.run(arguments)
        plain = {name: x for name, x in arguments.items() if name != "checkpoint_level"}
        return self.assert_close(arguments, results, self.case().exact(plain))

    def assert_close(self, arguments, results, exact):
        dtype = arguments[self.values].dtype
        slack = getattr(self.case(), "slack", 1) if dtype.itemsize == 2 else 1
        assert_within_bounds(results, exact, dtype, slack)
        return results


def pytest_generate_tests(metafunc):
    """`subject` is each operator. `variant` adds the variants, and `trained` drops serving."""
    subjects = {name: Subject(name, {}, {}) for name in RECORDS}
    variants = subjects | {label: Subject(*fields) for label, fields in _VARIANTS.items()}
    trained = {label: x for label, x in variants.items() if not x.serves}
    for fixture, chosen in {"subject": subjects, "variant": variants, "trained": trained}.items():
        if fixture in metafunc.fixturenames:
            runs = [
                pytest.param(x, backend, id=f"{label}-{backend}")
                for label, x in chosen.items()
                for backend in ("torch", "triton", "hopper")[: 2 + (x.family in _ON_HOPPER)]
            ]
            metafunc.parametrize((fixture, "backend"), runs, indirect=["backend"])


@pytest.fixture
def backend(request, monkeypatch):
    subject = next(x for x in request.node.callspec.params.values() if isinstance(x, Subject))
    is_slow = request.node.get_closest_marker("slow")
    # PyTorch's features reach every engine's kernels in the same way.
    is_repeated = request.path.stem == "test_pytorch_features" and subject.family != "chunked"
    is_costly = is_repeated or (is_slow and subject.family in COSTLY)
    is_wanted = ON_GPU or request.config.getoption("emulate_all")
    if request.param == "triton" and is_costly and not is_wanted:
        pytest.skip("needs a GPU, or --emulate-all")
    yield from forcing(request.param, monkeypatch)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
