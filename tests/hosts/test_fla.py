"""`patch_fla`: how calls are routed, on a stand-in, and on a GPU fla's own layers."""

import importlib
import sys

import pytest
import torch
from support import diagonal, helpers
from support.helpers import DEVICE, assert_identical

import fastweight
from fastweight.integrations import fla as integration
from fastweight.testing.accuracy import relative_errors

# fla's order of arguments differs from ours. These answer with nothing but a word.
STAND_INS = {
    "gated_deltanet": """
def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None,
    output_final_state=False, state_v_first=False, cu_seqlens=None, cp_context=None,
    use_graph=False, **kwargs): return "theirs"
def fused_recurrent_gated_delta_rule(q, k, v, g=None, gk=None, gv=None, beta=None): return "theirs"
""",
    "gla": """
def chunk_gla(q, k, v, g, head_first=True): return "theirs"
def fused_recurrent_gla(q, k, v, gk=None, gv=None, scale=1.0): return "theirs"
""",
    "gsa": "def chunk_gsa(q, k, v, s, g=None, output_final_state=False): return 'theirs'",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package in fla's place, and returns its modules of layers."""

    def forget():
        for name in [name for name in sys.modules if name.split(".")[0] == "fla"]:
            yield name, sys.modules.pop(name)

    def install(layers):
        (tmp_path / "fla").mkdir()
        (tmp_path / "fla" / "__init__.py").touch()
        for name, source in ({"__init__": ""} | layers if layers else {}).items():
            (tmp_path / "fla" / "layers").mkdir(exist_ok=True)
            (tmp_path / "fla" / "layers" / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return [importlib.import_module(f"fla.layers.{name}") for name in layers]

    real = dict(forget())
    yield install
    list(forget())
    sys.modules.update(real)


def test_calls_that_we_can_serve(install):
    delta, gla, gsa = install(STAND_INS)
    arguments = helpers.make([3, 4], fused=True, state_v_first=True)
    q, k, v, g, beta = map(helpers.make([5]).get, ["q", "k", "v", "g", "beta"])
    keys, slots = (diagonal.tokens_of(diagonal.make(x, [5])).values() for x in ("gla", "gsa"))
    with fastweight.patch_fla():
        with fastweight.patch_fla():
            pass  # a second patch owns nothing, and undoes nothing
        results = helpers.run(arguments | {"cp_context": None}, delta.chunk_gated_delta_rule)
        assert_identical(results, helpers.run(arguments))
        o, _ = delta.fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta)
        assert torch.equal(o, fastweight.fused_recurrent_gated_delta_rule(q, k, v, g, beta)[0])
        o, _ = gla.fused_recurrent_gla(*keys)
        assert torch.equal(o, fastweight.fused_recurrent_gla(*keys, scale=1.0)[0])
        assert gsa.chunk_gsa(*slots)[1] == [None, None]
    assert gsa.chunk_gsa(*slots) == "theirs"


def test_any_other_call_goes_to_fla(install):
    delta, gla, _ = install(STAND_INS)
    q, k, v, g, beta = map(helpers.make([5]).get, ["q", "k", "v", "g", "beta"])
    options = {"cp_context": 1, "use_graph": True, "chunk_size": 16, "a_later_option": False}
    with fastweight.patch_fla():
        answers = [
            *(delta.chunk_gated_delta_rule(q, k, v, g, beta, **{n: x}) for n, x in options.items()),
            delta.chunk_gated_delta_rule(q.float(), k.float(), v, g, beta),
            delta.fused_recurrent_gated_delta_rule(q, k, v, beta=beta),
            delta.fused_recurrent_gated_delta_rule(q, k, v, gk=v),
            delta.fused_recurrent_gated_delta_rule(q, k, v, g, gv=v),
            gla.fused_recurrent_gla(q, k, k),
            gla.fused_recurrent_gla(q, k, k, k, k),
            gla.chunk_gla(q, k, k, k),  # an option of theirs that is on by default
        ]
        assert answers == ["theirs"] * 11
        for extra, keywords in [((None, 1.0, None), {}), ((), {"q": q})]:
            with pytest.raises(TypeError, match="fused_recurrent_gla"):
                gla.fused_recurrent_gla(q, k, k, k, *extra, **keywords)


def test_any_layer_that_calls_one_of_our_operators(install):
    kda = "def fused_recurrent_kda(q, k, v, g, beta, lower_bound=None, other=None): return 'theirs'"
    modules = install({"hgrn2": STAND_INS["gla"], "kda": kda, "mamba": "def scan(): ..."})
    q, k, v, _, beta = map(helpers.make([5], heads=(2, 2)).get, ["q", "k", "v", "g", "beta"])
    with fastweight.patch_fla() as patch:
        names = "hgrn2.chunk_gla", "hgrn2.fused_recurrent_gla", "kda.fused_recurrent_kda"
        assert patch.replaced == [f"fla.layers.{name}" for name in names]
        tokens = q, k, v, -k.abs(), beta
        o, _ = modules[1].fused_recurrent_kda(*tokens)
        assert torch.equal(o, fastweight.fused_recurrent_kda(*tokens)[0])
        assert modules[1].fused_recurrent_kda(*tokens, other=1) == "theirs"


def test_a_patched_function_compiles_though_theirs_does_not(install):
    _, gla, _ = install(STAND_INS)
    gla.fused_recurrent_gla = torch.compiler.disable(gla.fused_recurrent_gla)
    keys = list(diagonal.tokens_of(diagonal.make("gla", [5])).values())
    with fastweight.patch_fla():
        call = torch.compile(
            lambda: gla.fused_recurrent_gla(*keys), fullgraph=True, backend="eager"
        )
        assert torch.equal(call()[0], fastweight.fused_recurrent_gla(*keys, scale=1.0)[0])


@pytest.mark.parametrize(
    ("layers", "message"), [({}, "is not installed"), ({"gla": ""}, "no layer of this fla")]
)
def test_nothing_to_patch(install, layers, message):
    install(layers)
    with pytest.raises(RuntimeError, match=f"nothing to patch: .*{message}"):
        fastweight.patch_fla()


LAYERS = {
    "GatedDeltaNet": {"head_dim": 128, "num_heads": 4, "expand_v": 1},
    "GatedLinearAttention": {},
    "GatedSlotAttention": {"num_slots": 64},
    "RWKV6Attention": {"num_heads": 8, "expand_k": 1.0},
    "GatedDeltaProduct": {"head_dim": 128, "num_heads": 4, "expand_v": 1},
    "HGRN2Attention": {},
    "KimiDeltaAttention": {"head_dim": 128, "num_heads": 4},
    "MomAttention": {"head_dim": 128, "num_heads": 4, "expand_v": 1, "num_memories": 2},
    "Raven": {"num_slots": 64, "add_gumbel_noise": False},
    "RodimusAttention": {},
}


DECODE_ONLY = ("GatedDeltaProduct",)  # its chunked operator is fla's


def use_layer(layer):
    """Results of training, dense and packed, and of a prefill and decoding."""
    from fla.models.utils import Cache

    torch.manual_seed(1)
    x, cotangent = torch.randn(2, 2, 300, 512, dtype=torch.bfloat16, device=DEVICE)
    results, offsets = {}, helpers.offsets(0, 70, 75, 300)
    trains = type(layer).__name__ not in DECODE_ONLY
    for name, rows, packing in [("dense", 2, {}), ("packed", 1, {"cu_seqlens": offsets})] * trains:
        leaves = {"x": x[:rows].requires_grad_(), **dict(layer.named_parameters())}
        results[name] = layer(leaves["x"], **packing)[0]
        gradients = torch.autograd.grad(
            results[name], list(leaves.values()), cotangent[:rows], materialize_grads=True
        )
        results |= {f"{name} d{n}": d for n, d in zip(leaves, gradients, strict=True)}
    cache = Cache()
    with torch.no_grad():
        for n, piece in enumerate(x.split([290, 1, 1, 8], 1)[not trains :]):
            results[f"step {n}"] = layer.eval()(piece, past_key_values=cache, use_cache=True)[0]
    states = cache[0]["recurrent_state"]
    results |= {
        f"state {n}": x for n, x in enumerate([states] if torch.is_tensor(states) else states)
    }
    layer.train()
    return {name: x.detach() for name, x in results.items() if x is not None}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_agree_patched_and_unpatched(kind, monkeypatch):
    layers = pytest.importorskip("fla.layers")
    torch.manual_seed(0)
    layer = getattr(layers, kind)(hidden_size=512, layer_idx=0, **LAYERS[kind])
    for parameter in layer.parameters():  # some start at zero, which would hide their paths
        parameter.data += 0.02 * torch.randn_like(parameter)
    layer.to(DEVICE, torch.bfloat16)
    expected = use_layer(layer)

    def never_theirs(serve, ours, original, adapted=integration._adapted):
        def refuse(*_, **__):
            raise AssertionError("the call went to fla")

        refuse.__wrapped__ = original
        mixes_dtypes = kind == "RodimusAttention" and original.__name__ == "fused_recurrent_gla"
        return adapted(serve, ours, original if mixes_dtypes else refuse)

    monkeypatch.setattr(integration, "_adapted", never_theirs)
    with fastweight.patch_fla():
        errors = relative_errors(use_layer(layer), {n: x.double() for n, x in expected.items()})
    print(kind, "worst", max(errors.items(), key=lambda item: item[1]))
    # Twice the bound for gradients, as both sides have errors of their own.
    assert not {name: error for name, error in errors.items() if error > 3e-2}
