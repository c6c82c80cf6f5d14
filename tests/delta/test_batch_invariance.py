"""In the batch-invariant mode, a sequence's results do not depend on the rest of its batch."""

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, assert_accurate, assert_identical, make, part_of, run

from fastweight import batch_invariant, chunk_gated_delta_rule
from fastweight.runtime import backends
from fastweight.testing.accuracy import random_cotangents

PARAMETERS = ("dA_log", "ddt_bias")
# On a GPU, alone the first would be split in time, and together they take the wide scans.
LENGTHS = [5000, 0, *[37] * 80, 700] if ON_GPU else [70, 0, 5]


def without_parameters(results):
    return {name: x for name, x in results.items() if name not in PARAMETERS}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.emulated
def test_alone_equals_packed(backend, fused):
    arguments = make(LENGTHS, fused=fused, state_v_first=fused)
    cotangents = random_cotangents(arguments)
    with batch_invariant():
        together = run(arguments)
        for n in 0, len(LENGTHS) - 1:
            place = LENGTHS, n
            for packing in None, torch.tensor([0, LENGTHS[n]], device=DEVICE):
                own = arguments | part_of(arguments, *place) | {"cu_seqlens": packing}
                alone = run(own, cotangents=part_of(cotangents, *place))
                assert_identical(without_parameters(alone), part_of(together, *place))


@pytest.mark.parametrize("packed", [False, True])
def test_the_pytorch_back_end_joins_the_sequences_again(packed):
    with batch_invariant():
        assert_accurate(make([67, 67], dtype="fp64", fused=True, packed=packed))


@pytest.fixture
def seen(monkeypatch):
    """Whether each pass was batch-invariant."""
    modes = []

    def noting(job, p, *others, original=backends.in_pytorch, **keywords):
        p.v.plan.compute(modes.append, bool(p.batch_invariant))
        return original(job, p, *others, **keywords)

    monkeypatch.setattr(backends, "in_pytorch", noting)
    return modes


@pytest.mark.parametrize("compiled", [False, True])
def test_the_context_overrides_the_environment(monkeypatch, seen, compiled):
    torch.compiler.reset()
    function = torch.compile(
        chunk_gated_delta_rule, backend="aot_eager", fullgraph=True, disable=not compiled
    )
    arguments = make([3], dtype="fp64")
    function(**arguments)
    with batch_invariant():
        function(**arguments)
    monkeypatch.setenv("FASTWEIGHT_BATCH_INVARIANT", "1")
    function(**arguments)
    with batch_invariant(False):
        function(**arguments)
    assert seen == [False, True, True, False]


def test_a_backward_pass_keeps_the_mode_of_its_forward_pass(seen):
    arguments = make([3], dtype="fp64")
    arguments["v"].requires_grad_()
    with batch_invariant():
        o, _ = chunk_gated_delta_rule(**arguments)
    o.sum().backward()
    assert seen == [True, True]


def test_bad_settings(monkeypatch):
    with pytest.raises(ValueError, match="enabled: expected True or False"), batch_invariant("no"):
        pass
    monkeypatch.setenv("FASTWEIGHT_BATCH_INVARIANT", "yes")
    with pytest.raises(ValueError, match="FASTWEIGHT_BATCH_INVARIANT: expected 0 or 1, got 'yes'"):
        chunk_gated_delta_rule(**make([3], dtype="fp64"))
