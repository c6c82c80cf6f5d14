"""Hooks that put fastweight's kernels into the dispatchers of SGLang's back ends."""

from typing import Any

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


def _take_over(dispatcher: Any, backend: Any, rule: str, ours: Any) -> None:
    """Of the kernels for decoding and drafts, only Triton's: others may lay a pool out anew."""
    if get_exec().deterministic.enable_deterministic_inference:
        return announce(f"leaves {rule} to SGLang's kernels, as inference is deterministic")
    theirs = type(ours).__bases__[-1]
    roles = [name for name in _ROLES if type(getattr(dispatcher, name, None)) is theirs]
    roles = [*dict.fromkeys(["extend_kernel", *roles])]
    for name in roles:
        setattr(dispatcher, name, ours)
    announce(f"serves {rule} in SGLang: {', '.join(map(_ROLES.__getitem__, roles))}")
    runner = backend._model_runner  # its capture of CUDA graphs compiles the other kernels
    for layer in runner.model.modules():
        if isinstance(layer, RadixLinearAttention):
            ours.warm_up(layer, backend.state_pool.mamba_cache.temporal[0], runner.dtype)


def _after_gdn_dispatcher(dispatcher: Any, backend: Any, *_: Any) -> None:
    ours = FastweightGDNKernel(round_beta_to_input_dtype=backend._round_beta_to_input_dtype)
    _take_over(dispatcher, backend, "Gated DeltaNet", ours)


def _after_kda_dispatcher(dispatcher: Any, backend: Any, *_: Any) -> None:
    _take_over(dispatcher, backend, "KDA", FastweightKDAKernel())


def _after_choice_of_checkpoints(in_fp32: bool, kernel: Any) -> bool:
    """Otherwise the server would ask for the state that enters every chunk."""
    return in_fp32 or isinstance(kernel, FastweightGDNKernel)


def install() -> None:
    hooks = {
        f"{_GDN}.GDNAttnBackend._create_kernel_dispatcher": _after_gdn_dispatcher,
        f"{_GDN}.use_track_state_snapshot": _after_choice_of_checkpoints,
        f"{_KDA}.KDAAttnBackend._create_kernel_dispatcher": _after_kda_dispatcher,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AFTER)
