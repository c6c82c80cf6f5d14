"""What transformers users do with a layer keeps working with the mixer inside it."""

import inspect

import pytest
import torch
from support.helpers import DEVICE
from support.models import (
    KDA_MODELS,
    assert_agree,
    build,
    each_model,
    text,
    unpatched_is_pytorch,  # noqa: F401
)

import fastweight
from fastweight.integrations import transformers_known
from fastweight.nn import GatedDeltaNet, KimiDeltaAttention

LAYERS = "GatedDeltaNet", "DeltaAttention", "LinearAttention"


def first_layer(model):
    return next(x for x in model.modules() if type(x).__name__.endswith(LAYERS))


def assert_unchanged(results, calls, expected_calls):
    expected = results()
    with fastweight.patch_transformers():
        torch.testing.assert_close(results(), expected, atol=1e-3, rtol=1e-3)
    assert set(calls) == expected_calls


@each_model
def test_from_layer(kind):
    """Gradients are compared by putting them in the weights' place, and converting again."""
    theirs = first_layer(build(kind))
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = (KimiDeltaAttention if kind in KDA_MODELS else GatedDeltaNet).from_layer(theirs)
    x, dy = torch.randn(2, 2, 70, 32, device=DEVICE)
    results = []
    for layer, call in (ours, lambda x: ours(x)[0]), (theirs, theirs):
        y = call(leaf := x.clone().requires_grad_())
        y.backward(dy)
        for parameter in layer.parameters():
            parameter.data = parameter.grad
        results.append([y, leaf.grad])
    assert_agree(results[0], results[1])
    assert_agree([*ours.parameters()], [*ours.from_layer(theirs).parameters()])


def test_from_layer_copies_and_keeps_each_dtype():
    theirs = first_layer(build()).bfloat16()
    theirs.A_log.data = theirs.A_log.data.float()
    ours = GatedDeltaNet.from_layer(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.A_log.data_ptr() != theirs.A_log.data_ptr()
    theirs.load_state_dict(ours.state_dict())


def test_from_layer_refuses_what_it_would_lose():
    layer = first_layer(build())
    layer.activation = "gelu"
    with pytest.raises(ValueError, match="module: expected SiLU after the convolution, got 'gelu'"):
        GatedDeltaNet.from_layer(layer)
    layer.out_proj = torch.nn.Linear(32, 32)
    with pytest.raises(ValueError, match=r"module: expected plain weights.*got out_proj\.bias"):
        GatedDeltaNet.from_layer(layer)


@each_model
def test_the_cache_holds_what_it_would_unpatched(kind, calls):
    model, tokens = build(kind), text(2, 12)

    @torch.no_grad()
    def results():
        cache, logits = None, []
        for piece in tokens.split([2, 1, 8, 1], 1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, [*logits, output.logits]
        own = cache.layers[0]
        return logits, own.conv_states[0], own.recurrent_states[0], int(cache.get_seq_length())

    assert_unchanged(results, calls, {"_mix"})


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"cache_implementation": "static"}], ids=["beams", "static"]
)
def test_ways_to_generate(options, calls):
    model, tokens = build(), text(2, 7)
    mask = (torch.arange(7, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)).long()
    call = {"attention_mask": mask, "max_new_tokens": 5, "disable_compile": True, **options}
    assert_unchanged(lambda: model.generate(tokens, **call), calls, {"_mix"})


def test_assisted_decoding():
    model, tokens = build(), text(1, 4).repeat(1, 3)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this transformers refuses it for these models")
    expected = model.generate(tokens, max_new_tokens=8)
    with fastweight.patch_transformers():
        assisted = model.generate(tokens, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(assisted, expected)


@pytest.mark.parametrize("part", ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "norm"])
def test_hooks(part, calls):
    """One on the norm needs the norm to be called."""
    model, tokens = build(), text(1, 9)
    getattr(first_layer(model), part).register_forward_hook(lambda _, __, y: y.flip(-1))
    by_functions = {"chunk_gated_delta_rule"} if part == "norm" else set()
    assert_unchanged(lambda: model(tokens).logits, calls, {"_mix", *by_functions})


@pytest.mark.slow
def test_lora(calls):
    peft = pytest.importorskip("peft")
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model, tokens = peft.get_peft_model(build(), config), text(2, 9)
    adapters = [x for x in model.parameters() if x.requires_grad]
    assert_unchanged(
        lambda: torch.autograd.grad(model(tokens, labels=tokens).loss, adapters), calls, {"_mix"}
    )
    with pytest.raises(
        ValueError, match="module: expected plain weights, with any adapters merged"
    ):
        GatedDeltaNet.from_layer(first_layer(model))


@pytest.mark.slow
def test_offloaded_weights(calls):
    model, tokens = pytest.importorskip("accelerate").cpu_offload(build(), DEVICE), text(2, 9)
    assert_unchanged(lambda: model(tokens).logits.detach(), calls, {"chunk_gated_delta_rule"})


def test_another_activation(calls):
    model, tokens = build(), text(1, 9)
    for layer in model.model.layers[::2]:
        layer.linear_attn.activation = "gelu"
    assert_unchanged(lambda: model(tokens).logits, calls, {"chunk_gated_delta_rule"})


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("Qwen3_5GatedDeltaNet", "b.sigmoid()", "b.sigmoid() * 0.5"),
        ("Qwen3_5GatedDeltaNet", "b.sigmoid()", "b"),
        (
            "Qwen3_5GatedDeltaNet",
            "self.in_proj_a(hidden_states)",
            "self.in_proj_a(hidden_states).tanh()",
        ),
        ("Qwen3_5RMSNormGated", "self.weight *", "(1 + self.weight) *"),
    ],
)
def test_a_release_that_changes_the_layer_gets_the_functions(part, old, new, calls, monkeypatch):
    model, tokens = build(), text(1, 9)
    module = inspect.getmodule(type(model))
    assert transformers_known.known_norm(module, module.Qwen3_5GatedDeltaNet)
    source = inspect.getsource(inspect.unwrap(getattr(module, part).forward))
    assert old in source
    changed = {}
    exec("if True:\n" + source.replace(old, new), vars(module), changed)
    monkeypatch.setattr(getattr(module, part), "forward", changed["forward"])
    assert_unchanged(lambda: model(tokens).logits, calls, {"chunk_gated_delta_rule"})
