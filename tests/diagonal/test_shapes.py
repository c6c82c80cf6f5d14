"""Promises for the diagonal family: any shape, however it is spread over a GPU."""

import pytest
import torch
from support.diagonal import (
    assert_accurate,
    each_model,
    exact_results,
    gate_of,
    make,
    operator_for,
    run,
)
from support.guards import Guarded, inside_plans
from support.helpers import (
    DEVICE,
    ON_GPU,
    assert_identical,
    assert_within_bounds,
    part_of,
    with_spare_tokens,
)

import fastweight
from fastweight.testing.accuracy import evaluate, random_cotangents

HOPPER = "fastweight.engines.diagonal.hopper.backend"
CONFIG = "fastweight.engines.diagonal.config"  # by name, as it needs Triton


@each_model
@pytest.mark.parametrize("length", [0, 1, 63])
def test_dense_batches(backend, model, length):
    assert_accurate(make(model, [length] * 2, packed=False))


@each_model
def test_every_short_length(backend, model):
    arguments = make(model, range(18), heads=1, group=1)
    results, cotangents = assert_accurate(arguments), random_cotangents(arguments)
    for n in 1, 2, 8, 9, 16, 17:  # an error in a short one must not hide among the rest
        place, packing = (range(18), n), torch.tensor([0, n], device=DEVICE)
        alone = arguments | part_of(arguments, *place) | {"cu_seqlens": packing}
        exact = assert_accurate(alone, part_of(cotangents, *place))
        torch.testing.assert_close(part_of(results, *place)["o"], exact["o"], atol=0.02, rtol=0.02)


SIZES = [
    ("rwkv6", (48, 48), "bf16", 0),
    ("rwkv6", (100, 100), "bf16", 0),
    ("rwkv6", (17, 1), "fp16", 0),
    ("gla", (96, 192), "bf16", 0),
    ("gla", (256, 512), "bf16", 0),
    ("gla", (100, 48), "fp32", 0),
    ("gla", (256, 20), "fp32", 0),
    ("gsa", (100, 48), "bf16", 20),
    ("gsa", (96, 192), "bf16", 128),
    ("gsa", (512, 512), "bf16", 64),
    ("gsa", (640, 640), "bf16", 64),
]


@pytest.mark.parametrize(("model", "dims", "dtype", "slots"), SIZES, ids=str)
@pytest.mark.slow
def test_head_sizes(backend, model, dims, dtype, slots):
    options = {"heads": 2 if ON_GPU else 1, "group": 1, "slots": slots}
    arguments = make(model, [3, 67], dims, dtype, **options)
    gate_of(arguments)[:, 1] *= 1000
    assert_accurate(arguments)
    assert_accurate(make(model, [2], dims, dtype, **options) | {"reverse": False})


@pytest.mark.parametrize(("model", "sizes"), [("gla", {"dims": (300, 8)}), ("gsa", {"slots": 300})])
def test_too_many_decays_for_the_kernels_go_to_pytorch(model, sizes):
    assert_accurate(make(model, [70], **sizes))


@each_model
def test_empty_sequences_pass_states_and_gradients_through(backend, model):
    arguments = make(model, [0, 64, 0, 6])
    assert arguments["cu_seqlens"].tolist() == [0, 0, 64, 64, 70]
    results, cotangents = assert_accurate(arguments), random_cotangents(arguments)
    for final in cotangents.keys() - {"o"}:
        initial = final.replace("final", "initial")
        assert torch.equal(results[final][::2], arguments[initial][::2])
        assert torch.equal(results[f"d{initial}"][::2], cotangents[final][::2])


@each_model
@pytest.mark.parametrize("lengths", [[0, 0], []], ids=["empty sequences", "no sequences"])
@pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])
def test_no_tokens(backend, model, lengths, options):
    assert_accurate(make(model, lengths) | options)


