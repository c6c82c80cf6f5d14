"""The kernels compile for each supported GPU, fit in its shared memory, and compile only once."""

import json

import pytest
from support.backends import COSTLY
from support.helpers import python

from fastweight.runtime.device import TARGETS
from fastweight.testing.records import RECORDS

pytest.importorskip("triton")

KERNELS = {"prepare_chunks", "scan_forward", "scan_backward", "chunk_gradients", "gate_gradients"}
HOPPER_KERNELS = {
    "schedule_works",
    "fused_forward",
    "fused_backward",
    "chain_maps",
    "fused_gradients",
}
MOST_SCRATCH = 2048  # bytes of descriptors in one program, which plans rely on
DIAGONAL_KERNELS = {"prepare_decays", "scan_maps", "scan_decays", "decay_gradients", "walk_decays"}
LAYER_KERNELS = {"convolve", "convolve_backward", "gated_norm", "gated_norm_backward"}
KDA_KERNELS = {"prepare_channels", "pair_gradients", "state_gradients", "channel_gradients"}
EXPECTED = {
    "kda": KDA_KERNELS,
    "chunked": KERNELS,
    "diagonal": DIAGONAL_KERNELS,
    "layer": LAYER_KERNELS,
    "pool": {"decode_mixer", "convolve_drafts", "draft_mixer", "commit_drafts"},
}
AS_SM_80 = "sm_89", "sm_120"  # they have its mma instructions, and less shared memory
USUAL_TARGETS = {"chunked": TARGETS.keys() - {"sm_120"}, "diagonal": ["sm_89", "sm_90"]}
DELTA = {"operator": "chunk_gated_delta_rule"}
pytestmark = pytest.mark.slow


def compile_offline(target, cases):
    return json.loads(python("-m", "support.offline", target, *map(json.dumps, cases)).stdout)


def only_if_all_are_compiled(request):
    if not request.config.getoption("compile_all"):
        pytest.skip("needs --compile-all")


def assert_sound(report, target):
    assert not [entry for entry in report if entry["shared"] > TARGETS[target].shared_memory]
    assert not [entry for entry in report if entry.get("races") or entry.get("miscompiled")]
    assert max(entry["scratch"] for entry in report) <= MOST_SCRATCH


@pytest.mark.parametrize("family", EXPECTED)
@pytest.mark.parametrize("target", TARGETS)
def test_kernels_fit(request, target, family):
    """The first case goes to machine code. So do Gated DeltaNet's others that have wgmmas."""
    if target not in USUAL_TARGETS.get(family, ["sm_89"]):
        only_if_all_are_compiled(request)
    records = [(name, x) for name, x in RECORDS.items() if x.family == family]
    first, *others = cases = [
        {"operator": name} | x for name, record in records for x in record.largest
    ]
    if not request.config.getoption("compile_all"):
        has_wgmmas = (target, family) == ("sm_90", "chunked")
        first["sizes_only"] = target in AS_SM_80
        others = [x | {"sizes_only": not has_wgmmas or x.get("dtype") == "fp32"} for x in others]
    report = compile_offline(target, [first, *others])
    assert {entry["kernel"] for entry in report} >= EXPECTED[family]
    assert len({entry["case"] for entry in report}) == len(cases)
    assert_sound(report, target)


@pytest.mark.parametrize(
    "layer",
    [{"fused": True, "state_v_first": True}, {"dtype": "fp16", "value_heads": 1}],
    ids=["bf16", "fp16"],
)
def test_hopper_kernels_fit_unserialised_and_compile_once(request, layer):
    if layer.get("dtype") == "fp16":
        only_if_all_are_compiled(request)
    batches = [[70, 70], [1], [16] * 200, [3000], [0]]
    report = compile_offline(
        "sm_90", [DELTA | layer | {"backend": "hopper", "lengths": x} for x in batches]
    )
    assert {entry["kernel"] for entry in report} >= HOPPER_KERNELS
    assert not [entry for entry in report if entry["loses_count"]]
    assert len({entry["case"] for entry in report}) == 1
    assert not [entry for entry in report if entry["serialised"]]
    assert_sound(report, "sm_90")


def test_hopper_kernels_of_diagonal_decay_fit_twice_on_a_multiprocessor(request):
    own = {
        "backend": "hopper",
        "only": ["prepare_decay_runs", "fused_decays", "decay_run_gradients"],
    }
    cases = [own | {"operator": "chunk_rwkv6", "packed": False}]
    if request.config.getoption("compile_all", False):  # other Tritons run without `conftest`
        cases += [own | {"operator": name, "value_dim": 512} for name in ("chunk_gla", "chunk_gsa")]
    report = compile_offline("sm_90", cases)
    assert {entry["kernel"] for entry in report} == {*own["only"]}
    assert max(entry["shared"] for entry in report) <= TARGETS["sm_90"].shared_memory // 2 - 1024
    assert not [entry for entry in report if entry["serialised"]]
    assert_sound(report, "sm_90")


