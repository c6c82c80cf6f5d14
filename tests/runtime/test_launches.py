"""The real way to a launch, and the public ways that stand in for private names."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.helpers import python

from fastweight.runtime import unstable
from fastweight.testing.records import RECORDS


@pytest.mark.slow
def test_the_driver_gets_what_triton_itself_would_give_it():
    pytest.importorskip("triton")
    launched = python("-m", "runtime.launches").stdout.split()
    assert launched == [
        "walk_tokens",
        *("norm_factors", "schedule_works", "fused_forward", "chain_maps"),
        *("fused_forward", "fused_forward"),
        *("walk_decays", "walk_decays"),
    ]


def test_a_launcher_that_changed_is_not_used():
    def launcher(**fields):
        metadata = SimpleNamespace(global_scratch_size=0)
        compiled = SimpleNamespace(function=1, metadata=metadata, **fields)
        return unstable.direct_launcher(compiled, torch.device("cuda", 0), ())

    with mock.patch.object(unstable, "current_stream", return_value=0):
        assert launcher(run=lambda *_: None, packed_metadata=())
        assert not launcher(run=lambda *_: None)
        assert not launcher(run=lambda grid, arguments: None, packed_metadata=())


def test_a_torch_without_any_private_name():
    """They are hidden from this library alone, as torch needs them."""
    script = """
import operator, torch
real = operator.attrgetter
hidden = []

def attrgetter(path, *others):
    if "._" in f".{path}":
        hidden.append(path)
        return real("no_such_name")
    return real(path, *others)

operator.attrgetter = attrgetter
import fastweight
from fastweight.testing.check import check
from fastweight.testing.records import RECORDS
from fastweight.runtime import unstable
unstable.allocator(torch.device("cpu"))
operator.attrgetter = real
assert len(hidden) > 10 and unstable.is_intercepted()
assert check([record.case.but(lengths=(3, 2)) for record in RECORDS.values()], torch.device("cpu"))
x = torch.ones(4)
assert unstable.share_memory(x, x[2:]) and not unstable.share_memory(x, x + 1)
"""
    assert f"All {len(RECORDS)} agree" in python("-c", script).stdout
