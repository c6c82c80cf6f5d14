"""A back end of SGLang and its pool, both built by their own code, and a scheduler."""

import contextlib
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
from servers.histories import DIM, WIDTH, History, tokens_of
from sglang.kernels.ops.attention.triton_gdn_fused_proj import fused_qkv_split_gdn_prefill
from sglang.srt.configs import mamba_utils
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_exec
from support.helpers import DEVICE, ON_GPU
from support.pools import indices

from fastweight.testing.inputs import Noise

CHUNK, SLOTS, HEADS = 64, 18, 2
MODELS = {"gdn": None, "kda": None, "bounded kda": -5.0}

if not ON_GPU:  # one kernel is imported only there, and the interpreter has no inline assembly
    gdn_backend.fused_qkv_split_gdn_prefill = fused_qkv_split_gdn_prefill
    hybrid_linear_attn_backend._mul_rn_f32 = lambda x, y: x * y
    hybrid_linear_attn_backend._fma_rn_f32 = lambda x, y, z: x * y + z


@contextlib.contextmanager
def server_arguments():
    with (
        get_context().override_server_args(_mamba_cache_chunk_size=CHUNK),
        get_exec().mamba.override(enable_mamba_extra_buffer=True),
    ):
        yield


def _pool(is_kda, heads, drafts, is_tree, **options):
    dtype = mamba_utils.Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    if is_kda:
        shape = mamba_utils.KimiLinearStateShape.create(
            tp_world_size=1, num_heads=heads[1], head_dim=DIM, conv_kernel_size=WIDTH
        )
        layout = mamba_utils.KimiLinearCacheParams(shape=shape, layers=[0], dtype=dtype)
    else:
        sizes = {"intermediate_size": heads[1] * DIM, "head_dim": DIM, "state_size": DIM}
        shape = mamba_utils.Mamba2StateShape.create(
            tp_world_size=1, n_groups=heads[0], num_heads=heads[1], conv_kernel=WIDTH, **sizes
        )
        layout = mamba_utils.Mamba2CacheParams(shape=shape, layers=[0], dtype=dtype)
    return MambaPool(
        size=SLOTS,
        spec_state_size=SLOTS,
        cache_params=layout,
        mamba_layer_ids=[0],
        device=DEVICE.type,
        speculative_num_draft_tokens=drafts,
        speculative_eagle_topk=2 if is_tree else 1,
        enable_linear_lossless_verify=bool(drafts) and not (is_tree or is_kda),  # the default
        **options,
    )


def _runner(pool, model):
    """A request's row in the server's table is its slot."""
    runner = mock.MagicMock(device=DEVICE.type, dtype=torch.bfloat16, is_draft_worker=False)
    runner.model, runner.server_args.enable_mis = model, False
    runner.spec_algorithm.supports_ragged_verify.return_value = False
    runner.model_config.hf_config = runner.model_config.hf_text_config = SimpleNamespace()
    runner.req_to_token_pool.size = SLOTS
    runner.req_to_token_pool.get_mamba_indices = lambda rows: rows.int()
    runner.runner_ids.state_ids().ids = runner.runner_ids.request_ids().ids = lambda x: x
    router = runner.token_to_kv_pool.layer_router
    router.part_view.return_value, router.part_indices.return_value = pool, {0: 0}
    router.read.return_value = SimpleNamespace(view=pool, view_layer_id=0)
    return runner


class Request:
    def __init__(self, worker):
        self.slot, self.spare_slot = next(worker.free), next(worker.free)
        self.history = History(worker.weights)


