"""`fastweight.nn` in one process."""

import weakref
from unittest import mock

import pytest
import torch
from support.helpers import DEVICE, offsets
from torch.utils.checkpoint import checkpoint

from fastweight.nn import GatedDeltaNet, GatedRMSNorm, KimiDeltaAttention, ShortConvolution
from fastweight.reference import layer as reference

each_kind = pytest.mark.parametrize("kind", [GatedDeltaNet, KimiDeltaAttention])


def build(kind=GatedDeltaNet, **options):
    torch.manual_seed(0)
    return kind(24, 1, 2, 32, 16, **{"device": DEVICE} | options)


def inputs(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def trained(layer, call=None, dtype=torch.float32):
    """The output of a packed batch, and all gradients."""
    x = inputs(1, 9, 24).to(dtype).requires_grad_()
    y, _ = (layer if call is None else call)(x, cu_seqlens=offsets(0, 2, 8))
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], inputs(1, 9, 24).to(y.dtype))


def test_the_names_and_shapes_that_checkpoints_hold():
    shapes = {name: [*x.shape] for name, x in build(conv_bias=True).state_dict().items()}
    assert shapes == {
        **{"in_proj_qkv.weight": [96, 24], "in_proj_z.weight": [32, 24]},
        **{"in_proj_a.weight": [2, 24], "in_proj_b.weight": [2, 24]},
        **{"conv1d.weight": [96, 1, 4], "conv1d.bias": [96], "A_log": [2], "dt_bias": [2]},
        **{"norm.weight": [16], "out_proj.weight": [24, 32]},
    }


def test_those_of_kda():
    def own(**options):
        weights = build(KimiDeltaAttention, gate_bias=True, **options).state_dict().items()
        shared = {(name, x.shape) for name, x in build().state_dict().items()}
        return {name: [*x.shape] for name, x in weights if (name, x.shape) not in shared}

    assert own(gate_rank=None) == {
        "in_proj_a.weight": [64, 24],
        "in_proj_z.bias": [32],
        "dt_bias": [64],
    }
    assert own(gate_rank=5) == {
        **{"in_proj_a.down.weight": [5, 24], "in_proj_a.up.weight": [64, 5], "dt_bias": [64]},
        **{"in_proj_z.down.weight": [5, 24], "in_proj_z.up.weight": [32, 5]},
        "in_proj_z.up.bias": [32],
    }


@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [(GatedDeltaNet, (2,), {}), (KimiDeltaAttention, (2, 32), {"lower_bound": -3.0})],
)
def test_the_layer_is_its_projections_around_the_token_loop(kind, gates, options):
    options = options | {"allow_neg_eigval": True, "activation": "sigmoid", "eps": 1e-3}
    layer = build(kind, conv_width=3, conv_bias=True, dtype=torch.float64, **options)

    def by_loop(x, cu_seqlens):
        y, state = reference.gated_delta_mixer(
            *(layer.in_proj_qkv(x), layer.in_proj_z(x).unflatten(2, (2, 16))),
            *(
                layer.in_proj_a(x).unflatten(2, gates),
                layer.in_proj_b(x),
                layer.conv1d.weight[:, 0],
            ),
            *(layer.A_log, layer.dt_bias, layer.norm.weight),
            **{"conv_bias": layer.conv1d.bias, "key_dim": 32, "cu_seqlens": cu_seqlens, **options},
        )
        return layer.out_proj(y.flatten(2)), state

    torch.testing.assert_close(*(trained(layer, f, torch.float64) for f in (layer, by_loop)))


def test_the_parts():
    convolution = ShortConvolution(6, 3, bias=True, device=DEVICE)
    norm, x = GatedRMSNorm(6, eps=0.1, activation="sigmoid", device=DEVICE), inputs(2, 5, 6)
    plain = torch.nn.Conv1d(6, 6, 3, padding=2, groups=6, device=DEVICE)
    plain.load_state_dict(convolution.state_dict())
    y, state = convolution(x, output_final_state=True)
    torch.testing.assert_close(y, torch.nn.functional.silu(plain(x.mT)[..., :5].mT))
    assert torch.equal(state, x[:, 3:].mT)
    expected = reference.rms_norm_gated(x, y, eps=0.1, activation="sigmoid")
    torch.testing.assert_close(norm(x, y), expected)


