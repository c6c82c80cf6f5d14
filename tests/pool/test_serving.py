"""What is the pool's own: deferred writes, drafts, padding, invariance, and the layers' `serve`."""

import pickle

import pytest
import torch
from pool.shadow import SLOTS, Shadowed, wide
from support.guards import Guarded, inside_plans, unchecked_values
from support.helpers import DEVICE, ON_GPU, assert_within_bounds
from support.pools import bits, indices, random_tree

import fastweight
from fastweight.engines.pool.storage import DEFERRED
from fastweight.runtime import compile
from fastweight.testing.accuracy import relative_errors
from fastweight.testing.pool import TOKENWISE

each_gate = pytest.mark.parametrize("channel_gate", [False, True], ids=["gdn", "kda"])
TREE = [-1, 0, 0, 1, 2, -1, 5]


def decode(s, slots, times=1):
    return [s.serve(s.tokens([1] * len(slots), packed=False), slots) for _ in range(times)]


def test_a_state_is_written_once_in_many_tokens_and_never_by_a_commit(portable_backend):
    s, writes = Shadowed(max_draft=3), 0
    states = s.pool._tensors[0][:SLOTS]
    for _ in range(2 * DEFERRED + 1):
        before = states.clone()
        decode(s, [2])
        writes += not torch.equal(states, before)
    s.serve(s.tokens([3]), [2], draft=True)
    before = states.clone()
    s.commit([2], [2])
    assert writes == 2
    assert torch.equal(states, before)
    s.read()


def test_a_token_is_one_launch(triton_backend, monkeypatch):
    s, launched = Shadowed(), []
    start = compile.Kernel.start
    monkeypatch.setattr(
        compile.Kernel, "start", lambda x, *rest: launched.append(x) or start(x, *rest)
    )
    for packed in False, True:
        s.serve(s.tokens([1, 1], packed), [0, 3])
    assert [x.function.__name__ for x in launched] == ["decode_mixer"] * 2


@each_gate
def test_the_longest_draft_after_the_most_pending_steps(portable_backend, channel_gate):
    s = Shadowed(max_draft=20, channel_gate=channel_gate, key_dim=48, value_dim=100)
    s.write([1])
    s.serve(s.tokens([DEFERRED - 1]), [1], draft=True)
    s.commit([1], [DEFERRED - 2])
    s.serve(s.tokens([20]), [1], draft=True)
    s.commit([1], [19])
    s.read([1])
    decode(s, [1])
    s.read([1])


@each_gate
@pytest.mark.parametrize(
    ("max_draft", "dtype", "pool_dtype"),
    [
        (4, "bf16", torch.bfloat16),
        (3, "bf16", torch.float16),
        (8, "fp16", torch.float16),
        (8, "bf16", torch.float32),
        (16, "bf16", torch.bfloat16),
        (33, "bf16", torch.float32),
    ],
    ids=str,
)
def test_each_tile_of_a_draft(triton_backend, channel_gate, max_draft, dtype, pool_dtype):
    """Trees on top of pending steps, until they are folded."""
    dims = {"key_dim": 128, "value_dim": 128} if ON_GPU else {}
    s = Shadowed(max_draft, pool_dtype, channel_gate=channel_gate, dtype=dtype, **dims)
    s.write([2])
    decode(s, [2], DEFERRED - 3)
    for seed in range(4):
        s.serve(s.tokens([max_draft]), [2], draft=True, parents=random_tree(1, max_draft, seed))
        s.commit([2], [max_draft - 1])
    s.read([2])


@each_gate
def test_any_gate(portable_backend, channel_gate):
    """Resets and hard gates, with mild ones after them, in the pending steps and in a draft."""
    s = Shadowed(max_draft=9, channel_gate=channel_gate)
    s.write([0])
    for draft in False, True, False:
        tokens = s.tokens([9])
        for token, raw in (0, 3e3), (2, torch.inf), (3, 1e4), (4, -torch.inf), (7, 40):
            tokens["a"][0, token].view(-1)[::2] = raw
        for t in range(0 if draft else 9):
            s.serve({name: tokens[name][:, t, None] for name in TOKENWISE}, [0])
        if draft:
            s.serve(tokens, [0], draft=True)
            s.commit([0], [8])
        s.read([0])