class Worker:
    def __init__(
        self, model, drafts=None, is_tree=False, heads=(1, HEADS), prefill="TRITON", **options
    ):
        load_plugins()
        self.is_kda, self.randn, self.free = model != "gdn", Noise(0, DEVICE), iter(range(1, SLOTS))
        self.pool = _pool(self.is_kda, heads, drafts, is_tree, **options)
        key_heads, heads = heads[self.is_kda], heads[1]
        self.heads, self.gates = heads, heads * DIM if self.is_kda else heads
        weight = self.randn((2 * key_heads + heads) * DIM, WIDTH).bfloat16() / 2
        A_log, dt_bias, bound = self.randn(heads) - 2, self.randn(self.gates), MODELS[model]
        self.weights = weight, A_log, dt_bias, {"lower_bound": bound}
        self.layer = RadixLinearAttention(
            *(0, key_heads, key_heads, heads, DIM, DIM, DIM, weight),
            A_log=A_log.view(1, 1, -1, 1) if self.is_kda else A_log,
            dt_bias=dt_bias,
            lower_bound=bound,
        )
        module = kda_backend if self.is_kda else gdn_backend
        choice = LinearAttnBackends(
            *(LinearAttnKernelBackend[x] for x in ("TRITON", prefill, "TRITON"))
        )
        with mock.patch.object(module, "bound_linear_attn_backends", return_value=choice):
            kind = module.KDAAttnBackend if self.is_kda else module.GDNAttnBackend
            self.backend = kind(_runner(self.pool, self.layer))
        self.backend.prefill_graph_max_seqs = 4
        self.backend.kernel_dispatcher.supports_packed_decode_safe_gate = True  # as with CUDA
        self.backend.topk = 2 if is_tree else 1

    def state_at(self, slot):
        cache = self.pool.mamba_cache
        inputs = cache.conv[0][0, slot]
        return inputs if self.is_kda else inputs.T, cache.temporal[0, slot]

    def _batch(self, mode, slots, tokens, **fields):
        zeros = torch.zeros(tokens, dtype=torch.long, device=DEVICE)
        return ForwardBatch(
            forward_mode=mode,
            batch_size=len(slots),
            input_ids=zeros,
            positions=zeros,
            out_cache_loc=zeros,
            req_pool_indices=indices(slots, torch.long),
            seq_lens=indices([1] * len(slots)),
            seq_lens_sum=tokens,
            extend_num_tokens=tokens,
            **fields,
        )

    def _inputs(self, batch):
        qkv, a, b = (
            self.randn(len(batch.input_ids), width).bfloat16()
            for width in (len(self.weights[0]), self.gates, self.heads)
        )
        return (qkv, a[None], b[None]) if self.is_kda else (qkv, a, b)

    def _forward(self, method, batch, owned, **keywords):
        """The tokens and their outputs. Slots that the batch does not own stay as they are."""
        inputs, cache = self._inputs(batch), self.pool.mamba_cache
        tokens, before = tokens_of(*inputs), [cache.conv[0].clone(), cache.temporal.clone()]
        with torch.no_grad():
            o = method(self.layer, batch, *inputs, **keywords)
        for now, then in zip([cache.conv[0], cache.temporal], before, strict=True):
            then[0, owned] = now[0, owned]
            assert torch.equal(now, then)
        return tokens, o[0]

    def _advance(self, batch, tokens, o):
        start = 0
        for request, count in batch:
            rows = slice(start, start := start + count)
            request.history.assert_outputs(o[rows], tokens[rows])
            request.history.tokens += tokens[rows]
            request.history.assert_state(*self.state_at(request.slot))

    def _start_prefill(self, batch, tracked=(), bucket=None):
        requests, lengths = map(list, zip(*batch, strict=True))
        earlier = [len(request.history) for request in requests]
        fields = {"extend_seq_lens": lengths, "extend_prefix_lens": earlier}
        fields = {n: indices(x) for n, x in fields.items()} | {
            f"{n}_cpu": x for n, x in fields.items()
        }
        fields["extend_start_loc"] = indices([0, *accumulate(lengths)][:-1])
        if tracked:
            fields["mamba_track_mask"] = indices([x in tracked for x in requests], torch.bool)
            fields["mamba_track_indices"] = indices([x.spare_slot for x in requests], torch.long)
            fields["mamba_track_seqlens"] = indices(lengths) + indices(earlier)
        slots = [request.slot for request in requests]
        forward = self._batch(ForwardMode.EXTEND, slots, bucket or sum(lengths), **fields)
        start = (
            self.backend.init_prefill_graph_metadata
            if bucket
            else self.backend.init_forward_metadata
        )
        with mock.patch.object(torch.Tensor, "pin_memory", lambda x: x):
            start(forward)
        return forward

    @torch.no_grad()
    def time_prefill(self, lengths, around):
        forward = self._start_prefill([(Request(self), length) for length in lengths])
        inputs = self._inputs(forward)
        around(lambda: self.backend.forward_extend(self.layer, forward, *inputs))

    def prefill(self, *batch, tracked=(), bucket=None, **keywords):
        """Pairs of a request and its number of tokens. A `bucket` is a CUDA graph's size."""
        forward = self._start_prefill(batch, tracked, bucket)
        owned = [x.slot for x, _ in batch] + [request.spare_slot for request in tracked]
        tokens, o = self._forward(self.backend.forward_extend, forward, owned, **keywords)
        self._advance(batch, tokens, o)
        assert not o[sum(length for _, length in batch) :].any()

    def decode(self, *requests, padding=0):
        slots = [request.slot for request in requests]
        forward = self._batch(ForwardMode.DECODE, slots + [-1] * padding, len(slots) + padding)
        self.backend.init_forward_metadata(forward)
        results = self._forward(self.backend.forward_decode, forward, slots)
        self._advance([(request, 1) for request in requests], *results)

    def speculate(self, requests, parents, accepted, padding=0):
        """Verify one draft for each request, and let the server commit its `accepted` token."""
        count, size = len(requests) + padding, len(parents)
        later = [[t for t in range(size) if parents[t] == parent] for parent in range(-1, size)]
        first_child = [[*later[1 + t], -1][0] for t in range(size)]
        sibling = [next((s for s in later[1 + parents[t]] if s > t), -1) for t in range(size)]
        draft = SimpleNamespace(
            draft_token_num=size,
            retrieve_next_token=indices([first_child] * count),
            retrieve_next_sibling=indices([sibling] * count),
        )
        slots = [request.slot for request in requests] + [-1] * padding
        forward = self._batch(ForwardMode.TARGET_VERIFY, slots, count * size, spec_info=draft)
        self.backend.init_forward_metadata(forward)
        states = self.pool.mamba_cache.temporal.clone()
        tokens, o = self._forward(self.backend.forward_extend, forward, slots[: len(requests)])
        assert torch.equal(states, self.pool.mamba_cache.temporal)

        def path_to(token):
            return [*path_to(parents[token]), token] if token >= 0 else []

        hybrid = object.__new__(hybrid_linear_attn_backend.HybridLinearAttnBackend)
        hybrid.linear_attn_backend, hybrid._update_ple_state_after_mtp_verify = (
            self.backend,
            mock.Mock(),
        )
        with mock.patch.object(torch.Tensor, "is_cuda", True):  # its copies insist, but interpret
            hybrid.update_mamba_state_after_mtp_verify(
                indices(accepted, torch.long), None, None, None
            )
        for n, request in enumerate(requests):
            paths = [[n * size + t for t in path_to(last)] for last in range(size)]
            for path in paths:
                request.history.assert_outputs(o[path], [tokens[t] for t in path])
            request.history.tokens += [tokens[t] for t in paths[accepted[n]]]
            request.history.assert_state(*self.state_at(request.slot))
