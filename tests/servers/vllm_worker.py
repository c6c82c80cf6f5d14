"""One layer of vLLM and its metadata builder, both built by their own code, and a scheduler."""

import functools
import importlib
import sys
import tempfile
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
from servers.histories import DIM, WIDTH, History, tokens_of
from support.helpers import DEVICE, ON_GPU
from support.pools import indices
from vllm import distributed
from vllm.config import CUDAGraphMode, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.workspace import init_workspace_manager

BLOCK, HIDDEN, NAME = 64, 16, "model.layers.0.linear_attn"
_SHARED = "vllm.model_executor.layers.mamba.gdn."
LAYERS = {
    "qwen": f"{_SHARED}qwen_gdn_linear_attn.QwenGatedDeltaNetAttention",
    "olmo": f"{_SHARED}olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention",
    "kimi linear": f"{_SHARED}kimi_gdn_linear_attn.KimiGatedDeltaNetAttention",
    "kimi k3": "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
    "glm": "vllm.models.glm5next.common.kda.Glm5NextLinearAttention",
}
_OPTIONS = {"olmo": {"allow_neg_eigval": True}} | {
    x: {"lower_bound": -5.0} for x in ("kimi k3", "glm")
}


def _text_config(model, heads):
    bound = _OPTIONS.get(model, {}).get("lower_bound")
    kda = {"head_dim": DIM, "num_heads": heads[1], "short_conv_kernel_size": WIDTH}
    return SimpleNamespace(
        hidden_size=HIDDEN,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        linear_num_key_heads=heads[0],
        linear_num_value_heads=heads[1],
        linear_key_head_dim=DIM,
        linear_value_head_dim=DIM,
        linear_conv_kernel_dim=WIDTH,
        linear_allow_neg_eigval=model == "olmo",
        linear_attn_config=kda | {"gate_lower_bound": bound, "use_full_rank_gate": bool(bound)},
        linear_head_dim=DIM,
        linear_num_heads=heads[1],
        linear_lower_bound=bound,
    )


def _config(text, drafts, replayssm):
    config = VllmConfig(device_config=DeviceConfig(DEVICE.type))
    config.model_config = mock.Mock(dtype=torch.bfloat16, hf_text_config=text, hf_config=text)
    if drafts:
        config.speculative_config = mock.Mock(
            num_speculative_tokens=drafts,
            enable_adaptive_verification=False,
            parallel_drafting=False,
        )
        config.speculative_config.max_num_new_slots_for_drafting = 0
    cache, compilation = config.cache_config, config.compilation_config
    cache.enable_prefix_caching, cache.use_replayssm = True, replayssm
    cache.mamba_ssm_cache_dtype = "float32"
    cache.block_size = cache.mamba_block_size = BLOCK
    cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK
    compilation.cudagraph_mode, compilation.custom_ops = CUDAGraphMode.FULL_DECODE_ONLY, ["none"]
    compilation.max_cudagraph_capture_size = 64
    return config


