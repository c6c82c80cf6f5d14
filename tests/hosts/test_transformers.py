"""`patch_transformers`, on small randomly initialised models."""

import inspect
import sys
import types

import pytest
import torch
from support.helpers import DEVICE

import fastweight
from fastweight.integrations import transformers as integration

transformers = pytest.importorskip("transformers")

SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 8},
    **{"pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
EXPERTS = {
    **{"num_experts": 2, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
MODELS = {"qwen3_next": EXPERTS, "qwen3_5_text": {}, "qwen3_5_moe_text": EXPERTS, "olmo_hybrid": {}}
each_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(autouse=True)
def _unpatched_is_pytorch(monkeypatch):
    """Where fla is installed, the models would call it, even on a CPU."""
    for module in integration._modules():
        for name in integration._CHUNKED, integration._RECURRENT:
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def text(*shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


@pytest.fixture
def calls(monkeypatch):
    """The names of our operators, each time that a model calls one."""
    seen = []
    for name in "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule":

        def spy(*arguments, name=name, **keywords):
            seen.append(name)
            return getattr(fastweight, name)(*arguments, **keywords)

        monkeypatch.setattr(integration, name, spy)
    return seen


@each_model
def test_logits_gradients_and_greedy_text(kind, calls):
    def results(model):
        tokens = text(2, 70)
        output = model(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        generated = model.generate(tokens[:, :9], max_new_tokens=6, do_sample=False)
        return output.logits, gradients, generated

    before = build(kind)
    expected = results(before)
    with fastweight.patch_transformers():
        for model in before, build(kind):
            calls.clear()
            torch.testing.assert_close(results(model), expected, atol=1e-3, rtol=1e-3)
            assert calls.count("chunk_gated_delta_rule") == 4
            assert calls.count("fused_recurrent_gated_delta_rule") == 10
    calls.clear()
    torch.testing.assert_close(results(before), expected)
    assert not calls


@each_model
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_stay_apart(kind, use_cache):
    model, lengths = build(kind), [5, 1, 70, 2]
    tokens, counts = text(1, sum(lengths)), torch.tensor(lengths, device=DEVICE)
    alone = torch.cat([model(piece).logits for piece in tokens.split(lengths, 1)], 1)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    owners = torch.repeat_interleave(counts)
    positions = torch.arange(sum(lengths), device=DEVICE) - offsets[owners]
    allowed = (owners[:, None] == owners).tril()[None, None]  # for the layer of full attention
    packing = {"cu_seq_lens_q": offsets, "seq_idx": owners[None].int(), "use_cache": use_cache}
    masks = {"full_attention": allowed, "linear_attention": None}
    with fastweight.patch_transformers():
        packed = model(tokens, attention_mask=masks, position_ids=positions[None], **packing).logits
    torch.testing.assert_close(packed, alone, atol=1e-3, rtol=1e-3)


def test_packing_without_offsets_is_refused():
    rule = integration._adapted(fastweight.chunk_gated_delta_rule)
    with pytest.raises(ValueError, match="cu_seq_lens_q: expected the offsets of a packed batch"):
        rule(*[None] * 5, seq_idx=torch.zeros(1, 3))


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_later_model_is_found_by_symbol_and_keeps_its_earlier_states(monkeypatch, tokens):
    module = types.ModuleType("later_model")
    module.torch_chunk_gated_delta_rule = original = lambda: None
    monkeypatch.setitem(sys.modules, module.__name__, module)
    x, state = torch.rand(1, 2, 4, tokens).permute(0, 3, 1, 2), torch.ones(1, 2, 4, 4)
    arguments = {"g": -x[..., 0], "beta": x[..., 0], "initial_state": state}
    arguments["output_final_state"] = True
    with fastweight.patch_transformers():
        with fastweight.patch_transformers():
            pass  # a second patch owns nothing, and undoes nothing
        results = module.torch_chunk_gated_delta_rule(x, x, x, **arguments, chunk_size=16, stray=1)
    torch.testing.assert_close(results, fastweight.reference.gated_delta_rule(x, x, x, **arguments))
    assert results[1].data_ptr() != state.data_ptr()
    assert state.eq(1).all()
    assert module.torch_chunk_gated_delta_rule is original


def test_nothing_to_patch(monkeypatch):
    monkeypatch.setattr(integration, "_CHUNKED", "no_such_function")
    with pytest.raises(RuntimeError, match="nothing to patch: no model in this transformers"):
        fastweight.patch_transformers()
    monkeypatch.setattr(integration.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="nothing to patch: transformers is not installed"):
        fastweight.patch_transformers()
