"""Small, randomly initialised models of transformers: one of each that has a delta rule."""

import functools
import inspect

import pytest
import torch
from support.helpers import DEVICE

from fastweight.integrations import transformers as integration

transformers = pytest.importorskip("transformers")

_modules = functools.cache(integration._modules)
_SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    **{"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_EXPERTS = {
    **{"num_experts": 2, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
_INDEXED = {
    **{"layer_types": None, "full_attention_interval": 2, "hc_count": 2, "hc_lowrank": 8},
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": 128, "indexer_compress_ratio": 4},
}
_SLIDING = {
    "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
    "sliding_window": 9,
}
_KDA = {
    **{"linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 8, "q_lora_rank": 8},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "bos_token_id": None},
    **{"mlp_layer_types": ["dense"] * 3, "first_k_dense_replace": 3},
}
_GLM = {
    **{"qk_rope_head_dim": 0, "qk_nope_head_dim": 16, "hc_mult": 2},
    **{"index_n_heads": 2, "index_head_dim": 16, "index_topk": 128},
}
_MODELS = {
    "qwen3_next": _EXPERTS,
    "qwen3_5_text": {},
    "qwen3_5_moe_text": _EXPERTS,
    "olmo_hybrid": {},
    "lara_mini": _EXPERTS | _SLIDING,
    "qwen4_text": _INDEXED,
    "qwen4_moe_text": _INDEXED | _EXPERTS,
    "qwen4_exp_text": _INDEXED | _EXPERTS,
    "kimi_linear": _KDA,
    "glm5_next_text": _KDA | _GLM,
    "bailing_hybrid": _KDA,
}
_BOUNDED = "glm5_next_text", "bailing_hybrid"
KDA_MODELS = "kimi_linear", *_BOUNDED
MODELS = [kind for kind in _MODELS if kind in transformers.CONFIG_MAPPING]
each_model = pytest.mark.parametrize("kind", MODELS)


def build(kind="qwen3_5_text", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _MODELS[kind])
    auto = transformers.AutoModelForCausalLM
    if kind == "glm5_next_text":  # it has no head of its own
        vision = {"depth": 0, "hidden_size": 8, "num_heads": 1, "out_hidden_size": 32}
        vision |= {"projection_intermediate_size": 8, "patch_size": 2, "initializer_range": 0.2}
        config = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, **options)
    for name, x in model.named_parameters():
        if name.endswith("A_log"):  # weak decay, so that a leak would show
            x.data.uniform_(*(-1, 0) if kind in _BOUNDED else (-4, -1))
    return model.to(DEVICE).eval()


@pytest.fixture(autouse=True)
def unpatched_is_pytorch(monkeypatch):
    """Where fla is installed, the models would call it, even on a CPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for module in _modules():
        for name in vars(module).keys() & {*integration._CHUNKED, *integration._RECURRENT}:
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))


def text(*shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def gradients_of(model, logits):
    """The logits, and the parameters' gradients for a seeded loss on them."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits)
    loss = (logits * weights).sum()
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return logits.detach(), torch.cat([x.flatten() for x in gradients])


def assert_agree(actual, expected):
    pairs = [(actual, expected)] if torch.is_tensor(actual) else zip(actual, expected, strict=True)
    errors = [float((a - b).detach().norm() / b.detach().norm()) for a, b in pairs]
    assert all(error < 2e-4 for error in errors), errors
