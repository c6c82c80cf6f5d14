"""The Hopper back end is right however it spreads a batch, and steps aside when it must."""

import functools
import sys

import pytest
import torch
from support.helpers import (
    HAS_HOPPER,
    ON_GPU,
    assert_accurate,
    assert_identical,
    make,
    run,
    with_spare_tokens,
)
from torch._subclasses import FakeTensorMode

pytest.importorskip("triton")

from delta.test_memory import run_guarded

from fastweight import chunk_gated_delta_rule, use_backend
from fastweight.engines.delta import operator
from fastweight.engines.delta.hopper import backend
from fastweight.engines.delta.hopper.config import NARROW, WIDE
from fastweight.engines.delta.hopper.schedule import Load, Schedule, schedule_scans
from fastweight.runtime import backends, compile, plan
from fastweight.runtime.device import TARGETS
from fastweight.testing.check import backend_for

FUSED = {"fused": True, "state_v_first": True}


def emulated(*values):
    return pytest.param(*values, marks=pytest.mark.emulated)


def cut(width, parts):
    return Schedule((width,), cuts=12, least_parts=parts)


def force_schedule(monkeypatch, schedule, processors=4):
    monkeypatch.setattr(backend, "schedule_scans", lambda _: schedule)
    monkeypatch.setattr(backend, "multiprocessors_of", lambda _: processors)
    plan.forget_plans()


@pytest.fixture
def force(monkeypatch, hopper_backend):
    return functools.partial(force_schedule, monkeypatch)


@pytest.mark.parametrize("options", [emulated(FUSED), {}, {"dtype": "fp16"}], ids=str)
def test_both_widths_give_the_same_bits(force, options):
    arguments = make([0, 400], **options)  # long enough for every ring to wrap
    force(Schedule((WIDE,)))
    wide = assert_accurate(arguments)
    force(Schedule((NARROW,)))
    assert_identical(run(arguments), wide)


@pytest.mark.parametrize(("width", "processors"), [emulated(WIDE, 4), (NARROW, 8), (WIDE, 6)])
def test_a_relay_changes_no_bit(force, width, processors):
    arguments = make([130, 200, 0, 66])
    force(Schedule((WIDE,)), processors=2)  # one gang
    alone = assert_accurate(arguments)
    force(Schedule((width,)), processors=processors)
    assert_identical(run(arguments), alone)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        emulated(cut(WIDE, 3), {"lengths": [70, 0, 330, 129] if ON_GPU else [5, 0, 270]}),
        emulated(cut(NARROW, 4), {"lengths": [60, 193], **FUSED}),
        (cut(WIDE, 3), {"lengths": [70, 130], "dtype": "fp16"}),
        (cut(WIDE, 3), {"lengths": [130, 130], "packed": False}),
    ],
    ids=str,
)
def test_cuts(force, schedule, options):
    force(schedule)
    assert_accurate(make(**options))


@pytest.mark.parametrize("lengths", [[130], emulated([0, 130, 0, 64, 1])], ids=str)
def test_cuts_without_states(force, lengths):
    force(cut(WIDE, 3))
    arguments = make(lengths, packed=len(lengths) > 1)
    assert_accurate(arguments | {"initial_state": None, "output_final_state": False})


def test_cuts_keep_a_state_that_barely_changes(force):
    force(cut(WIDE, 12))
    arguments = make([768])
    arguments |= {"g": torch.full_like(arguments["g"], -2e-5), "beta": arguments["beta"] * 1e-4}
    assert_accurate(arguments)


@pytest.mark.parametrize(
    "offsets",
    [[0, 70, 140, 5000], emulated([200, 70, 3, 0]), [0, 200, 10, 200], [-9, 2**40, 0, 199]],
    ids=str,
)
def test_cuts_of_bad_offsets_stay_in_bounds(force, offsets):
    force(cut(WIDE, 3))
    arguments = make([130, 60, 10])
    arguments["cu_seqlens"].copy_(torch.tensor(offsets))
    assert run_guarded(arguments)["o"].shape == arguments["v"].shape


