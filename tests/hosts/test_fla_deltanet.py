"""fla's own Gated DeltaNet and KDA layers. Without a GPU, their kernels are interpreted."""

import sys

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, offsets

import fastweight
from fastweight.bench import layer_peers, stack
from fastweight.nn import GatedDeltaNet, KimiDeltaAttention
from fastweight.testing.accuracy import relative_errors
from fastweight.testing.layer import MIXER, LayerCase

layers = pytest.importorskip("fla.layers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::fla")]

each_layer = pytest.mark.parametrize(
    "options",
    [
        {"expand_v": 1},
        {"num_v_heads": 2, "conv_bias": True, "conv_size": 3, "allow_neg_eigval": True}
        | {"output_gate_activation": "sigmoid", "norm_eps": 1e-2},
        {"kind": KimiDeltaAttention},
        {"kind": KimiDeltaAttention, "num_v_heads": 2, "expand_v": 2, "conv_bias": True}
        | {"allow_neg_eigval": True, "safe_gate": True, "lower_bound": -5.0},
    ],
    ids=["plain", "every option", "kda", "bounded kda"],
)


class LoopIndex(int):
    """A compiled loop's index is a tensor, which fla's kernels cast. The interpreter's is not."""

    def to(self, _):
        return int(self)


@pytest.fixture(autouse=True)
def _untuned_and_interpretable(monkeypatch):
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0] * 3)
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.", "fla.modules.")) and not ON_GPU:
            monkeypatch.setitem(vars(module), "range", lambda *x: map(LoopIndex, range(*x)))


def build(options):
    torch.manual_seed(0)
    kind = getattr(layers, options.get("kind", GatedDeltaNet).__name__)
    options = {name: x for name, x in options.items() if name != "kind"}
    layer = kind(32, head_dim=16, num_heads=1, layer_idx=0, **options)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer.to(DEVICE)


def assert_agree(actual, expected):
    errors = relative_errors(actual, {name: x.double() for name, x in expected.items()})
    assert max(errors.values()) < (5e-3 if ON_GPU else 2e-4), errors  # there, fla uses tf32


def trained(layer):
    """Outputs, and the gradients of a dense and a packed batch together."""
    torch.manual_seed(1)
    x, dy = torch.randn(2, 2, 70, 32, device=DEVICE)
    layer.zero_grad()
    dense = layer(x.requires_grad_())[0]
    packed = layer(x[:1], cu_seqlens=offsets(0, 2, 67, 70))[0]
    torch.autograd.backward([dense, packed], [dy, dy[1:]])
    return {"dense": dense.detach(), "packed": packed.detach(), "dx": x.grad}


@each_layer
def test_from_layer(options):
    """Gradients are compared by putting them in the weights' place, and converting again."""
    theirs = build(options)
    ours = options.get("kind", GatedDeltaNet).from_layer(theirs)
    assert_agree(trained(ours), trained(theirs))
    for parameter in *ours.parameters(), *theirs.parameters():
        parameter.data = parameter.grad
    assert_agree(ours.state_dict(), ours.from_layer(theirs).state_dict())


@pytest.mark.parametrize("part", ["use_gate", "use_short_conv"])
def test_from_layer_needs_every_part(part):
    with pytest.raises(ValueError, match="module: expected a convolution and a gated norm"):
        GatedDeltaNet.from_layer(build({part: False}))


@each_layer
def test_patched_and_unpatched_agree(options):
    from fla.models.utils import Cache

    layer = build(options)

    def results():
        found = trained(layer.train()) | {n: x.grad for n, x in layer.named_parameters()}
        cache, x = Cache(), torch.randn(2, 12, 32, device=DEVICE)
        with torch.no_grad():
            for n, piece in enumerate(x.split([2, 1, 8, 1], 1)):
                found[f"step {n}"] = layer.eval()(piece, past_key_values=cache, use_cache=True)[0]
        inputs = torch.cat(cache[0]["conv_state"], 1)
        return found | {"inputs": inputs, "state": cache[0]["recurrent_state"]}

    expected = results()
    with fastweight.patch_fla(), torch.profiler.profile() as profile:
        assert_agree(results(), expected)
    ours = {f"fastweight::{x}" for x in ("causal_conv1d", "rms_norm_gated")}
    assert ours <= {event.name for event in profile.events()}


def test_bench_gives_fla_the_same_mixer():
    arguments = LayerCase(MIXER, (3, 20), 1, 2, 16, 16, dtype="fp32", states=False).arguments(
        DEVICE
    )
    expected, _ = fastweight.gated_delta_mixer(**arguments)
    assert_agree({"y": layer_peers.of_fla()[MIXER](**arguments)}, {"y": expected})


def test_bench_puts_fla_into_the_same_model():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    sizes = {name: 16 if size > 24 else 1 for name, size in stack._SIZES.items()}
    config = qwen.Qwen3_5TextConfig(vocab_size=1, **sizes | {"num_hidden_layers": 4})
    torch.manual_seed(0)
    model = qwen.Qwen3_5TextModel(config).to(DEVICE)
    for task, _ in stack._tasks(model, torch.randn(2, 3, 16, device=DEVICE)).values():
        with fastweight.patch_transformers():
            expected = task()
        with stack._with_fla(qwen):
            assert_agree({"y": task()}, {"y": expected})
