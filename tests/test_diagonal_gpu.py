"""Promises for the diagonal family that need a GPU."""

import pytest
import torch
from diagonal import assert_close_to_fp64_chunks, each_model, gate_of, make, run
from helpers import assert_identical, assert_within_bounds

import fastweight
from fastweight.bench.accuracy import random_cotangents

pytestmark = pytest.mark.gpu


@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("model", "sizes"), [("rwkv6", {}), ("gsa", {"slots": 16})])
def test_offsets_past_32_bits(triton_backend, model, sizes):
    row = make(model, [17477], (64, 128), heads=64, group=1, packed=False, **sizes)
    cotangents = random_cotangents(row)

    def batched(tensors):
        """The row comes last, after 15 of zeros."""
        rows = {n: x for n, x in tensors.items() if torch.is_tensor(x) and n != "u"}
        return tensors | {n: torch.cat([torch.zeros_like(x)] * 15 + [x]) for n, x in rows.items()}

    batch = batched(row)
    assert batch["v"].numel() > 2**31
    with fastweight.batch_invariant():  # or the single row is split in time
        last = {n: x[-1:].clone() for n, x in run(batch, None, batched(cotangents)).items()}
        alone = {n: x[-1:] for n, x in run(row).items()}
    del batch
    torch.cuda.empty_cache()
    if model == "rwkv6":  # du is summed over a longer axis
        torch.testing.assert_close(last.pop("du"), alone.pop("du"))
    assert_identical(last, alone)


@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])
def test_strides_past_32_bits(step_backend, options):
    arguments = make("rwkv6", [8, 8], packed=False) | options
    expected = run(arguments)
    for name, axis in ("v", 0), ("v", 1), ("k", 2), ("w", 1), ("initial_state", 1):
        x, strides = arguments[name], list(arguments[name].stride())
        strides[axis] = 2**31 // (x.shape[axis] - 1) // 16 * 16 + 2**16
        spread = x.new_empty_strided(x.shape, strides).copy_(x)
        assert_identical(run(arguments | {name: spread}), expected)
        del spread
        torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("model", "options"), [("rwkv6", {}), ("gla", {}), ("gsa", {}), ("gsa", {"g": None})], ids=str
)
@pytest.mark.parametrize("tokens", [16, 128, 4096])
def test_a_graph_replays_with_new_lengths(step_backend, model, options, tokens):
    arguments = make(model, [tokens // 2] * 2) | options | {"reverse": False}
    cotangents = random_cotangents(arguments)
    run(arguments, cotangents=cotangents)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(arguments, cotangents=cotangents)
    for boundary in tokens, 5:
        arguments["cu_seqlens"][1] = boundary
        graph.replay()
        assert_identical(results, run(arguments, cotangents=cotangents))
    assert_close_to_fp64_chunks(arguments, results)


@each_model
def test_no_host_synchronisation(step_backend, model):
    arguments = make(model)
    cotangents = random_cotangents(arguments)
    expected = run(arguments, cotangents=cotangents)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(arguments, cotangents=cotangents)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(results, expected)


@each_model
@pytest.mark.parametrize("packed", [False, True])
def test_no_recompile(triton_backend, monkeypatch, model, packed):
    import triton

    run(make(model, [70, 70], packed=packed) | {"reverse": False})
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
    )
    for length in 1, 2, 15, 16, 17, 63, 64, 256, 1000, 8192:
        for number in 1, 2, 3, 16, 70:
            run(make(model, [length] * number, packed=packed) | {"reverse": False})
    assert compiled == []


LARGE_GRIDS = {
    "rwkv6": ("rwkv6", {"heads": 32}),
    "rwkv6, fused": ("rwkv6", {"lengths": [300] * 128, "packed": False}),
    "rwkv6, split": ("rwkv6", {"lengths": [8191]}),
    "rwkv6, walked": ("rwkv6", {"lengths": [1, 3, 0, 8] * 20, "heads": 32}),
    "rwkv6, 100": ("rwkv6", {"dims": (100, 100), "lengths": [700, 37, 1, 300] * 8}),
    "gla": ("gla", {"dims": (256, 512)}),
    "gla, 96/192": ("gla", {"dims": (96, 192), "lengths": [700, 37, 1, 300] * 8}),
    "gla, fp16": ("gla", {"dtype": "fp16", "lengths": [700, 37, 1, 300] * 8}),
    "gla, fp32": ("gla", {"dtype": "fp32", "lengths": [700, 37, 1, 300] * 8}),
    "gsa": ("gsa", {"dims": (512, 512), "heads": 2, "group": 1}),
    "gsa, grouped": ("gsa", {"lengths": [700, 37, 1, 300] * 8}),
    "gsa, split": ("gsa", {"lengths": [8191]}),
}


@pytest.mark.parametrize("grid", LARGE_GRIDS)
def test_a_large_grid_is_right_30_times_bit_for_bit(triton_backend, grid):
    model, fields = LARGE_GRIDS[grid]
    arguments = make(model, **{"lengths": [700, 37, 1, 1310] * 2} | fields) | {"reverse": False}
    gate_of(arguments)[:, ::200] *= 1000  # so that some chunks decay hard
    first = run(arguments)
    for _ in range(29):
        assert_identical(run(arguments), first)
    assert_close_to_fp64_chunks(arguments, first)


@each_model
def test_the_pytorch_back_end_is_deterministic_too(model):
    arguments = make(model, [300, 37, 1, 130])
    with fastweight.use_backend("torch"):
        first = run(arguments)
        for _ in range(29):
            assert_identical(run(arguments), first)
    assert_within_bounds(run(arguments), {n: x.double() for n, x in first.items()}, torch.bfloat16)
