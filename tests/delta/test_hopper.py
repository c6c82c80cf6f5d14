"""The Hopper back end is right however it spreads a batch, and steps aside when it must."""

import pytest
import torch
from support.helpers import HAS_HOPPER, ON_GPU, assert_accurate, assert_identical, make, run

pytest.importorskip("triton")

from delta.test_memory import run_guarded

from fastweight import chunk_gated_delta_rule, use_backend
from fastweight.engines.delta.hopper import backend
from fastweight.engines.delta.hopper.config import NARROW, WIDE
from fastweight.engines.delta.hopper.schedule import (
    UNCUT,
    Load,
    Schedule,
    schedule_scans,
    size_slabs,
)
from fastweight.runtime import backends, plan
from fastweight.runtime.device import TARGETS
from fastweight.testing.check import backend_for

FUSED = {"fused": True, "state_v_first": True}


def emulated(*values):
    return pytest.param(*values, marks=pytest.mark.emulated)


@pytest.fixture
def force(monkeypatch, hopper_backend):
    def force(schedule, slabs=1):
        def size(load, group, _):
            return -(-load.heads // group // slabs) * group if load.backward else load.heads

        monkeypatch.setattr(backend, "schedule_scans", lambda *_, **__: schedule)
        monkeypatch.setattr(backend, "size_slabs", size)
        plan.forget_plans()

    return force


@pytest.mark.parametrize(
    "options",
    [emulated(FUSED), {}, {"dtype": "fp16"}],
    ids=str,
)
def test_both_widths_give_the_same_bits(force, options):
    arguments = make([0, 400], **options)  # long enough for every ring to wrap
    force(Schedule(WIDE))
    wide = assert_accurate(arguments)
    force(Schedule(NARROW))
    assert_identical(run(arguments), wide)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        emulated(Schedule(WIDE, 2, 2), {"lengths": [70, 0, 330, 129] if ON_GPU else [5, 0, 270]}),
        emulated(Schedule(NARROW, 1, 3), {"lengths": [60, 193], **FUSED}),
        (Schedule(WIDE, 1, 1), {"lengths": [70, 130], "dtype": "fp16"}),
        (Schedule(WIDE, 1, 1), {"lengths": [130, 130], "packed": False}),
    ],
    ids=str,
)
def test_cuts(force, schedule, options):
    force(schedule)
    assert_accurate(make(**options))


def test_cuts_without_states(force):
    force(Schedule(WIDE, 1, 1))
    assert_accurate(
        make([130], packed=False) | {"initial_state": None, "output_final_state": False}
    )


def test_cuts_keep_a_state_that_barely_changes(force):
    force(Schedule(WIDE, 1, 1))
    arguments = make([768])
    arguments |= {"g": torch.full_like(arguments["g"], -2e-5), "beta": arguments["beta"] * 1e-4}
    assert_accurate(arguments)


@pytest.mark.parametrize(
    "offsets",
    [[0, 70, 140, 5000], emulated([200, 70, 3, 0]), [0, 200, 10, 200], [-9, 2**40, 0, 199]],
    ids=str,
)
def test_cuts_of_bad_offsets_stay_in_bounds(force, offsets):
    force(Schedule(WIDE, 1, 1))
    arguments = make([130, 60, 10])
    arguments["cu_seqlens"].copy_(torch.tensor(offsets))
    assert run_guarded(arguments)["o"].shape == arguments["v"].shape


@pytest.mark.parametrize("heads", [emulated((3, 3)), emulated((2, 4)), (2, 6)])
def test_two_slabs(force, heads):
    force(Schedule(WIDE, 1, 1), slabs=2)
    assert_accurate(make([130, 3] if ON_GPU else [70], heads))


def test_an_fp64_reference_does_not_skip_a_hopper_test(hopper_backend):
    try:
        with use_backend("torch"):
            o, _ = chunk_gated_delta_rule(**make([3], dtype="fp64"))
    except pytest.skip.Exception:
        pytest.fail("the comparisons with fp64 chunks would never run")
    assert o.dtype == torch.float64


def test_the_cost_model():
    def schedule(heads, sequences, chunks, ragged=False, may_cut=True):
        return schedule_scans(Load(sequences, chunks, heads, False, 132, may_cut), ragged)

    assert schedule(32, 8, 64) == Schedule(WIDE)
    assert schedule(8, 1, 4) == Schedule(NARROW)
    assert schedule(8, 1, 512).size <= 64
    assert schedule(8, 1, 512, may_cut=False) == Schedule(NARROW)
    assert 64 < schedule(32, 8, 64, ragged=True).limit < UNCUT  # one may hold nearly all tokens


def test_slabs_halve_the_workspace_unless_they_idle_the_gpu():
    def slab(sequences, chunks, heads=32, group=2):
        return size_slabs(Load(sequences, chunks, heads, True, 132, True), group, group == 2)

    assert slab(8, 64) == 16
    assert slab(1, 512) == slab(1, 8, group=4) == 32
    assert slab(1, 512, heads=9, group=3) == 6


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"fused": True}, "hopper"),
        ({"dtype": "fp16"}, "hopper"),
        ({"dims": (128, 64)}, "triton"),
        ({"dims": (128, 128), "dtype": "fp32"}, "triton"),
        ({"dtype": "fp16", "fused": True}, "triton"),
    ],
    ids=str,
)
def test_other_layers_go_to_the_triton_kernels(options, chosen):
    arguments = make([3], **options)
    with use_backend("hopper"):
        assert backend_for(chunk_gated_delta_rule, **arguments) == chosen
    with use_backend("auto"):
        assert backend_for(chunk_gated_delta_rule, **arguments) == (chosen if ON_GPU else "torch")


def test_other_gpus_are_refused(hopper_backend, monkeypatch):
    monkeypatch.setattr(backends, "target_of", lambda device: TARGETS["sm_80"])
    with pytest.raises(ValueError, match=r"q: on the hopper back end, .*architecture 90, got 80"):
        chunk_gated_delta_rule(**make([3]))