class _WithGridFirst:
    """The interpreter would give a function for the grid its own kind of tensor."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **keywords):
            named = dict(zip(self.kernel.arg_names, arguments, strict=False)) | keywords
            self.kernel[grid(named)](*arguments, **keywords)

        return launch


@functools.cache
def _start():
    """As a worker does. Without a GPU, the platform is none that vLLM knows."""
    load_general_plugins()
    if ON_GPU:
        init_workspace_manager(DEVICE)
    else:
        for module in [
            x for x in sys.modules.values() if getattr(x, "__dict__", {}).get("PIN_MEMORY") is True
        ]:
            module.PIN_MEMORY = False
        causal_conv1d._causal_conv1d_fwd_kernel = _WithGridFirst(
            causal_conv1d._causal_conv1d_fwd_kernel
        )
        type(current_platform).num_compute_units = staticmethod(lambda _: 1)
        type(current_platform).current_device = staticmethod(lambda: DEVICE)
        type(current_platform).device_name = type(current_platform).device_type = "cpu"
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(DEVICE.type))):
        store = f"file://{tempfile.mkdtemp()}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()


class Request:
    def __init__(self, worker):
        self.slots = [next(worker.free) for _ in range(1 + worker.drafts)]
        self.spare_slot, self.history = next(worker.free), History(worker.weights)
        self.accepted, self.draft = 1, []

    def accept(self, count):
        self.history.tokens += self.draft[:count]
        self.accepted = count


class Worker:
    def __init__(self, model, drafts=0, replayssm=False, heads=(1, 2)):
        _start()
        text = _text_config(model, heads)
        self.config, self.drafts = _config(text, drafts, replayssm), drafts
        module, _, name = LAYERS[model].rpartition(".")
        self.kind = getattr(importlib.import_module(module), name)
        # An H100's choice. It sets how the server plans checkpoints.
        default = ("auto", "flashinfer" if model in ("qwen", "olmo") else "triton")
        with (
            set_current_vllm_config(self.config),
            mock.patch.object(qwen, "_resolve_gdn_prefill_backend", return_value=default),
        ):
            with set_default_torch_dtype(torch.bfloat16), DEVICE:
                self.layer = layer = self.kind(text, self.config, prefix=NAME)
            builder = layer.get_attn_backend().get_builder_cls()
            spec = MambaSpec(
                block_size=BLOCK, shapes=layer.get_state_shape(), dtypes=layer.get_state_dtype()
            )
            self.builder = builder(spec, [NAME], self.config, DEVICE)
        self.layer.enable_fused_gdn_spec_decode = False  # the server's own kernel for drafts alone
        torch.manual_seed(0)
        for name, x in layer.named_parameters():
            x.requires_grad_(False).normal_(-2.0 * (name == "A_log"), 0.3)
        self.weights = (
            layer.conv1d.weight.flatten(1),
            layer.A_log,
            layer.dt_bias,
            _OPTIONS.get(model, {}),
        )
        self.free = iter(range(1, 40))
        specs = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        layer.kv_cache = tuple(  # a new request's slots hold anything
            torch.full((40, *shape), torch.nan, dtype=dtype, device=DEVICE)
            for shape, dtype in specs
        )

    def state_at(self, slot):
        conv_states, pool = self.layer.kv_cache
        return conv_states[slot, : WIDTH - 1], pool[slot]

    def _metadata(self, batch, padding):
        """Padding is requests of no tokens, as in a CUDA graph."""
        lengths = [abs(count) for _, count in batch] + [0] * padding
        totals = [len(request.history) + abs(count) for request, count in batch] + [0] * padding
        table = torch.zeros(len(lengths), 8 + max(totals) // BLOCK + self.drafts, dtype=torch.int32)
        current = table[:, : 1 + self.drafts].clone()
        for row, (request, _) in enumerate(batch):
            column = (totals[row] - 1) // BLOCK
            table[row, :column], current[row] = request.spare_slot, torch.tensor(request.slots)
            table[row, column : column + len(request.slots)] = current[row]
        self.builder.mamba_aligned_state_indices = current.to(DEVICE)
        offsets = indices([0, *accumulate(lengths)])
        common = CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets.cpu(),
            seq_lens=indices(totals),
            seq_lens_cpu_upper_bound=indices(totals).cpu(),
            num_reqs=len(lengths),
            num_actual_tokens=sum(lengths) + padding * (1 + self.drafts),
            max_query_len=max(lengths),
            max_seq_len=max(totals),
            block_table_tensor=table.to(DEVICE),
            slot_mapping=offsets,
            is_prefilling=torch.tensor(
                [n > 1 or not x.history for x, n in batch] + [False] * padding
            ),
        )
        accepted = indices([request.accepted for request, _ in batch] + [1] * padding)
        guesses = torch.tensor([max(-count - 1, -1) for _, count in batch] + [-1] * padding)
        return self.builder.build(0, common, accepted, guesses)

    def forward(self, metadata, tokens, around=lambda call: call()):
        """What the core of the layer's `forward` was given, what it gave, and the output.

        `around` is given the core's call, and makes it.
        """
        layer, seen = self.layer, {}
        core = "_forward_core" if hasattr(layer, "_forward_core") else "_forward"
        norm = layer.norm if hasattr(layer, "norm") else layer.o_norm

        def note(original=getattr(layer, core), **given):  # noqa: B008
            qkv = given.get("mixed_qkv", given.get("qkv_proj_states"))
            gates = [given[name] for name in ("a", "b", "g1", "beta") if name in given]
            seen["tokens"] = tokens_of(qkv, *gates)
            around(functools.partial(original, **given))

        layers = self.config.compilation_config.static_forward_context
        context = ForwardContext(layers, metadata and {NAME: metadata}, {})
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
        with (
            mock.patch.object(layer, core, note),
            norm.register_forward_pre_hook(
                lambda _, x: seen.update(o=x[0].reshape(tokens, -1, DIM).clone())
            ),
            override_forward_context(context),
            torch.inference_mode(),
        ):
            y = layer(x) if core == "_forward_core" else layer(x, None)
        return seen.get("tokens"), seen.get("o"), y

    def time_prefill(self, lengths, around):
        batch = [(Request(self), length) for length in lengths]
        self.forward(self._metadata(batch, 0), sum(lengths), around)

    def step(self, *batch, padding=0):
        """Pairs of a request and its number of tokens, which is negative for a draft.

        Outputs are held to the token loop, and slots that the batch does not own stay as they are.
        """
        metadata, before = self._metadata(batch, padding), [x.clone() for x in self.layer.kv_cache]
        tokens, o, y = self.forward(metadata, metadata.num_actual_tokens + 1)
        start, owned = 0, []
        for request, count in batch:
            rows = slice(start, start + abs(count))
            request.history.assert_outputs(o[rows], tokens[rows])
            request.draft, start = tokens[rows], rows.stop
            owned += [*request.slots, request.spare_slot]
            if count > 0:
                request.history.tokens += tokens[rows]
                request.history.assert_state(*self.state_at(request.slots[0]))
        assert y[:start].isfinite().all()
        for now, then in zip(self.layer.kv_cache, before, strict=True):
            then[owned] = now[owned]
            torch.testing.assert_close(now, then, rtol=0, atol=0, equal_nan=True)
        return metadata
