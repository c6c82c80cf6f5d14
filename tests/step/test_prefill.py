"""Prefill from and into a pool, in one pass and composed, however the scan is spread."""

import pytest
import torch
from support.guards import Guarded, inside_plans, unchecked_values
from support.helpers import with_spare_tokens
from support.pools import FUSED, POOL, SLOTS, assert_states, assert_update, indices, make_update

pytest.importorskip("triton")

from delta.test_hopper import cut, force_schedule
from delta.test_schedules import forced, kernels

from fastweight.engines.delta.hopper.config import NARROW, WIDE
from fastweight.plugins import rules
from fastweight.runtime import compile
from fastweight.testing.serving import exact_tree

LENGTHS = [130, 0, 70, 5, 64]


def assert_prefills(lengths=LENGTHS, wanted=(128, 0, 64, 0, 64), **layer):
    """The second sequence is empty, the third is padding, and the fourth starts afresh."""
    slots = [2, 2, -1, 0, 4][: len(lengths)]
    a = make_update(lengths, slots, **{"dims": (128, 128)} | FUSED | layer)
    meant = {POOL: a[POOL].clone()}
    meant[POOL][0], a[POOL][0] = 0, torch.nan if len(lengths) > 3 else 0
    states, guarded = exact_tree(a | meant)[1], Guarded()
    checkpoints = guarded.guard(a[POOL][: len(lengths)].float()).fill_(1)

    def call(**a):
        given = with_spare_tokens(a, 3)
        out, pool = guarded.guard(given["v"]), guarded.guard(a[POOL]).copy_(a[POOL])
        with unchecked_values(), inside_plans(guarded):
            rules.prefill(
                tuple(given[name] for name in ("q", "k", "v", "g", "beta")),
                (a["A_log"], a["dt_bias"], a.get("lower_bound"), False),
                *(out, pool, a[SLOTS], a["cu_seqlens"]),
                continues=a[SLOTS] != 0,
                checkpoints=checkpoints,
                checkpoint_tokens=indices(wanted),
                least_tokens=1,
            )
        assert not out[:, -3:].any()
        a[POOL].copy_(pool)
        return out[:, :-3]

    assert_update(a, call, meant)
    kept = {n: states[n][t - 1] for n, t in enumerate(wanted) if 0 < t < lengths[n] and t % 64 == 0}
    assert_states(checkpoints, torch.ones_like(checkpoints), kept, a["v"].dtype)
    guarded.assert_margins_untouched()


@pytest.mark.emulated
def test_in_one_pass(backend, monkeypatch):
    launched, start = [], compile.Kernel.start
    monkeypatch.setattr(
        compile.Kernel, "start", lambda x, *rest: launched.append(x) or start(x, *rest)
    )
    assert_prefills()
    scans = [x for x in launched if x.function.__name__.endswith("_forward")]
    assert len(scans) == (backend != "torch")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        {"channel_gate": True, "lower_bound": -5.0, "dims": (48, 20)},
        {"dtype": "fp32", "dims": (32, 16)},
        {"pool_dtype": torch.bfloat16, "dims": (64, 64)},
    ],
    ids=str,
)
def test_other_layers(portable_backend, layer):
    assert_prefills(wanted=(64, 64, 65, -64, 0), **layer)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_the_hopper_kernels_of_kda(hopper_backend, bound):
    assert_prefills(channel_gate=True, lower_bound=bound)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [64, 256])
def test_segments(triton_backend, monkeypatch, tokens):
    monkeypatch.setattr(kernels, "schedule_scan", forced(size=1))
    assert_prefills([330], [tokens], dims=(64, 64))


@pytest.mark.emulated
@pytest.mark.slow
@pytest.mark.parametrize(("variant", "tokens"), [(WIDE, 64), (NARROW, 192)])
def test_cuts(hopper_backend, monkeypatch, variant, tokens):
    force_schedule(monkeypatch, cut(variant, 3))
    assert_prefills([270], [tokens])
