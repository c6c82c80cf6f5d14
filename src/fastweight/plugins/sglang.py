"""Hooks that put fastweight's kernels into the dispatchers of SGLang's back ends."""

from typing import Any

import torch
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec

from fastweight.plugins import announce
from fastweight.plugins.sglang_kernels import FastweightGDNKernel, FastweightKDAKernel

_GDN = "sglang.srt.layers.attention.linear.gdn_backend"
_KDA = "sglang.srt.layers.attention.linear.kda_backend"
_ROLES = {
    "extend_kernel": "prefill",
    "decode_kernel": "decoding",
    "verify_kernel": "drafts",
    "tree_verify_kernel": "draft trees",
}


def _take_over(dispatcher: Any, rule: str, ours: Any) -> None:
    """Of the kernels for decoding and drafts, only Triton's: others may lay a pool out anew."""
    if get_exec().deterministic.enable_deterministic_inference:
        return announce(f"leaves {rule} to SGLang's kernels, as inference is deterministic")
    theirs = type(ours).__bases__[-1]
    roles = [name for name in _ROLES if type(getattr(dispatcher, name, None)) is theirs]
    roles = [*dict.fromkeys(["extend_kernel", *roles])]
    for name in roles:
        setattr(dispatcher, name, ours)
    announce(f"serves {rule} in SGLang: {', '.join(map(_ROLES.__getitem__, roles))}")


def _after_gdn_dispatcher(dispatcher: Any, backend: Any, *_: Any) -> None:
    ours = FastweightGDNKernel(round_beta_to_input_dtype=backend._round_beta_to_input_dtype)
    _take_over(dispatcher, "Gated DeltaNet", ours)


def _after_kda_dispatcher(dispatcher: Any, *_: Any) -> None:
    _take_over(dispatcher, "KDA", FastweightKDAKernel())


def _after_choice_of_checkpoints(in_fp32: bool, kernel: Any) -> bool:
    """Otherwise the server would ask for the state that enters every chunk."""
    return in_fp32 or isinstance(kernel, FastweightGDNKernel)


@torch.no_grad()
def _after_prewarm(_: None, backend: Any, model: torch.nn.Module) -> None:
    """The capture of CUDA graphs compiles the other kernels."""
    if isinstance(kernel := backend.kernel_dispatcher.extend_kernel, FastweightGDNKernel):
        for layer in model.modules():
            if isinstance(layer, RadixLinearAttention):
                pool = backend.state_pool.mamba_cache.temporal[0]
                kernel.warm_up(layer, pool, backend._model_runner.dtype)


def install() -> None:
    hooks = {
        f"{_GDN}.GDNAttnBackend._create_kernel_dispatcher": _after_gdn_dispatcher,
        f"{_GDN}.GDNAttnBackend.prewarm_flashinfer_extend": _after_prewarm,
        f"{_GDN}.use_track_state_snapshot": _after_choice_of_checkpoints,
        f"{_KDA}.KDAAttnBackend._create_kernel_dispatcher": _after_kda_dispatcher,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AFTER)