@pytest.mark.parametrize(
    ("model", "spacing", "options"),
    [("rwkv6", (1, 2, 3), {}), ("gsa", (2, 2, 2), {}), ("gla", (1, 1, 1), {"reverse": True})],
    ids=str,
)
def test_segments(triton_backend, monkeypatch, model, spacing, options):
    from fastweight.tiles.posts import Spacing

    monkeypatch.setattr(f"{CONFIG}.space_scan", lambda *_: Spacing(*spacing))
    arguments = make(model, [0, 200, 5], state_v_first=bool(options)) | options
    gate_of(arguments).mul_(0.05)
    assert_accurate(arguments)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("model", "fields", "gates"),
    [
        ("rwkv6", {}, torch.bfloat16),
        ("rwkv6", {}, torch.float32),
        ("gla", {"dtype": "fp16", "state_v_first": True}, torch.float16),
    ],
    ids=str,
)
def test_the_fused_forward_pass(hopper_backend, monkeypatch, model, fields, gates):
    monkeypatch.setattr(f"{HOPPER}.count_resident", lambda _: 4)
    arguments = make(model, [131, 131], packed=False, **fields)
    gate_of(arguments)[:, 70] *= 1000
    arguments["w" if model == "rwkv6" else "g"] = gate_of(arguments).to(gates)
    results = evaluate(operator_for(arguments), arguments, None)
    exact = exact_results(arguments)
    assert_within_bounds(results, {name: exact[name] for name in results}, arguments["v"].dtype)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("lengths", "states", "fuses"),
    [
        ([70, 66, 0, 1], True, True),
        ([130, 5, 0, 1], True, False),
        ([20, 20, 60], True, False),
        ([30, 30, 0, 0], False, True),
        ([30, 0, 30, 0], False, False),
        ([30, 30, 0, 0], True, False),
    ],
    ids=str,
)
def test_the_device_chooses_the_fused_pass_for_even_lengths(
    hopper_backend, monkeypatch, lengths, states, fuses
):
    """Two sequences fit at once, and in laps two have places. The fused kernel has no workspace."""
    monkeypatch.setattr(f"{HOPPER}.count_resident", lambda _: 4)
    monkeypatch.setattr("fastweight.tiles.laps._FEWEST_PROGRAMS", 4)
    arguments = make("rwkv6", lengths, states=states)
    with inside_plans(Guarded()) as guarded:
        results = evaluate(fastweight.chunk_rwkv6, with_spare_tokens(arguments, 3), None)
    guarded.assert_margins_untouched()
    assert sum(not block.isnan().all() for block in guarded.blocks) == 1 + states + 4 * (not fuses)
    assert results["o"][:, -3:].eq(0).all()
    results["o"], exact = results["o"][:, :-3], exact_results(arguments)
    assert_within_bounds(results, {name: exact[name] for name in results}, torch.bfloat16)


@each_model
def test_alone_equals_packed_in_the_batch_invariant_mode(backend, model):
    # On a GPU, the first would be split in time alone, and the last walked a token at a time.
    lengths = [5000, *[37] * 80, 3] if ON_GPU else [67, 3]
    arguments = make(model, lengths) | {"reverse": False}
    cotangents = random_cotangents(arguments)
    with fastweight.batch_invariant():
        together = run(arguments)
        for place in (lengths, 0), (lengths, len(lengths) - 1):
            own = arguments | part_of(arguments, *place) | {"cu_seqlens": None}
            alone = run(own, cotangents=part_of(cotangents, *place))
            alone.pop("du", None)
            assert_identical(alone, part_of(together, *place))


@pytest.mark.gpu
@each_model
@pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])
def test_2048_sequences_of_32_heads(backend, model, options):
    lengths = [n % 4 for n in range(2047)] + [130]
    arguments = make(model, lengths, (16, 16), heads=32, group=1, slots=16)
    assert_accurate(arguments | options, reference_device=DEVICE)
