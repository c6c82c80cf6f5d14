"""Serving under `torch.compile`, and the promises that need a GPU."""

import functools

import pytest
import torch
from support.helpers import assert_within_bounds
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
    random_tree,
)
from torch._dynamo.testing import CompileCounterWithBackend

from fastweight import commit_gated_delta_rule as commit
from fastweight import fused_recurrent_gated_delta_rule, use_backend
from fastweight import fused_recurrent_gated_delta_rule_update as update
from fastweight import verify_gated_delta_rule as verify

TOKENWISE = "q", "k", "v", "g", "beta"


def speculate(arguments, accepted):
    """Verify and commit, then the same tokens again with snapshots."""
    drafts = {name: x for name, x in arguments.items() if name not in (BUFFER, ROWS)}
    o = verify(**drafts)
    commit(**{name: x for name, x in drafts.items() if name != "q"}, accepted_token=accepted)
    return o, update(**arguments)


def assert_same_effects(function, arguments, accepted):
    twin = cloned(arguments)
    for o, expected in zip(function(arguments, accepted), speculate(twin, accepted), strict=True):
        assert torch.equal(o, expected)
    assert_unchanged(arguments, twin)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
def test_compile_with_dynamic_shapes(portable_backend, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(speculate, backend=counter, fullgraph=True, dynamic=True)
    for lengths in [3, 5, 1, 4, 0, 0, 0], [2, 0, 4]:
        arguments = make_update(lengths, rows=list(range(len(lengths))), tree=True, **FUSED)
        assert_same_effects(compiled, arguments, indices([n // 2 - 1 for n in lengths]))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths_slots_and_trees(portable_backend):
    arguments = make_update([8, 8], rows=[0, 1], tree=True, **FUSED)
    arguments |= {PARENTS: random_tree(2, 12), BUFFER: arguments[BUFFER].repeat(1, 2, 1, 1, 1)}
    accepted = indices([1, 2])
    speculate(arguments, accepted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = speculate(arguments, accepted)
    arguments["cu_seqlens"][1], arguments[SLOTS][:], accepted[1] = 5, indices([-1, 3]), 10
    arguments[PARENTS][:] = random_tree(2, 12, seed=1)
    assert_same_effects(lambda *_: (graph.replay(), outputs)[1], arguments, accepted)


@pytest.mark.gpu
def test_a_kernel_that_starts_early_waits_for_the_one_before(triton_backend):
    arguments = make_update([1], heads=(16, 32), dims=(128, 128), packed=False, **FUSED)
    twin, graph = cloned(arguments), torch.cuda.CUDAGraph()
    feedback = functools.partial(functools.reduce, lambda v, step: step(v))
    for _ in range(100):
        twin["v"] = update(**twin)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        last = feedback([lambda v: update(**arguments | {"v": v})] * 100, arguments["v"])
    graph.replay()
    assert torch.equal(last, twin["v"])
    assert torch.equal(arguments[POOL], twin[POOL])


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_no_recompile(triton_backend, monkeypatch, packed):
    import triton

    def everything(number, length):
        rows = list(range(number))
        arguments = make_update([length] * number, rows=rows, tree=True, packed=packed)
        with use_backend("auto" if length > 64 else "triton"):  # no kernel takes such a tree
            speculate(arguments, indices([0] * number))
        chain = {n: x for n, x in arguments.items() if n not in (BUFFER, ROWS, PARENTS)}
        verify(**chain, max_seqlen=length)
        fused_recurrent_gated_delta_rule(
            **{n: x for n, x in chain.items() if n not in (POOL, SLOTS)}
        )

    everything(2, 3)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
    )
    for length in 1, 2, 4, 15, 16, 17, 32, 33, 64, 70:
        for number in 1, 2, 3, 16, 140:
            everything(number, length)
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "layer"),
    [
        ([1] * 64, {"state_v_first": True}),
        ([1] * 64, {}),
        ([16, 3, 0, 9] * 4, FUSED),
        ([32, 17, 5] * 2, {"dtype": "fp16", "pool_dtype": torch.bfloat16}),
        ([64, 33], FUSED),
    ],
    ids=lambda x: str(x)[:24],
)
def test_a_large_grid_is_right_30_times_bit_for_bit(triton_backend, lengths, layer):
    rows, accepted = list(range(len(lengths))), indices([length - 1 for length in lengths])
    given = make_update(lengths, rows=rows, tree=True, heads=(16, 32), dims=(128, 128), **layer)
    first, exact = cloned(given), cloned(given)
    outputs = speculate(first, accepted)
    for _ in range(29):
        again = cloned(given)
        assert all(map(torch.equal, speculate(again, accepted), outputs))
        assert_unchanged(again, first)
    exact |= {name: exact[name].double() for name in (*"qkv", POOL, BUFFER)}
    with use_backend("torch"):
        expected = speculate(exact, accepted)
    for actual, wanted in zip(
        (*outputs, first[POOL], first[BUFFER]), (*expected, exact[POOL], exact[BUFFER]), strict=True
    ):
        assert_within_bounds({"o": actual}, {"o": wanted}, torch.bfloat16)


@pytest.mark.gpu
def test_2048_sequences_of_32_heads(portable_backend):
    arguments = make_update([1] * 2048, heads=(16, 32), packed=False)
    last = {name: arguments[name][-1:] for name in (*TOKENWISE, SLOTS)}
    alone = cloned(arguments) | last
    expected = {"o": assert_update(alone).double(), "final_state": alone[POOL][0].double()}
    results = {"o": update(**arguments)[-1:], "final_state": arguments[POOL][0]}
    assert_within_bounds(results, expected, torch.bfloat16, 0.1)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_slots_and_rows_past_32_bits(portable_backend):
    near = make_update([2], [0], [0], tree=True, heads=(16, 32), dims=(128, 128), **FUSED)
    pool = near[POOL].new_empty(4097, *near[POOL].shape[1:])
    buffer = near[BUFFER].new_empty(1400, *near[BUFFER].shape[1:])
    assert min(pool.numel(), buffer.numel()) > 2**31
    pool[-1], buffer[-1] = near[POOL][0], near[BUFFER][0]
    far = near | {POOL: pool, BUFFER: buffer, SLOTS: indices([4096]), ROWS: indices([1399])}
    assert all(map(torch.equal, speculate(far, indices([1])), speculate(near, indices([1]))))
    assert torch.equal(pool[-1], near[POOL][0])
    assert torch.equal(buffer[-1], near[BUFFER][0])
    del pool, buffer, far
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_tokens_past_32_bits(triton_backend):
    arguments = make_update([2, 2], tree=True, packed=False, dims=(32, 32))
    far = arguments["v"].new_empty(2**31 + 128).as_strided(arguments["v"].shape, (2**31, 64, 32, 1))
    drafts = arguments | {"v": far.copy_(arguments["v"])}
    assert torch.equal(verify(**drafts), assert_verify(arguments))
    assert_commit(drafts, [1, 1])
