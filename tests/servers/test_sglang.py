"""The plug-in and the adapters, inside SGLang's own back ends."""

import contextlib
from unittest import mock

import pytest
import torch
import triton.language as tl
from servers.histories import DIM
from servers.sglang_worker import CHUNK, HEADS, MODELS, Request, Worker, server_arguments
from sglang.kernels.ops.attention.fla import fused_recurrent, layernorm_gated
from sglang.srt.layers.attention.linear.kernels import gdn_triton, kda_triton
from sglang.srt.runtime_context import get_exec
from support.helpers import DEVICE, ON_GPU

from fastweight.bench import measure
from fastweight.compat import sglang as adapters
from fastweight.plugins.sglang_kernels import FastweightGDNKernel
from fastweight.runtime import compile
from fastweight.testing.records import RECORDS

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("model", MODELS)
CHAIN, TREE = [-1, 0, 1, 2], [-1, 0, 0, 1, 2]


@pytest.fixture(autouse=True)
def _server_arguments():
    with server_arguments():
        yield


@pytest.fixture
def only_ours(monkeypatch):
    """None of the server's kernels for the rule can run."""
    for module in gdn_triton, kda_triton:
        for name in [x for x in vars(module) if x.startswith(("chunk_", "fused_"))]:
            monkeypatch.setattr(module, name, None)


def prefill_and_decode(worker, **options):
    first, second, third = (Request(worker) for _ in range(3))
    worker.prefill((first, 9), (second, CHUNK + 6), tracked=[second], **options)
    second.history.prefix(CHUNK).assert_state(*worker.state_at(second.spare_slot))
    worker.prefill((first, 1), (second, 5), **options)
    worker.decode(first, second, padding=2)
    worker.prefill((third, CHUNK), (first, CHUNK + 2), tracked=[first, third], **options)
    first.history.prefix(11 + CHUNK).assert_state(*worker.state_at(first.spare_slot))
    third.history.assert_state(*worker.state_at(third.spare_slot))


def speculate(worker, parents):
    requests = [Request(worker), Request(worker)]
    worker.prefill(*[(request, 5) for request in requests])
    worker.speculate(requests, parents, [3, 0], padding=1)
    worker.speculate(requests[::-1], parents, [len(parents) - 1, 2])


@each_model
@pytest.mark.parametrize("bucket", [None, 3 * CHUNK])
def test_prefill_in_pieces_checkpoints_and_decoding(only_ours, said, model, bucket):
    prefill_and_decode(Worker(model), bucket=bucket)
    gdn = "Gated DeltaNet in SGLang: prefill, decoding, drafts, draft trees"
    rule = gdn if model == "gdn" else "KDA in SGLang: prefill, decoding, drafts"
    assert said() == [f"fastweight serves {rule}"]


@each_model
@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
def test_drafts_and_the_servers_commit(only_ours, portable_backend, model, parents):
    speculate(Worker(model, len(parents), parents is TREE), parents)


def test_decoding_that_is_not_packed(only_ours):
    worker = Worker("gdn")
    worker.backend.kernel_dispatcher.supports_packed_decode = False
    prefill_and_decode(worker)


def test_prefill_writes_to_the_servers_buffer(only_ours):
    worker, out = Worker("gdn"), torch.full((1, 5, HEADS, DIM), torch.nan, device=DEVICE).bfloat16()
    worker.prefill((Request(worker), 5), linear_attn_output=out)
    assert out.isfinite().all()


@pytest.mark.parametrize("model", ["gdn", "bounded kda"])
def test_starting_compiles_all_of_prefill(only_ours, triton_backend, model):
    worker = Worker(model)
    assert not worker.pool.mamba_cache.temporal.any()
    known, requests = set(compile.KERNELS), [Request(worker), Request(worker)]
    worker.prefill((requests[0], 3))
    worker.prefill((requests[0], 2), (requests[1], CHUNK + 1), tracked=requests[1:])
    assert set(compile.KERNELS) == known


def test_deterministic_inference_is_left_to_the_server(said):
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        kernels = vars(Worker("gdn").backend.kernel_dispatcher).values()
    assert not [x for x in kernels if isinstance(x, FastweightGDNKernel)]
    assert "deterministic" in said()[0]


def test_replayssm_is_left_to_the_server(said):
    worker = Worker("gdn", enable_linear_replayssm=True)
    worker.backend._replayssm_track_flush_mask = lambda _, count: torch.zeros(
        count, dtype=torch.bool
    )
    own = mock.patch.object(
        gdn_triton, "fused_recurrent_linear_replayssm_decode", side_effect=EOFError
    )
    with own, pytest.raises(EOFError):
        worker.decode(Request(worker))
    assert "leaves ReplaySSM" in said()[1]


@pytest.mark.parametrize("parents", [None, CHAIN, TREE], ids=["no drafts", "chain", "tree"])
def test_the_adapters_take_the_servers_own_calls(monkeypatch, parents):
    for name in filter(vars(gdn_triton).__contains__, adapters.__all__):
        monkeypatch.setattr(gdn_triton, name, getattr(adapters, name))
    with mock.patch("fastweight.plugins.sglang._take_over"):
        worker = Worker("gdn", parents and len(parents), parents is TREE)
    assert type(worker.backend.kernel_dispatcher.extend_kernel) is gdn_triton.TritonGDNKernel
    speculate(worker, parents) if parents else prefill_and_decode(worker)


def test_bench_decodes_the_same_mixer_with_the_servers_kernels(monkeypatch):
    if not ON_GPU:  # `exp` is bound before the interpreter replaces it
        monkeypatch.setattr(layernorm_gated, "device_context", contextlib.nullcontext)
        monkeypatch.setattr(layernorm_gated, "_get_sm_count", lambda device: 132)
        monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    case = RECORDS["serve_gated_delta_mixer"].on_gpu[0].but(key_heads=1, value_heads=2)
    assert 0 < measure.errors_of(measure.Job("sglang", case, False), DEVICE)["o"] < 1.2e-2
