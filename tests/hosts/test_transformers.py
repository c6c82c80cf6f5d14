"""`patch_transformers`, on small randomly initialised models."""

import sys
import types
from collections import Counter

import pytest
import torch
from support.helpers import DEVICE, ROOT
from support.models import (
    KDA_MODELS,
    MODELS,
    assert_agree,
    build,
    each_model,
    gradients_of,
    text,
    transformers,
    unpatched_is_pytorch,  # noqa: F401
)

import fastweight
from fastweight.integrations import transformers as integration


@each_model
def test_logits_gradients_and_greedy_text(kind, calls, level):
    def results(model):
        tokens = text(2, 70)
        output = model(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(output.loss, [*model.parameters()], materialize_grads=True)
        generated = model.generate(tokens[:, :9], max_new_tokens=6, do_sample=False)
        return output.logits, gradients, generated

    before = build(kind)
    expected, layers = (
        results(before),
        before.config.get_text_config().layer_types.count("linear_attention"),
    )
    rule = "kda" if kind in KDA_MODELS else "gated_delta_rule"
    with fastweight.patch_transformers():
        for model in before, build(kind):
            calls.clear()
            torch.testing.assert_close(results(model), expected, atol=1e-3, rtol=1e-3)
            counts = (
                {"_mix": 7}
                if level == "layer"
                else {f"chunk_{rule}": 2, f"fused_recurrent_{rule}": 5}
            )
            assert Counter(calls) == {name: count * layers for name, count in counts.items()}
    calls.clear()
    torch.testing.assert_close(results(before), expected)
    assert not calls


@pytest.mark.parametrize("lengths", [(25, 15), (25, 1, 14)], ids=str)
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear"])
def test_training_in_segments_through_one_cache(kind, lengths, level):
    model, tokens = build(kind), text(2, 40)
    expected = gradients_of(model, model(tokens, use_cache=False).logits)
    with fastweight.patch_transformers():
        cache = transformers.DynamicCache(config=model.config)
        pieces = [model(x, past_key_values=cache).logits for x in tokens.split(lengths, 1)]
        assert_agree(gradients_of(model, torch.cat(pieces, 1)), expected)


def test_left_padding_and_images_are_not_packing():
    model, tokens = build(), text(2, 12)
    mask = (torch.arange(12, device=DEVICE) >= torch.tensor([[0], [5]], device=DEVICE)).long()
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    planes = torch.tensor([0, 1, 2, 2, 2, 2, 4, 0, 0, 7, 8, 9], device=DEVICE).expand(3, 2, -1)
    with_text = torch.cat([positions[:1].expand(1, 2, -1), planes])

    def logits():
        calls = [{"attention_mask": mask, "position_ids": positions}]
        calls += [{"position_ids": x} for x in (planes, with_text)]
        return [model(tokens, **call, use_cache=False).logits for call in calls]

    expected = logits()
    with fastweight.patch_transformers():
        assert_agree(logits(), expected)


def test_the_patch_lists_what_it_replaced():
    with fastweight.patch_transformers() as patch:
        names, shown = patch.replaced, repr(patch)
        assert fastweight.patch_transformers().replaced == []
    prefix = "transformers.models.qwen3_5.modeling_qwen3_5."
    assert {name.removeprefix(prefix) for name in names if name.startswith(prefix)} == {
        *(integration._CHUNKED[0], integration._RECURRENT[0], "causal_conv1d_fn"),
        *("Qwen3_5GatedDeltaNet.forward", "Qwen3_5TextModel.forward"),
    }
    assert all(name in shown for name in names)
    assert patch.replaced == []
    covered = {name.split(".")[2] for name in names if name.startswith("transformers.")}
    assert covered == {kind.removesuffix("_text") for kind in MODELS}
    docs = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in docs for name in covered)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_layer_exports_to_onnx_as_before(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    layer, x = build().model.layers[0].linear_attn.cpu(), torch.randn(1, 9, 32)

    def exported():
        try:
            torch.onnx.export(
                layer,
                (x,),
                tmp_path / "layer.onnx",
                dynamo=dynamo,
                input_names=["x"],
                optimize=False,
            )
        except torch.onnx.errors.UnsupportedOperatorError as error:
            return str(error)
        return runtime.InferenceSession(tmp_path / "layer.onnx").run(None, {"x": x.numpy()})[0]

    with fastweight.patch_transformers():
        patched = exported()
    if isinstance(patched, str):  # the older exporter lacks an operator that transformers uses
        assert not dynamo
        assert patched == exported()
    else:
        assert_agree(torch.from_numpy(patched), layer(x))


@pytest.mark.slow
def test_torch_export_keeps_the_operator(level):
    layer, x = build().model.layers[0].linear_attn, torch.randn(1, 9, 32, device=DEVICE)
    with fastweight.patch_transformers():
        program = torch.export.export(layer, (x,))
    assert (
        f"fastweight.gated_delta_{'mixer' if level == 'layer' else 'rule'}"
        in program.graph_module.code
    )
    assert_agree(program.module()(x), layer(x))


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
    monkeypatch.setattr(integration, "_CHUNKED", ("no_such_function",))
    with pytest.raises(RuntimeError, match="nothing to patch: no model in this transformers"):
        fastweight.patch_transformers()
    monkeypatch.setattr(integration.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="nothing to patch: transformers is not installed"):
        fastweight.patch_transformers()