@pytest.mark.parametrize("beta", [4.6, 2.9], ids=["0.99", "1.9"])
@pytest.mark.parametrize("length", [4, 16])
def test_one_key_repeated(portable_backend, beta, length):
    s = Shadowed(length, dtype="bf16", width=2, options={"allow_neg_eigval": beta < 4})
    tokens = s.tokens([length])
    tokens["qkv"][:, :, :64], tokens["a"][:], tokens["b"][:] = (
        tokens["qkv"][:, :1, :64].clone(),
        -99,
        beta,
    )
    for _ in range(32 // length):
        s.serve(tokens, [0], draft=True)
        s.commit([0], [length - 1])
    s.read()


@pytest.mark.slow
def test_a_16_bit_pool_drifts_less_than_one_that_is_written_at_every_token():
    s = Shadowed(pool_dtype=torch.bfloat16)
    tokens = s.tokens([512], packed=False)
    tokens["a"] -= 6
    tokens["b"] -= 4
    exact, state = s.exact(tokens, [0], None)[1][0][-1][1], None
    for t in range(512):
        token = {name: x[:, t, None] for name, x in tokens.items()}
        s.call(token, [0])
        _, state = fastweight.gated_delta_mixer(
            **token, **s.layer, initial_state=state, output_final_state=True
        )
        state = state[0], state[1].bfloat16()
    errors = relative_errors(
        {"pool": s.pool.read([0])[1], "each": state[1]}, {"pool": exact, "each": exact}
    )
    assert errors["pool"] < errors["each"] / 2


@each_gate
@pytest.mark.parametrize("name", TOKENWISE)
@pytest.mark.parametrize("stale", [torch.nan, 3e38])
@pytest.mark.parametrize("max_draft", [7, 9])
def test_a_stale_draft_token_reaches_only_its_descendants(
    portable_backend, channel_gate, name, stale, max_draft
):
    s, parents = Shadowed(max_draft, channel_gate=channel_gate), indices([TREE])
    s.write([0])
    tokens, others = s.tokens([7]), [0, 2, 4, 5, 6]
    exact, s.drafts = s.exact(tokens, [0], parents)
    tokens[name][0, 1] = stale
    y = s.call(tokens, [0], draft=True, parents=parents)
    s.assert_close(y[:, others], exact[:, others])
    if stale != stale:
        assert y[:, [1] if name == "z" else [1, 3]].isnan().all()
    s.commit([0], [4])
    decode(s, [0])
    s.read()


@pytest.mark.parametrize(
    ("lengths", "draft"), [([1, 1, 1], False), ([1, 30, 2], False), ([3, 1, 2], True)]
)
def test_padding_and_unchecked_indices_touch_nothing(portable_backend, lengths, draft):
    s = Shadowed(max_draft=3)
    s.write(range(SLOTS))
    tokens, guarded = s.tokens(lengths), Guarded()
    s.pool._tensors = [
        guarded.guard(x).copy_(x) if x.is_floating_point() else x for x in s.pool._tensors
    ]
    for name in TOKENWISE:
        tokens[name][:, : -lengths[2]] = torch.nan
    with unchecked_values(), inside_plans(guarded):
        s.serve(tokens, [-1, SLOTS, 3], draft=draft)
        s.commit([SLOTS + 9, 3, 1], [0, 2, 0])
        s.write([-2, SLOTS])
        s.read([-1, SLOTS, *range(SLOTS)])
    guarded.assert_margins_untouched()


@each_gate
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_batch_invariance(portable_backend, channel_gate, dtype):
    """One request alone and dense, and then packed among others."""
    if portable_backend == "triton" and (channel_gate, dtype) != (False, "bf16") and not ON_GPU:
        pytest.skip("the interpreter's results never depend on the grid")
    runs, parents = [], random_tree(3, 5)
    for neighbours in [], [1, 0], [4, 2]:
        s, results = Shadowed(max_draft=5, channel_gate=channel_gate, dtype=dtype), []
        for turn, (length, draft) in enumerate(
            [(6, False), (1, False), (5, True), (3, True), (1, False), (2, False), (1, False)]
        ):
            s.seed, number = turn, 1 + len(neighbours)
            own, tokens = (
                s.tokens([length], packed=False),
                s.tokens([length, *neighbours], bool(neighbours)),
            )
            for name, x in own.items():
                tokens[name][:, :length] = x
            drafts = {"draft": True, "parents": parents if turn == 2 else None} if draft else {}
            with fastweight.batch_invariant():
                results.append(s.call(tokens, [3, 0, 1][:number], **drafts)[:, :length])
                s.pool.commit([3], [length - 1 if draft else -1])
        runs.append([bits(x) for x in (*results, *s.pool.read([3]))])
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize(("lengths", "draft"), [([1, 1], False), ([1, 20], False), ([3, 2], True)])
@pytest.mark.parametrize("layout", ["z", "time innermost"])
def test_out(portable_backend, lengths, draft, layout):
    s = Shadowed(max_draft=3)
    tokens = s.tokens(lengths)
    out = tokens["z"] if layout == "z" else tokens["z"].transpose(1, 3).contiguous().transpose(1, 3)
    assert s.serve(tokens, [0, 1, 1], draft=draft, out=out) is out


def test_a_pool_from_inference_mode_and_one_that_was_pickled(portable_backend):
    with torch.inference_mode():
        s = Shadowed(max_draft=2)
    s.write([0])
    s.serve(s.tokens([20, 1]), [0, 1])
    s.serve(s.tokens([2]), [1], draft=True)
    s.pool = pickle.loads(pickle.dumps(s.pool))
    s.commit([1], [1])
    s.read()


@pytest.mark.slow
def test_the_methods_compile(portable_backend):
    torch.compiler.reset()
    s = Shadowed(max_draft=2)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def fork(pool, slots, accepted):
        pool.commit(slots[:1], accepted)
        pool.write(slots[1:], pool.read(slots[:1]))
        pool.reset(slots[:1])

    s.serve(s.tokens([2]), [4], draft=True)
    fork(s.pool, indices([4, 1]), indices([1]))
    s.states[1] = s.drafts[4][1]
    s.read()


@pytest.mark.gpu
@each_gate
def test_graphs_of_decoding_and_of_drafts_replay_in_any_order(portable_backend, channel_gate):
    s, slots = Shadowed(max_draft=7, channel_gate=channel_gate, dtype="bf16"), indices([-1, -1])
    accepted, parents, graphs = indices([4, 6]), indices([TREE] * 2), []
    for length in 1, 7:
        tokens, graph = s.tokens([length] * 2, packed=False), torch.cuda.CUDAGraph()
        drafts = {"draft": True, "parents": parents} if length > 1 else {}
        for context in torch.no_grad(), torch.cuda.graph(graph):
            with context:
                y = fastweight.serve_gated_delta_mixer(
                    **tokens, **s.layer, pool=s.pool, slots=slots, **drafts
                )
                s.pool.commit(slots, accepted)
        graphs.append((graph, tokens, y, drafts.get("parents")))
    for turn in range(20):
        (graph, tokens, y, tree), named = graphs[turn % 3 == 0], [turn % 2, 2]
        exact, after = s.exact(tokens, named, tree)
        slots.copy_(indices(named))
        graph.replay()
        s.assert_close(y, exact)
        for slot, token in zip(named, [0, 0] if tree is None else [4, 6], strict=True):
            s.states[slot] = after[slot][token]
    s.read()


@pytest.mark.parametrize("kind", [fastweight.nn.GatedDeltaNet, fastweight.nn.KimiDeltaAttention])
def test_a_layer_serves_what_it_computes(kind):
    torch.manual_seed(0)
    options = (
        {"lower_bound": -3.0} if kind is fastweight.nn.KimiDeltaAttention else {"conv_bias": True}
    )
    layer = kind(12, 1, 2, 8, 6, device=DEVICE, dtype=torch.float64, **options)
    x, pool, slots = (
        torch.randn(2, 20, 12, device=DEVICE).double(),
        layer.new_pool(3, max_draft=4),
        indices([2, 0]),
    )
    pieces = [layer.serve(x[:, :6], pool, slots), layer.serve(x[:, 6:10], pool, slots, draft=True)]
    pool.commit(slots, [3, 3])
    pieces += [layer.serve(x[:, t, None], pool, slots) for t in range(10, 20)]
    y, state = layer(x, output_final_state=True)
    for actual, exact in zip((torch.cat(pieces, 1), *pool.read(slots)), (y, *state), strict=True):
        assert_within_bounds({"o": actual}, {"o": wide(exact.detach())}, torch.float64)
