"""Every way that a scan can be spread over a GPU gives the same results."""

import dataclasses
import random

import pytest
import torch
from support.guards import as_on_a_device
from support.helpers import DEVICE, ON_GPU, assert_accurate, make, with_spare_tokens

pytest.importorskip("triton")

from fastweight import use_backend
from fastweight.engines.delta import triton_backend as kernels
from fastweight.engines.delta.config import Layer, choose_configs
from fastweight.engines.delta.schedule import ScanSchedule, schedule_scan
from fastweight.runtime.device import TARGETS, target_of
from fastweight.tiles.posts import Batch, Spacing


@pytest.fixture
def replan(monkeypatch, triton_backend):
    """Replaces a function that plans are made with."""

    return lambda name, function: monkeypatch.setattr(kernels, name, function)


def forced(variant=0, size=0, interval=None, shortest=None):
    def schedule(configs, *_):
        if variant >= len(configs) or (size and not configs[0].splits):
            pytest.skip("not used on this GPU")
        return ScanSchedule(variant, Spacing(interval or size, size, shortest or size))

    return schedule


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", [0, 1])
def test_scan_widths(replan, variant, dtype):
    replan("schedule_scan", forced(variant))
    assert_accurate(make([0, 300, 5], dtype=dtype, fused=variant == 1, state_v_first=variant == 1))


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (forced(size=3, interval=2), {}),
        (forced(1, size=2), {"dtype": "fp16", "fused": True, "state_v_first": True}),
        (forced(size=1), {"dims": (100, 100)}),
        (forced(size=2, interval=1, shortest=4), {"dims": (48, 48)}),
    ],
)
def test_segments(replan, schedule, options):
    replan("schedule_scan", schedule)
    arguments = make([0, 300, 5], **options)
    results = assert_accurate(arguments)
    assert torch.equal(results["final_state"][0], arguments["initial_state"][0])


@pytest.mark.parametrize(("variant", "size"), [(0, 1), (1, 2)])
def test_the_schedules_of_kda(replan, variant, size):
    replan("schedule_scan", forced(variant, size))
    assert_accurate(make([0, 140, 5], (1, 1), (64, 128), channel_gate=True, fused=True))


@pytest.mark.parametrize("seed", range(4))
def test_every_segment_is_taken_once(replan, seed):
    source = random.Random(seed)
    lengths = [source.choice([0, 1, 64, 65, 128, source.randint(1, 330)]) for _ in range(4)]
    size = source.randint(1, 3)
    replan("schedule_scan", forced(0, size, source.randint(1, size), source.randint(1, 4)))
    packed = seed > 0
    lengths = [*lengths, 200] if packed else [170, 170]
    arguments = make(lengths, (1, 1), (48, 48), packed=packed, states=seed < 3)
    assert_accurate(with_spare_tokens(arguments, 70) if packed else arguments)


def test_segments_keep_a_state_that_barely_changes(replan):
    replan("schedule_scan", forced(size=1))
    arguments = make([768], dims=(64, 64), packed=False)
    arguments |= {"g": torch.full_like(arguments["g"], -2e-5), "beta": arguments["beta"] * 1e-4}
    assert_accurate(arguments)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "gfx942"])
@pytest.mark.parametrize(
    ("dims", "dtype"), [((128, 128), "bf16"), ((256, 64), "bf16"), ((128, 32), "fp32")], ids=str
)
def test_the_tile_sizes_of_other_gpus(replan, target, dims, dtype):
    if ON_GPU and target_of(DEVICE).shared_memory < 2 * TARGETS["sm_89"].shared_memory:
        pytest.skip("they may not fit on this GPU")

    def configs(layer, _):
        (config,) = choose_configs(layer, TARGETS[target])
        # Pipelining narrow state blocks races on Hopper, which is why it never gets them.
        return (dataclasses.replace(config, state_stages=1),)

    replan("choose_configs", configs)
    assert_accurate(make([3, 67], dims=dims, dtype=dtype))


def test_long_sequences_with_few_heads_are_split_and_full_grids_are_not():
    def schedule(heads, sequences, chunks, rows=1, directions=1):
        configs = choose_configs(Layer(heads, heads, 128, 128, torch.bfloat16), TARGETS["sm_90"])
        return schedule_scan(
            configs, Batch(sequences, rows, 64 * chunks, 64), directions, True, 132
        )

    assert 0 < schedule(8, 1, 512).spacing.size < 512 / 4
    assert 0 < schedule(8, 1, 512, directions=2).spacing.size < 512 / 2
    assert schedule(8, 1, 4) == ScanSchedule(0, Spacing())
    assert schedule(32, 8, 512, rows=8) == ScanSchedule(1, Spacing())
    ragged = schedule(8, 40, 512).spacing  # of which one may have nearly all tokens
    assert 0 < ragged.interval < ragged.size < ragged.shortest < 512 / 4


def test_variants_share_their_workspace_layout():
    base, wide = choose_configs(Layer(16, 32, 128, 256, torch.bfloat16), TARGETS["sm_90"])
    assert dataclasses.replace(wide, value_block=64, scan_warps=4) == base


@pytest.mark.parametrize("dtype", ["bf16", "fp64"])
@pytest.mark.parametrize("kda", [False, True])
def test_the_pytorch_plan_for_offsets_on_a_device(dtype, kda):
    with use_backend("torch"), as_on_a_device():
        assert_accurate(make([0, 64, 0, 6, 130, 56, 0], dtype=dtype, fused=True, channel_gate=kda))
