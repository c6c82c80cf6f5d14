"""What servers pad with, and pools that others use too."""

import pytest
import torch
from support.guards import as_on_a_device, inside_plans
from support.helpers import DEVICE, ON_GPU, assert_within_bounds, with_spare_tokens
from support.pools import (
    BUFFER,
    PARENTS,
    POOL,
    ROWS,
    SLOTS,
    assert_commit,
    assert_update,
    bits,
    cloned,
    indices,
    make_update,
)
from torch.utils._python_dispatch import TorchDispatchMode

from fastweight import commit_gated_delta_rule, use_backend, verify_gated_delta_rule
from fastweight import fused_recurrent_gated_delta_rule_update as update
from fastweight.compat import sglang, vllm
from fastweight.runtime.rows import write_rows
from fastweight.testing.serving import exact_tree

TOKENS = "q", "k", "v", "g", "beta"


def prefill(a, **options):
    tokens = [a[name] for name in TOKENS]
    return sglang.chunk_gated_delta_rule(
        *tokens, None, a[POOL], a[SLOTS], a["cu_seqlens"], **options
    )


def commit(a, accepted):
    given = {name: x for name, x in a.items() if name != "q"}
    commit_gated_delta_rule(**given, accepted_token=indices(accepted))


@pytest.mark.parametrize("packed", [False, True])
def test_buffers_made_in_inference_mode(portable_backend, packed):
    with torch.inference_mode():
        arguments = make_update([2, 2], rows=[1, 0], packed=packed)
        arguments["out"] = torch.zeros_like(arguments["v"].mT).contiguous().mT
    plain = {name: x for name, x in arguments.items() if name not in (BUFFER, ROWS)}
    with torch.no_grad():
        assert_update(arguments)
        assert_update(plain)
        assert_commit({name: x for name, x in plain.items() if name != "out"}, [1, 0])


def test_the_servers_prefill_into_buffers_made_in_inference_mode(portable_backend):
    def written(mode):
        with mode:
            a = make_update([66, 2], state_v_first=True, dims=(128, 128))
            out, flat = torch.zeros_like(a["v"]), torch.zeros_like(a["v"]).flatten()
            tracked, kept = torch.zeros_like(a[POOL][:2]), torch.zeros_like(a[POOL][:2])
        with torch.no_grad():
            rows = torch.arange(68, device=DEVICE)
            extras = {"track_state": tracked, "track_chunk_idx": indices([1, -1])}
            prefill(a, out=out, output_indices=rows, **extras)
            extras = {"checkpoint_state": kept, "checkpoint_offsets": indices([64, 0])}
            extras |= {"cu_seqlens": a["cu_seqlens"], "core_attn_out": flat}
            vllm.chunk_gated_delta_rule(*(a[name] for name in TOKENS), **extras)
        return a[POOL], out, flat, tracked, kept

    expected = written(torch.no_grad())
    assert all(x.any() for x in expected)
    torch.testing.assert_close(written(torch.inference_mode()), expected, rtol=0, atol=0)