def test_the_meta_device_and_the_initialisation():
    with torch.device("meta"):
        layer = GatedDeltaNet(8, 100, 400, 2, 2, conv_bias=True)
        y, states = layer(torch.empty(3, 7, 8), output_final_state=True)
    assert [x.shape for x in (y, *states)] == [(3, 7, 8), (3, 1200, 3), (3, 400, 2, 2)]
    torch.manual_seed(0)
    for parameter in layer.to_empty(device=DEVICE).parameters():
        parameter.data.fill_(torch.nan)
    for module in layer.modules():
        module.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    rates, steps = layer.A_log.exp(), torch.nn.functional.softplus(layer.dt_bias)
    assert 0 < rates.min() < 1 < 15 < rates.max() <= 16
    assert 0.00099 < steps.min() < 0.0012 < 0.08 < steps.max() < 0.101


def test_the_initialisation_of_kda():
    rates = KimiDeltaAttention(8, 400, 400, 2, 2).A_log.exp()
    assert 1 <= rates.min() < 2 < 15 < rates.max() <= 16
    assert not build(KimiDeltaAttention, lower_bound=-5.0).A_log.any()


@each_kind
def test_autocast(kind):
    layer = build(kind)
    expected = trained(layer)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = trained(layer)
    assert [x.dtype for x in results] == [torch.bfloat16] + [torch.float32] * (len(results) - 1)
    assert all(torch.dist(a, b) < 0.1 * b.norm() for a, b in zip(results, expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@each_kind
def test_compile_fullgraph(kind, dynamic):
    layer = build(kind)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(trained(layer, compiled), trained(layer))


def test_activation_checkpointing():
    layer = build()
    results = trained(layer, lambda x, **batch: checkpoint(layer, x, use_reentrant=False, **batch))
    assert all(map(torch.equal, results, trained(layer)))


BAD = {
    "value_heads: expected a multiple of the 2 key heads": lambda: GatedDeltaNet(8, 2, 3),
    "key_dim: expected a positive integer, got 0": lambda: GatedDeltaNet(8, 1, 1, 0),
    "conv_width: expected a positive integer": lambda: build(conv_width=0),
    "activation: expected None or 'silu'": lambda: ShortConvolution(4, activation="relu"),
    "eps: expected a finite number": lambda: GatedRMSNorm(4, eps=-1),
    r"x: expected shape \[B, T, hidden_size=24\]": lambda: build()(inputs(9, 24)),
    "lengths: expected None unless there is a group": lambda: build()(
        inputs(1, 9, 24), lengths=[9]
    ),
    "module: expected a Gated DeltaNet layer": lambda: GatedDeltaNet.from_layer(GatedRMSNorm(4)),
    "module: expected a KDA layer": lambda: KimiDeltaAttention.from_layer(build()),
    "gate_rank: expected a positive integer": lambda: build(KimiDeltaAttention, gate_rank=0),
    "lower_bound: expected a negative": lambda: build(KimiDeltaAttention, lower_bound=5.0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def _kept_input(layer, x):
    """Whether the output projection's input outlives the call, and all gradients."""
    seen = []

    def watched(module, heads, original=torch.nn.Linear.forward):
        if module is layer.out_proj:
            seen.append(weakref.ref(heads.untyped_storage()))
        return original(module, heads)

    with mock.patch.object(torch.nn.Linear, "forward", watched):
        y, _ = layer(x, cu_seqlens=offsets(0, 2, 8))
    is_kept, leaves = seen[0]() is not None, [p for p in layer.parameters() if p.requires_grad]
    first, second = (
        torch.autograd.grad(y, leaves, x, retain_graph=again) for again in (True, False)
    )
    assert all(map(torch.equal, first, second))
    return is_kept, first


@each_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_the_output_projection_norms_again_rather_than_keep_its_input(kind, autocast):
    layer, x = build(kind), inputs(1, 9, 24)
    with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        is_kept, gradients = _kept_input(layer, x)
        layer.out_proj.register_forward_pre_hook(lambda *_: None)  # which might change the input
        is_kept_for_hook, plain = _kept_input(layer, x)
    assert (is_kept, is_kept_for_hook) == (False, True)
    assert all(map(torch.equal, gradients, plain))


def test_a_frozen_output_projection_keeps_nothing():
    layer, x = build(), inputs(1, 9, 24)
    gradients = _kept_input(layer, x)[1]
    layer.out_proj.requires_grad_(False)
    is_kept, others = _kept_input(layer, x)
    assert not is_kept
    assert all(map(torch.equal, others, gradients))