def test_the_diagonal_scan_of_a_packed_batch_compiles_for_tensor_memory():
    case = {"operator": "chunk_rwkv6", "only": ["scan_decays"], "sizes_only": True}
    report = compile_offline("sm_100", [case])
    assert {entry["kernel"] for entry in report} == {"scan_decays"}
    assert_sound(report, "sm_100")


def test_hopper_kernels_of_kda_fit_twice_on_a_multiprocessor():
    case = {"operator": "chunk_kda", "backend": "hopper", "fused": True}
    report = compile_offline("sm_90", [case | {"only": ["prepare_runs", "run_gradients"]}])
    assert len(report) == 4  # with and without laps
    assert max(entry["shared"] for entry in report) <= TARGETS["sm_90"].shared_memory // 2 - 1024
    assert not [entry for entry in report if entry["serialised"]]
    assert_sound(report, "sm_90")


@pytest.mark.parametrize(
    "layer",
    [
        {"fused": True},
        {"key_dim": 20, "value_dim": 9, "value_heads": 1, "packed": False},
        {"operator": "fused_recurrent_rwkv6", "packed": False},
        {"operator": "gated_delta_mixer", "key_dim": 20, "value_dim": 9, "packed": False},
    ],
    ids=str,
)
def test_no_recompile_for_a_new_length_or_batch(request, layer):
    if RECORDS[(DELTA | layer)["operator"]].family in COSTLY:
        only_if_all_are_compiled(request)
    layer = layer | {"sizes_only": not request.config.getoption("compile_all")}
    lengths = (70, 1, 2, 15, 16, 17, 64, 256, 1000, 4096, 0)
    cases = [
        DELTA | layer | {"lengths": [n] * number} for n in lengths for number in (2, 1, 3, 16, 17)
    ]
    report = compile_offline("sm_90", cases)
    assert len({entry["case"] for entry in report}) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_serving_kernels_fit_and_compile_once(request, target):
    layer = {"operator": "commit_gated_delta_rule", "fused": True, "packed": False}
    is_whole = target in ("sm_90", "gfx942") or request.config.getoption("compile_all")
    layer["sizes_only"] = not is_whole
    batches = [[4] * 2, [1], [16] * 16, [17] * 3, [64], [1] * 200]
    report = compile_offline(target, [layer | {"lengths": lengths} for lengths in batches])
    expected = {"walk_tokens"} | ({"verify_tree"} if TARGETS[target].vendor == "cuda" else set())
    assert {entry["kernel"] for entry in report} == expected
    assert len({entry["case"] for entry in report}) == 1
    assert_sound(report, target)


def test_the_forms_for_servers_fit_unserialised(request):
    only_if_all_are_compiled(request)
    cases = [{"for_servers": x} for x in ("updates", "prefill")]
    report = compile_offline("sm_90", [*cases, cases[1] | {"backend": "hopper"}])
    assert {entry["kernel"] for entry in report} >= {"walk_tokens", "scan_forward", "fused_forward"}
    assert not [entry for entry in report if entry["serialised"]]
    assert_sound(report, "sm_90")


def test_a_compile_that_fails_on_a_thread_is_tried_again():
    script = """
import sys, threading, triton.compiler
from support import offline

def flaky(*arguments, original=triton.compiler.compile, **keywords):
    if threading.current_thread() is not threading.main_thread():
        print("failed", file=sys.stderr)
        raise SystemError("AST constructor recursion depth mismatch")
    return original(*arguments, **keywords)

triton.compiler.compile = flaky
offline.main("sm_90", '{"operator": "chunk_gated_delta_rule", "fused": true}')
"""
    done = python("-c", script)
    assert "failed" in done.stderr
    assert {entry["kernel"] for entry in json.loads(done.stdout)} >= KERNELS


def test_kernels_compile_while_a_server_watches_the_compiler():
    script = """
import triton
from support import offline

triton.knobs.runtime.jit_post_compile_hook = lambda **event: None
offline.main("sm_90", '{"operator": "rms_norm_gated"}')
"""
    report = json.loads(python("-c", script).stdout)
    assert {entry["kernel"] for entry in report} == {"gated_norm", "gated_norm_backward"}