@pytest.mark.parametrize("heads", [emulated((3, 3)), (2, 4), emulated((1, 6)), (2, 8), (1, 5)])
def test_heads_add_up_their_gradients_of_q_and_k(force, heads):
    force(cut(WIDE, 2), processors=12)
    assert_accurate(with_spare_tokens(make([130, 3] if ON_GPU else [70], heads), 3))


@pytest.mark.emulated
def test_the_gradients_need_no_kept_states(force, monkeypatch):
    """Another back end may have run the forward pass, or it was a released operator's."""
    force(Schedule((WIDE,)), processors=6)
    arguments = make([200, 70])
    expected = run(arguments)
    with monkeypatch.context() as patches:
        patches.setattr(operator, "keeps_states", lambda *_: False)
        plan.forget_plans()
        assert_identical(run(arguments), expected)

    def decline(*_):
        raise backends.Declined

    monkeypatch.setattr(backend, "training_forward", decline)
    plan.forget_plans()
    assert_identical(run(arguments), expected)


@pytest.mark.emulated
def test_training_keeps_a_state_for_each_multiprocessor_at_most(hopper_backend):
    def kept_bytes(tokens):
        arguments, sizes = make([3], (4, 4), packed=False, states=False), []
        for name in "q", "k", "v", "g", "beta":
            shape = 1, tokens, *arguments[name].shape[2:]
            arguments[name] = arguments[name].new_empty(shape).requires_grad_()
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id)
        with FakeTensorMode(allow_non_fake_inputs=True), hooks:
            chunk_gated_delta_rule(**arguments)
        return sum(sizes) - sum(x.nbytes for x in arguments.values() if torch.is_tensor(x))

    assert 0 < kept_bytes(64) < kept_bytes(4096) == kept_bytes(16384) == 132 * 128 * 128 * 4


@pytest.mark.emulated
@pytest.mark.skipif(ON_GPU, reason="there `support.sanitize` has large ragged tensors")
def test_every_descriptor_starts_inside_a_tensor(force, monkeypatch):
    """A load outside its bounds touches its origin, which faults if nothing is mapped there."""
    tma, spans, origins = sys.modules["fastweight.tiles.hopper.names"].tma, [], []

    def start(kernel, grid, arguments, tensors, original=compile.Kernel.start):
        spans[:] = [x.untyped_storage() for x in tensors if torch.is_tensor(x)]
        original(kernel, grid, arguments, tensors)

    def describe(*arguments, original=tma.make_tensor_descriptor):
        at = (descriptor := original(*arguments)).origin
        origins.append(any(0 <= at - x.data_ptr() < x.nbytes() for x in spans))
        return descriptor

    force(Schedule((WIDE,)))
    monkeypatch.setattr(compile.Kernel, "start", start)
    monkeypatch.setattr(tma, "make_tensor_descriptor", describe)
    run(make([3]))
    assert set(origins) == {True}


def test_an_fp64_reference_does_not_skip_a_hopper_test(hopper_backend):
    try:
        with use_backend("torch"):
            o, _ = chunk_gated_delta_rule(**make([3], dtype="fp64"))
    except pytest.skip.Exception:
        pytest.fail("the comparisons with fp64 chunks would never run")
    assert o.dtype == torch.float64


def test_only_launches_that_may_have_work_are_made():
    def schedule(heads, sequences, chunks, rows=1, may_cut=True):
        return schedule_scans(Load(rows, chunks, sequences, heads, False, 132, may_cut))

    assert schedule(32, 8, 64, rows=8) == Schedule((WIDE,))
    assert schedule(8, 1, 4) == schedule(8, 1, 512, may_cut=False) == Schedule((NARROW,))
    assert schedule(8, 1, 512).cuts >= 16
    assert schedule(32, 8, 512).cuts >= 3  # one may hold nearly all tokens
    assert schedule(64, 8, 512) == Schedule((WIDE, NARROW))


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
