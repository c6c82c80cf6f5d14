"""The plug-in and the adapters, inside vLLM's own layers."""

from unittest import mock

import pytest
import torch
import triton.language as tl
from servers.vllm_worker import BLOCK, LAYERS, Request, Worker, qwen
from support.helpers import ON_GPU
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.ops import gdn_prefill_conv
from vllm.third_party.flash_linear_attention.ops import fused_recurrent

from fastweight.compat import vllm as adapters
from fastweight.plugins import rules
from fastweight.plugins import vllm as plugin
from fastweight.runtime import compile

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("model", LAYERS)


@pytest.fixture
def calls(monkeypatch):
    seen = []
    for name in "prefill", "step":

        def spy(*arguments, name=name, original=getattr(rules, name), **keywords):  # noqa: B008
            seen.append(name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(rules, name, spy)
    return seen


def prefill_and_decode(worker):
    first, second, third = (Request(worker) for _ in range(3))
    assert worker.step((first, 9), (second, BLOCK + 6)).checkpoint is not None
    second.history.prefix(BLOCK).assert_state(*worker.state_at(second.spare_slot))
    worker.step((first, 1), (second, 5), (third, BLOCK))
    worker.step((first, 1), (second, 1), padding=2)
    assert worker.step((first, 1), (second, 1), (third, BLOCK + 2)).checkpoint is not None
    third.history.prefix(2 * BLOCK).assert_state(*worker.state_at(third.spare_slot))


def speculate(worker):
    first, second, third = (Request(worker) for _ in range(3))
    worker.step((first, 5), (second, 4))
    worker.step((first, -3), (second, -3), padding=2)
    first.accept(2), second.accept(3)
    worker.step((first, -3), (third, 6), (second, -2))
    first.accept(1), second.accept(2)
    worker.step((third, 1), (first, -1), (second, -3))


@each_model
def test_prefill_in_pieces_checkpoints_and_decoding(model, calls, said):
    worker = Worker(model)
    assert type(worker.layer) is not worker.kind
    prefill_and_decode(worker)
    assert calls == ["prefill", "step", "prefill", "step", "step", "prefill"]
    assert said() == [f"fastweight serves {worker.kind.__name__}: prefill, decoding and drafts"]


@each_model
def test_chains_beside_prefills_and_padding(model, calls):
    speculate(Worker(model, drafts=2))
    assert calls.count("step") >= 3


@pytest.mark.parametrize("model", ["qwen", "kimi k3"])
def test_with_the_kernels_after_a_warm_up_that_compiles_them_all(model, triton_backend):
    for drafts, serve in (0, prefill_and_decode), (2, speculate):
        worker = Worker(model, drafts)
        worker.forward(None, 7)
        known = set(compile.KERNELS)
        serve(worker)
        assert not [x.function for key, x in compile.KERNELS.items() if key not in known]


def test_the_warm_up_of_a_layer_that_fuses_its_drafts(calls):
    worker = Worker("qwen", drafts=2)
    worker.layer.enable_fused_gdn_spec_decode = True
    assert worker.forward(None, 7)[0] is None  # it does without `_forward_core`
    assert set(calls) == {"prefill", "step"}


@pytest.mark.skipif(ON_GPU, reason="it stands in for a CUDA kernel")
def test_prefill_after_the_servers_fused_convolution(monkeypatch):
    def in_two_kernels(x, weight, states, offsets, slots, continues, a, b, A_log, dt_bias, *rest):
        *results, key_heads, dim, exponentiates, beta_scale, _ = rest
        y = qwen.causal_conv1d_fn(x.T, weight, None, states, offsets, slots, continues).T
        sizes = key_heads, dim, dim, True, exponentiates, beta_scale
        for out, part in zip(
            results, qwen.fused_post_conv_prep(y, a, b, A_log, dt_bias, *sizes), strict=True
        ):
            out.copy_(part)

    kernel = mock.Mock(side_effect=in_two_kernels)
    monkeypatch.setattr(gdn_prefill_conv, "_gdn_conv_cpp", kernel)
    monkeypatch.setattr(gdn_prefill_conv, "gdn_prefill_conv_supported", lambda *_: True)
    worker = Worker("qwen")
    worker.forward(None, 7)
    prefill_and_decode(worker)
    assert kernel.call_count == 2


@pytest.mark.parametrize(
    ("model", "mode", "reason"),
    [
        ("qwen", "replayssm", "ReplaySSM is on"),
        ("kimi k3", "invariant", "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_other_modes_are_left_to_the_server(monkeypatch, calls, said, model, mode, reason):
    worker = Worker(model, replayssm=mode == "replayssm")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "invariant")))
    with mock.patch.object(worker.kind, "_forward_core" if model == "qwen" else "_forward") as own:
        worker.forward(None, 2)
    assert (own.call_count, calls) == (1, [])
    assert said() == [f"fastweight leaves {worker.kind.__name__} to vLLM's kernels, as {reason}"]


@pytest.fixture
def without_plugin(monkeypatch):
    """The server's own layer. Its prefill kernels cannot be interpreted, so it gets our adapter."""
    monkeypatch.setattr(plugin, "_LAYERS", {})
    monkeypatch.setattr(qwen, "fla_chunk_gated_delta_rule", adapters.chunk_gated_delta_rule)
    if not ON_GPU:
        monkeypatch.setattr(
            fused_recurrent, "exp", lambda x: tl.exp(x)
        )  # as it is when interpreted
        monkeypatch.setattr(qwen, "current_workspace_manager", Workspace)
        monkeypatch.setattr(qwen, "gather_initial_states", gather)
        monkeypatch.setattr(
            qwen, "scatter_states", lambda pool, x, slots: pool.index_put_((slots,), x)
        )
    with mock.patch.dict(op_registry_oot, clear=True):
        yield


class Workspace:
    def get_simultaneous(self, spec):
        return [torch.empty(spec[0], dtype=spec[1])]


def gather(pool, slots, continues):
    return pool[slots].where(continues[:, None, None, None], 0)


@pytest.mark.parametrize("steps", ["the server's", "ours"])
@pytest.mark.parametrize(("drafts", "serve"), [(0, prefill_and_decode), (2, speculate)])
def test_the_adapters_take_the_servers_own_calls(monkeypatch, without_plugin, steps, drafts, serve):
    """With the server's step kernels, this also holds the scheduler here to the server's rules."""
    for name in adapters.__all__[2:] * (steps == "ours"):
        monkeypatch.setattr(qwen, name, getattr(adapters, name))
    worker = Worker("qwen", drafts)
    layer = worker.layer
    layer.gdn_prefill_backend = "triton"
    layer.chunk_gated_delta_rule._forward_method = layer.chunk_gated_delta_rule.forward_native
    assert type(layer) is worker.kind
    serve(worker)
