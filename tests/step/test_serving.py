"""The update, verify and commit: their results, and what they leave in the pool."""

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, assert_within_bounds
from support.pools import (
    BUFFER,
    FUSED,
    PARENTS,
    POOL,
    ROWS,
    SLOTS,
    assert_commit,
    assert_unchanged,
    assert_update,
    assert_verify,
    cloned,
    indices,
    make_update,
)

from fastweight import batch_invariant, fused_recurrent_gated_delta_rule_update, use_backend
from fastweight import verify_gated_delta_rule as verify
from fastweight.runtime.compile import Kernel

LAYERS = [
    {},
    FUSED,
    {"channel_gate": True, "lower_bound": -5.0, **FUSED},
    {"dtype": "fp32", "channel_gate": True, "channel_beta": True, "dims": (20, 9), **FUSED},
    {"dtype": "fp16", "pool_dtype": torch.bfloat16, "heads": (2, 2), "state_v_first": True},
    {"dtype": "fp32", "pool_dtype": torch.bfloat16, "fused": True},
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_packed_chains(portable_backend, layer):
    assert_update(make_update([3, 0, 1, 2], [0, 4, -1, 2], [1, 3, 0, -1], **layer))


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_packed_trees(portable_backend, layer):
    arguments = make_update([7, 0, 4], [0, 4, -1], [1, 3, 0], tree=True, **layer)
    assert_verify({n: x for n, x in arguments.items() if n not in (BUFFER, ROWS)})
    assert_commit({n: x for n, x in arguments.items() if n not in (BUFFER, ROWS)}, [5, -1, 2])
    assert_update(arguments)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("sequences", [1, 150 if ON_GPU else 2])
def test_decode(portable_backend, v_first, sequences):
    layer = {"dims": (128, 128), "packed": False, "fused": True, "state_v_first": v_first}
    assert_update(make_update([1] * sequences, **layer))


@pytest.mark.parametrize(
    "change",
    [
        {"disable_state_update": True},
        {"disable_output_calculation": True},
        {"disable_state_update": True, "disable_output_calculation": True},
        {POOL: None},
        {"cache_steps": 5, "scale": 1},
    ],
    ids=str,
)
def test_options(portable_backend, change):
    assert_update(make_update([5, 5], rows=[2, 0], tree=True, packed=False) | change)


@pytest.mark.parametrize("outputs", [False, True])
def test_parents_are_followed_without_a_buffer(portable_backend, outputs):
    arguments = make_update([6, 6], tree=True, packed=False)
    assert_update(arguments | {"disable_output_calculation": not outputs})


def test_no_beta_means_ones(portable_backend):
    arguments = make_update([2, 1])
    assert_update(arguments | {"beta": None}, meant={"beta": torch.ones_like(arguments["beta"])})


@pytest.mark.parametrize("lengths", [[], [0], [0, 0]], ids=str)
def test_no_tokens(portable_backend, lengths):
    arguments = make_update(lengths)
    assert assert_update(arguments).shape == (1, 0, 2, 16)
    assert_verify(arguments | {"max_seqlen": 0})
    assert_commit(arguments, [-1] * len(lengths))


@pytest.mark.parametrize("tokens", [1, 16, 17, 33, 64, 65])
@pytest.mark.parametrize("tree", [False, True])
def test_draft_sizes(portable_backend, tokens, tree):
    layer = {"dims": (128, 128), "heads": (2, 4)} if ON_GPU else {"heads": (1, 1)}
    arguments = make_update([tokens], tree=tree, packed=False, **layer, **FUSED)
    with use_backend("auto" if tree and tokens > 64 else portable_backend):  # no kernel takes those
        assert_verify(arguments)
        assert_commit(arguments, [tokens - 1])


@pytest.fixture
def launched(monkeypatch):
    """The name and the arguments of each kernel that starts."""
    seen, original = [], Kernel.start

    def start(kernel, grid, arguments, tensors):
        seen.append((kernel.function.__name__, arguments))
        original(kernel, grid, arguments, tensors)

    monkeypatch.setattr(Kernel, "start", start)
    return seen


@pytest.mark.parametrize(("tokens", "dims"), [(16, (128, 128)), (17, (100, 48)), (64, (32, 16))])
def test_a_tree_with_a_gate_per_channel(triton_backend, launched, tokens, dims):
    arguments = make_update(
        [tokens, 2], tree=True, channel_gate=True, dims=dims, heads=(1, 1), **FUSED
    )
    arguments["g"][..., ::5] += 300 * arguments["g"][..., ::5].abs()
    assert_verify(arguments)
    assert [name for name, _ in launched] == ["verify_tree"]


def test_a_forced_back_end_refuses_a_tree_that_no_kernel_takes(triton_backend):
    arguments = make_update([65], tree=True, packed=False, heads=(1, 1))
    before = cloned(arguments)
    with pytest.raises(
        ValueError, match=rf"{PARENTS}: on the triton .* at most 64 tokens, got .*65"
    ):
        assert_update(arguments)
    assert_unchanged(arguments, before)


def test_the_largest_tree_with_snapshots(portable_backend):
    arguments = make_update([64], rows=[0], tree=True, packed=False, heads=(1, 1))
    arguments[PARENTS][0, 1:] = torch.arange(63, device=DEVICE)
    arguments[PARENTS][0, 60:] = indices([0, -1, 59, 62])
    assert_update(arguments)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("dims", [(48, 48), (100, 100), (96, 192), (256, 512)], ids=str)
def test_head_sizes(portable_backend, dims, v_first):
    layer = {"dims": dims, "heads": (1, 3) if ON_GPU else (1, 1), "state_v_first": v_first}
    arguments = make_update([3], tree=True, packed=False, **layer)
    assert_verify(arguments)
    if ON_GPU or dims[1] < 512:
        assert_update(arguments | make_update([3], rows=[1], tree=True, packed=False, **layer))


def test_a_packed_chain_is_verified_up_to_max_seqlen(portable_backend):
    arguments = make_update([18, 0, 2], heads=(1, 1)) | {"max_seqlen": 18}
    assert_verify(arguments)
    assert_commit(arguments, [3, -1, 1])


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("channel_gate", [False, True])
def test_any_gate(portable_backend, dtype, channel_gate):
    arguments = make_update([12], tree=True, dtype=dtype, channel_gate=channel_gate)
    for token, gate in (0, -90), (3, -2), (4, -torch.inf), (6, -1e4):
        arguments["g"][0, token, 1] = gate
    assert_verify(arguments)
    assert_update(arguments)


@pytest.mark.parametrize("beta", [0.99, 1.9])
def test_verify_on_one_repeated_key(portable_backend, beta):
    arguments = make_update([64], packed=False, heads=(1, 1), dims=(128, 32))
    arguments["k"][:] = arguments["k"][:, :1].clone()
    arguments |= {"g": arguments["g"] * 0, "beta": arguments["beta"] * 0 + beta}
    assert_verify(arguments, slack=4)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_verify_keeps_the_range_of_bf16(portable_backend, size):
    arguments = make_update([5], tree=True, **FUSED)
    assert_verify(arguments | {name: arguments[name] * size for name in ("v", POOL)})


def _inside_pages(x):
    pages = x.new_full((len(x), x[0].numel() + 12), torch.nan)
    return pages[:, 4:-8].view(x.shape).copy_(x)


LAYOUTS = {
    "pages": _inside_pages,
    "transposed": lambda x: x.mT.contiguous().mT,
    "interleaved": lambda x: torch.stack([x, x], -1)[..., 1],
    "heads outermost": lambda x: x.transpose(0, -3).contiguous().transpose(0, -3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pool_with_any_strides(portable_backend, layout):
    arguments = make_update([3, 2], rows=[2, 0], tree=True)
    for name in POOL, BUFFER:
        arguments[name] = LAYOUTS[layout](arguments[name])
    assert_verify({n: x for n, x in arguments.items() if n not in (BUFFER, ROWS)})
    assert_update(arguments)


def test_inputs_and_indices_with_any_strides(portable_backend):
    arguments = make_update([3, 2], rows=[2, 0], tree=True, **FUSED)
    projection = torch.cat([arguments[name].flatten(2) for name in "qkv"], 2)
    for name, part in zip("qkv", projection.split([32, 32, 32], 2), strict=True):
        arguments[name] = part.view(arguments[name].shape)
    for name in SLOTS, ROWS, PARENTS, "cu_seqlens", "g", "beta", "A_log":
        arguments[name] = LAYOUTS["interleaved"](arguments[name])
    assert_update(arguments)


@pytest.mark.parametrize("layout", [*LAYOUTS, "v itself"])
def test_out(portable_backend, layout):
    arguments = make_update([4, 4], tree=True, packed=False)
    expected = fused_recurrent_gated_delta_rule_update(**cloned(arguments))
    out = arguments["v"] if layout == "v itself" else LAYOUTS[layout](torch.zeros_like(expected))
    assert fused_recurrent_gated_delta_rule_update(**arguments, out=out) is out
    assert torch.equal(out, expected)


def test_a_bf16_pool_is_rounded_once_per_call(portable_backend):
    narrow = make_update([9], pool_dtype=torch.bfloat16)
    wide = narrow | {POOL: narrow[POOL].float()}
    for arguments in narrow, wide:
        fused_recurrent_gated_delta_rule_update(**arguments)
    exact = {"final_state": wide[POOL].bfloat16().double()}
    assert_within_bounds({"final_state": narrow[POOL]}, exact, torch.bfloat16, 0.1)


def test_in_the_invariant_mode_verify_equals_decoding_bit_for_bit(portable_backend):
    arguments = make_update([3, 3], packed=False, **FUSED)
    with batch_invariant():
        drafted = verify(**arguments)
        for token in range(3):
            one = {name: arguments[name][:1, token, None] for name in ("q", "k", "v", "g", "beta")}
            step = arguments | one | {SLOTS: arguments[SLOTS][:1]}
            assert torch.equal(
                fused_recurrent_gated_delta_rule_update(**step)[0, 0], drafted[0, token]
            )


def test_autograd_notices_that_the_pool_changed(portable_backend):
    arguments = make_update([1])
    weight = torch.ones((), device=DEVICE, requires_grad=True)
    loss = (arguments[POOL] * weight).sum()
    fused_recurrent_gated_delta_rule_update(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert_update(cloned(arguments))