class Neighbour(TorchDispatchMode):
    """Another thread, which steps a slot after every operation of ours."""

    def __init__(self, slot):
        super().__init__()
        self.slot, self.steps = slot.zero_(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.slot += 1
        self.steps += 1
        return result


@pytest.mark.parametrize("device_paths", [False] if ON_GPU else [False, True])
@pytest.mark.parametrize(
    ("slots", "call"),
    [
        ([-1, -1], lambda a: update(**a)),
        ([-1, 2], lambda a: update(**a)),
        ([1, 2], lambda a: commit(a, [-1, -1])),
        ([-1, -1], lambda a: commit(a, [1, 1])),
        ([-1, -1], prefill),
        ([2, -1], prefill),
    ],
)
def test_padding_does_not_rewrite_slot_0(portable_backend, slots, call, device_paths):
    arguments = make_update([2, 2], slots, state_v_first=True, dims=(32, 32))
    neighbour = Neighbour(arguments[POOL][0])
    with as_on_a_device() if device_paths else torch.no_grad(), inside_plans(neighbour):
        call(arguments)
    assert neighbour.steps > 0 or portable_backend == "triton"  # which may be one launch
    assert arguments[POOL][0].eq(neighbour.steps).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rows_are_written_bit_for_bit_on_a_device(dtype):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(3, 4, 5, 6, generator=generator).to(DEVICE, dtype)[:, :3].mT
    rows = torch.randn(3, 6, 5, generator=generator).to(DEVICE)
    table[2, 1, 0], table[0, 0, 0], rows[2, 0], rows[2, 1] = torch.nan, -0.0, -0.0, torch.inf
    expected = table.clone()
    expected[2, 1], expected[1, 2] = rows[2], rows[0]
    with as_on_a_device():
        write_rows(table, (indices([1, -7, 2]), indices([2, 9, 1])), indices([1, 0, 1]) > 0, rows)
    assert torch.equal(bits(table), bits(expected))


def test_a_padded_sequence_may_have_any_gate(portable_backend, monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    arguments = make_update([1, 1], [0, -1], packed=False)
    arguments["g"][1] = 0.3
    assert_update(arguments)


@pytest.mark.parametrize("name", TOKENS)
@pytest.mark.parametrize(
    ("size", "stale"), [(6, torch.nan), (6, 1e30), *[(n, torch.inf) for n in (20, 40) if ON_GPU]]
)
@pytest.mark.parametrize("shape", ["tree", "chain", "tree of KDA"])
def test_a_stale_draft_token_reaches_only_its_descendants(
    portable_backend, name, size, stale, shape
):
    arguments = make_update([size, 3], heads=(1, 1), channel_gate="KDA" in shape)
    spoiled = {size - 2, size - 1}
    if shape != "chain":
        parents = (torch.arange(size, device=DEVICE) - 1) // 2
        arguments[PARENTS], spoiled = parents.repeat(2, 1), {2}
        for token in range(3, size):
            spoiled |= {token} if (token - 1) // 2 in spoiled else set()
    exact, first = exact_tree(arguments)[0], min(spoiled)
    arguments[name][0, first] = stale
    spoiled = {first} if name == "q" else spoiled
    o = verify_gated_delta_rule(**arguments, max_seqlen=size)
    clean = [token for token in range(size + 3) if token not in spoiled]
    assert_within_bounds({"o": o[:, clean]}, {"o": exact[:, clean]}, torch.bfloat16)
    if stale is torch.nan:
        assert o[:, sorted(spoiled)].isnan().all()


def test_spare_tokens_in_the_adapters(portable_backend):
    arguments = make_update([3, 0, 2], state_v_first=True, dims=(128, 128))
    longer = with_spare_tokens(cloned(arguments), 70)
    (o, _, h), (long_o, _, long_h) = prefill(arguments), prefill(longer)
    torch.testing.assert_close((long_o[:, :5], long_h, longer[POOL]), (o, h, arguments[POOL]))
    assert long_o[:, 5:].eq(0).all()


@pytest.mark.parametrize("dims", [(8, 4), (256, 512)], ids=["together", "one at a time"])
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("tokens", [1, 3])
def test_decoding_in_pytorch_with_mixed_gates(dims, v_first, tokens):
    layer = {"dims": dims, "dtype": "fp32", "packed": False, "state_v_first": v_first}
    arguments = make_update([tokens] * 3, [4, -1, 1], **layer)
    arguments["g"][0, 0, 1], arguments["g"][2, 0, 0] = -20, -torch.inf
    arguments[POOL] = arguments[POOL].repeat_interleave(2, 1)[:, ::2]
    with use_backend("torch"):
        assert_update(arguments)


@pytest.mark.slow
def test_checkpoints_are_kept_under_a_compiler():
    def checkpoints(wrap):
        a = make_update([66, 2], state_v_first=True, dims=(128, 128))
        extras = {"checkpoint_state": a[POOL][:2], "checkpoint_offsets": indices([64, 0])}
        wrap(vllm.chunk_gated_delta_rule)(*map(a.get, TOKENS), cu_seqlens=a["cu_seqlens"], **extras)
        return a[POOL]

    compiled = checkpoints(lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    assert torch.equal(compiled, checkpoints(lambda f: f))
