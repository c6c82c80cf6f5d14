"""`compat.sglang` and `compat.vllm`, against the token loop and the servers' own kernels."""

import importlib
import inspect
import os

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
    SMALL,
    assert_states,
    assert_unchanged,
    assert_update,
    cloned,
    indices,
    make_update,
)

from fastweight.compat import sglang, vllm
from fastweight.testing.accuracy import relative_errors
from fastweight.testing.serving import exact_tree

V_FIRST = {"state_v_first": True}
PREFILL = {"dims": (128, 128), **V_FIRST}
each_gate = pytest.mark.parametrize(
    "gate", [FUSED, FUSED | {"lower_bound": -5.0}], ids=["softplus", "bounded"]
)


def named(a, *names):
    return {name: a[name] for name in names if name in a}


def gated(a):
    """An update's arguments, with the raw gates as the servers pass them."""
    shared = named(a, "q", "k", "v", "A_log", "dt_bias", "cu_seqlens", "use_qk_l2norm_in_kernel")
    gates = {"a": a["g"].flatten(0, 1).flatten(1), "b": a["beta"].flatten(0, 1)}
    return shared | gates | named(a, "lower_bound") | {"is_kda": a["g"].ndim == 4}


def for_sglang(a):
    options = named(a, POOL, SLOTS, BUFFER, ROWS, PARENTS, "disable_state_update", "cache_steps")
    return gated(a) | options | {"softplus_beta": 1.0, "softplus_threshold": 20.0}


def for_packed_decode(a):
    return named(a, "A_log", "dt_bias", "use_qk_l2norm_in_kernel", "lower_bound") | {
        "mixed_qkv": torch.cat([a[name].flatten(1) for name in "qkv"], 1),
        "a": a["g"][:, 0],
        "b": a["beta"][:, 0],
        "scale": a["k"].shape[3] ** -0.5,
        "initial_state": a[POOL],
        "out": torch.ones_like(a["v"]),
        "ssm_state_indices": a[SLOTS],
    }


def for_prefill(a):
    tokens = named(a, "q", "k", "v", "g", "beta", "cu_seqlens", "use_qk_l2norm_in_kernel")
    return tokens | {"initial_state": a[POOL], SLOTS: a[SLOTS]}


def assert_close(actual, exact):
    assert_within_bounds({"o": actual}, {"o": exact}, torch.bfloat16)


@pytest.mark.parametrize("channel_gate", [False, True])
@each_gate
def test_sglang_update(portable_backend, channel_gate, gate):
    arguments = make_update([4, 3], [0, -1], [1, 0], True, channel_gate=channel_gate, **gate)
    assert_update(
        arguments, lambda **a: sglang.fused_sigmoid_gating_delta_rule_update(**for_sglang(a))
    )


def test_sglang_zeroes_the_tokens_that_pad_a_graph(portable_backend):
    arguments = make_update([2, 1, 2], **FUSED)
    exact = exact_tree(arguments)[0]
    arguments |= {"cu_seqlens": arguments["cu_seqlens"][:3], SLOTS: arguments[SLOTS][:2]}
    given = for_sglang(arguments) | {"round_beta_to_input_dtype": True}
    o = sglang.fused_sigmoid_gating_delta_rule_update(**given)
    assert_close(o[:, :3], exact[:, :3])
    assert not o[:, 3:].any()


def longer(table):
    """With rows that belong to no sequence, and hold rubbish."""
    return torch.cat([table, torch.full_like(table, 99)])


def test_sglang_tables_may_be_longer_than_the_batch(portable_backend):
    def call(**a):
        tables = {name: longer(a[name]) for name in (SLOTS, ROWS, PARENTS)}
        return sglang.fused_sigmoid_gating_delta_rule_update(**for_sglang(a | tables))

    assert_update(make_update([4, 3], [0, 2], [1, 0], True, **FUSED), call)


def update_buffers(rows, steps, dims=SMALL):
    sizes = {"u": dims[1:], "k": dims[:1], "g": ()}
    return {
        f"{n}_states_buffer": torch.ones(rows, steps, 2, *x, device=DEVICE)
        for n, x in sizes.items()
    }


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("also", [{"disable_state_update": True}, {}], ids=["reads", "writes"])
def test_sglang_keeps_the_updates_of_a_chain(portable_backend, packed, also):
    lengths, rows = [3, 3 - packed, 3], [2, 0, -1]
    a = make_update(lengths, [1, 3, 0], dims=(48, 20), packed=packed, **FUSED) | also
    first, states, buffers = a[POOL].double(), exact_tree(a)[1], update_buffers(4, 4, (48, 20))
    given = buffers | {ROWS: indices([*rows, 1])}
    assert_update(
        a, lambda **a: sglang.fused_sigmoid_gating_delta_rule_update(**for_sglang(a), **given)
    )
    u, k, g = buffers.values()
    for n, row in enumerate(rows[:2]):
        state = first[a[SLOTS][n]]
        for t, exact in enumerate(states[n]):
            state = (
                state * g[row, t, :, None, None].exp() + u[row, t, :, :, None] * k[row, t, :, None]
            )
            torch.testing.assert_close(state, exact, rtol=0, atol=1e-5)
            u[row, t], k[row, t], g[row, t] = 1, 1, 1
    assert all(x.eq(1).all() for x in buffers.values())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("k_states_buffer", {"k_states_buffer": None}),
        ("g_states_buffer", {"g_states_buffer": update_buffers(2, 2)["g_states_buffer"]}),
        ("u_states_buffer", {PARENTS: indices([[0, 0]])}),
        (ROWS, {ROWS: indices([1])}),
        ("cu_seqlens", update_buffers(1, 1)),
    ],
)
def test_sglang_refuses_bad_buffers_of_updates(monkeypatch, name, changes):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    given = for_sglang(make_update([2], **FUSED)) | update_buffers(1, 2) | {ROWS: indices([0])}
    before = cloned(given := given | changes)
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        sglang.fused_sigmoid_gating_delta_rule_update(**given)
    assert_unchanged(given, before)


def test_sglang_recurrent(portable_backend):
    a = make_update([2, 1], [0, 1], **V_FIRST)
    exact, states = exact_tree(a)
    tokens = (a[name] for name in ("q", "k", "v", "g", "beta"))
    o, final = sglang.fused_recurrent_gated_delta_rule(
        *tokens, None, a[POOL][:2], True, a["cu_seqlens"]
    )
    assert_close(o, exact)
    assert_close(final, torch.stack([after[-1] for after in states]))


@pytest.mark.parametrize(("server", "real"), [(sglang, [0, 2]), (vllm, [2])])
@each_gate
def test_packed_decode(portable_backend, server, real, gate):
    arguments = make_update([1] * 3, [0, -1, 3], packed=False, **gate)
    before, (exact, states) = arguments[POOL].clone(), exact_tree(arguments)
    given = for_packed_decode(arguments)
    out, pool = server.fused_recurrent_gated_delta_rule_packed_decode(**given)
    assert out is given["out"]
    assert_close(out[real], exact[real])
    assert not out[[n for n in range(3) if n not in real]].any()
    assert_states(pool, before, {[0, -1, 3][n]: states[n][0] for n in real}, torch.bfloat16)


def drafts_for_vllm(**layer):
    """Three sequences with a slot for each draft token. The second is padding."""
    a = make_update([3, 2, 2], [5, -1, 4], **layer)
    a[POOL] = torch.cat([a[POOL], a[POOL] * 2])
    places = {"ssm_state_indices": indices([[1, 5, 2], [0, 0, 0], [4, 0, 6]])}
    return a, places | {"initial_state": a[POOL], "num_accepted_tokens": indices([2, 1, 1])}


@pytest.mark.parametrize("raw", [False, True])
def test_vllm_resumes_from_the_accepted_column(portable_backend, raw):
    a, places = drafts_for_vllm(**(FUSED if raw else V_FIRST))
    before, (exact, states) = a[POOL].clone(), exact_tree(a | {"allow_neg_eigval": raw})
    exact[:, 3:5] = 0

    places |= {name: longer(places[name]) for name in ("ssm_state_indices", "num_accepted_tokens")}

    def call(**options):
        if raw:
            options |= gated(a) | {"beta_scale": 2.0}
            return vllm.fused_sigmoid_gating_delta_rule_update(**places, **options)
        tokens = named(a, "q", "k", "v", "g", "beta", "cu_seqlens")
        return vllm.fused_recurrent_gated_delta_rule(**tokens, **places, **options)

    o, each = call(inplace_final_state=False)
    assert torch.equal(a[POOL], before)
    assert_close(each[[0, 1, 2, 5, 6]], torch.stack(states[0] + states[2]))
    again, pool = call()
    assert pool is a[POOL]
    assert_close(o, exact)
    assert_close(again, exact)
    written = dict(zip([1, 5, 2, 4], [*states[0], states[2][0]], strict=True))
    assert_states(pool, before, written, torch.bfloat16)


@pytest.mark.parametrize("server", [sglang, vllm])
def test_the_updates_compile(server):
    torch.compiler.reset()
    a, places = drafts_for_vllm(**FUSED)
    decode = for_packed_decode(make_update([1] * 3, packed=False, **FUSED))
    for function, given in [
        (getattr(server, UPDATE), for_sglang(a) if server is sglang else gated(a) | places),
        (getattr(server, DECODE), decode),
    ]:
        twin = cloned(given)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(**given), function(**twin), atol=0, rtol=0)
        assert_unchanged(given, twin)


@each_gate
def test_vllm_decode(portable_backend, gate):
    a = make_update([1, 1], [3, 1], **gate)

    def call(**a):
        places = {"initial_state": a[POOL], "ssm_state_indices": longer(a[SLOTS])}
        return vllm.fused_sigmoid_gating_delta_rule_update(**gated(a), **places)[0]

    assert_update(a, call)


def test_vllm_without_slots(portable_backend):
    a = make_update([1, 1], [0, 1], packed=False, **V_FIRST)
    exact, states = exact_tree(a)
    tokens = (a[name] for name in ("q", "k", "v", "g", "beta"))
    o, each = vllm.fused_recurrent_gated_delta_rule(*tokens, None, a[POOL], False)
    assert_close(o, exact)
    assert_close(each, torch.stack([after[0] for after in states]))


@pytest.mark.parametrize("packed", [False, True])
def test_sglang_prefill(backend, packed):
    lengths, slots = ([70, 0, 129, 5], [3, 1, 0, -1]) if packed else ([70, 70], [3, -1])
    a = make_update(lengths, slots, packed=packed, **PREFILL) | {"use_qk_l2norm_in_kernel": True}
    pool, states = a[POOL].clone(), exact_tree(a)[1]
    starts = [pool[slot].double() * (slot >= 0) for slot in slots]
    entering = [
        [first, *after[63:-1:64]] if after else []
        for first, after in zip(starts, states, strict=True)
    ]
    tracked = torch.ones_like(pool[: len(slots)])
    wanted = indices([1, 0, 2, 1] if packed else [0, -1])

    def call(**a):
        o, nothing, h = sglang.chunk_gated_delta_rule(
            **for_prefill(a), track_state=tracked, track_chunk_idx=wanted
        )
        assert (nothing, h.dtype, len(h)) == (None, torch.bfloat16, len(o))
        assert h.is_contiguous()
        assert_close(h.flatten(0, 1), torch.stack([x for chunks in entering for x in chunks]))
        return o

    assert_update(a, call)
    chosen = enumerate(wanted.tolist())
    written = {n: entering[n][c] for n, c in chosen if 0 <= c < len(entering[n])}
    assert_states(tracked, torch.ones_like(tracked), written, torch.bfloat16)


def test_sglang_prefill_with_static_tables_and_mapped_output(portable_backend):
    a = make_update([65, 3], **PREFILL)
    before, given = a[POOL].clone(), for_prefill(a) | {"inplace_update": False}
    o, _, h = sglang.chunk_gated_delta_rule(**given)
    out, places = o.new_ones(1, 70, 2, 128), torch.arange(69, 1, -1, device=DEVICE)
    tables = {"chunk_indices": indices([[0, 0]] * 5), "chunk_offsets": indices([0, 2, 3])}
    same, _, padded = sglang.chunk_gated_delta_rule(
        **given, **tables, out=out, output_indices=places
    )
    assert same is out
    assert torch.equal(out, torch.cat([torch.ones_like(o[:, :2]), o.flip(1)], 1))
    assert padded.shape[1] == 5
    assert torch.equal(padded[:, :3], h)
    assert torch.equal(a[POOL], before)


@pytest.mark.parametrize("lengths", [[], [0]], ids=str)
def test_sglang_prefill_of_nothing(portable_backend, lengths):
    o, _, h = sglang.chunk_gated_delta_rule(**for_prefill(make_update(lengths, **PREFILL)))
    assert (o.shape, h.shape) == ((1, 0, 2, 128), (1, 0, 2, 128, 128))


def for_vllm_prefill(a, checkpoints):
    given = for_prefill(a) | {"initial_state": a[POOL][a[SLOTS]], "output_final_state": True}
    del given[SLOTS]
    buffers = {"checkpoint_state": torch.ones_like(given["initial_state"])}
    buffers["core_attn_out"] = a["v"].new_ones(a["v"].numel() + 3)
    return given | buffers | {"checkpoint_offsets": indices(checkpoints)}


def test_vllm_prefill(backend):
    a = make_update([129, 64, 70, 3], **PREFILL)
    (exact, states), given = exact_tree(a), for_vllm_prefill(a, [128, 64, 65, 0])
    o, final = vllm.chunk_gated_delta_rule(**given)
    assert_close(o, exact)
    assert torch.equal(given["core_attn_out"], torch.cat([o.flatten(), o.new_ones(3)]))
    assert_close(final, torch.stack([after[-1] for after in states]))
    kept = given["checkpoint_state"]
    assert_states(kept, torch.ones_like(kept), {0: states[0][127]}, torch.bfloat16)


@pytest.mark.parametrize(
    "option",
    [
        {"softplus_beta": 2.0},
        {"softplus_threshold": 5.0},
        {"lower_bound": 0.0},
        {"cache_ring": True},
        {"match_cutedsl_decode": True},
        {"u_states_buffer": torch.zeros(1)},
        {"a": torch.zeros(3)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_sglang_refuses_by_name(option):
    given = for_sglang(make_update([2], **FUSED)) | option
    before = cloned(given)
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: expected"):
        sglang.fused_sigmoid_gating_delta_rule_update(**given)
    assert_unchanged(given, before)


@pytest.mark.parametrize(
    "option",
    [
        {"beta": 0.5},
        {"beta_scale": 1.5},
        {"initial_state": None},
        {"num_accepted_tokens": [0, 1, 1]},
        {"ssm_state_indices": [[1, 5, 2], [0, 0, 0], [4, 2, 6]]},
        {"ssm_state_indices": [[1, 5, 10], [0, 0, 0], [4, 0, 6]]},
    ],
    ids=str,
)
def test_vllm_refuses_by_name(monkeypatch, option):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    ((name, value),), (a, places) = option.items(), drafts_for_vllm(**FUSED)
    given = gated(a) | places | {name: indices(value) if isinstance(value, list) else value}
    before = cloned(given)
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        vllm.fused_sigmoid_gating_delta_rule_update(**given)
    assert_unchanged(given, before)


def test_other_refusals(monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    given = for_prefill(make_update([2, 1], **V_FIRST))
    before = cloned(given)
    for name, option in [
        ("head_first", {"head_first": True}),
        (SLOTS, {SLOTS: indices([1, 1])}),
        ("track_chunk_idx", {"track_state": given["initial_state"][:2]}),
        ("output_indices", {"out": given["v"].clone(), "output_indices": indices([0, 1, 3])}),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            sglang.chunk_gated_delta_rule(**given | option)
    assert_unchanged(given, before)
    given = for_packed_decode(make_update([1], packed=False, **FUSED))
    with pytest.raises(ValueError, match=r"^mixed_qkv: expected"):
        vllm.fused_recurrent_gated_delta_rule_packed_decode(
            **given | {"mixed_qkv": given["mixed_qkv"][:, 1:]}
        )


UPDATE, DECODE = (
    "fused_sigmoid_gating_delta_rule_update",
    "fused_recurrent_gated_delta_rule_packed_decode",
)
PREFILLING, RECURRENT = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
_SGLANG, _VLLM = "sglang.kernels.ops.attention.", "vllm.third_party.flash_linear_attention.ops."


def sglang_trees():
    arguments = make_update([7, 4], [0, 3], [1, 0], True, dims=(128, 128), **FUSED)
    arguments[PARENTS].clamp_(min=0)
    return for_sglang(arguments | {"disable_state_update": True, "cache_steps": 8})


def sglang_recurrent():
    given = for_prefill(make_update([3, 2], **PREFILL))
    slots = given.pop(SLOTS)
    return given | {"initial_state": given["initial_state"][slots], "output_final_state": True}


def sglang_prefill():
    given = for_prefill(make_update([70, 129, 5], [3, 0, -1], **PREFILL))
    tracked = torch.ones_like(given["initial_state"][:3])
    return given | {"track_state": tracked, "track_chunk_idx": indices([1, 2, -1])}


def vllm_drafts(raw):
    """Without the sequence of padding, whose outputs vLLM leaves undefined."""
    a, places = drafts_for_vllm(dims=(128, 128), **(FUSED if raw else V_FIRST))
    places["ssm_state_indices"][1] = indices([7, 8, 9])
    return places | (gated(a) if raw else named(a, "q", "k", "v", "g", "beta", "cu_seqlens"))


def decodes():
    return for_packed_decode(
        make_update([1] * 3, [0, -1, 3], packed=False, dims=(128, 128), **FUSED)
    )


THEIRS = [
    (sglang, UPDATE, _SGLANG + "linear.fused_sigmoid_gating_recurrent", sglang_trees),
    (sglang, DECODE, _SGLANG + "fla.fused_recurrent", decodes),
    (sglang, RECURRENT, _SGLANG + "fla.fused_recurrent", sglang_recurrent),
    (sglang, PREFILLING, _SGLANG + "fla.chunk", sglang_prefill),
    (vllm, UPDATE, _VLLM + "fused_sigmoid_gating", lambda: vllm_drafts(True)),
    (vllm, DECODE, _VLLM + "fused_recurrent", decodes),
    (vllm, RECURRENT, _VLLM + "fused_recurrent", lambda: vllm_drafts(False)),
    (
        *(vllm, PREFILLING, _VLLM + "chunk"),
        lambda: for_vllm_prefill(make_update([129, 64, 70], **PREFILL), [128, 64, 0]),
    ),
]


@pytest.mark.skipif(
    not os.environ.get("FASTWEIGHT_TEST_PEERS"), reason="needs the servers' kernels"
)
@pytest.mark.parametrize(
    ("server", "name", "module", "make"), THEIRS, ids=[f"{x[0].__name__}.{x[1]}" for x in THEIRS]
)
@torch.no_grad()
def test_against_the_servers_own_kernel(server, name, module, make):
    functions = getattr(server, name), getattr(importlib.import_module(module), name)
    ours, theirs = (inspect.getfullargspec(inspect.unwrap(function)) for function in functions)
    assert (ours.args, ours.defaults) == (theirs.args, theirs.defaults)
    if not ON_GPU:
        pytest.skip("their kernels need a GPU")
    effects = []
    for function in functions:
        given = make()
        returned = function(**given)
        tensors = given | dict(enumerate(returned if isinstance(returned, tuple) else [returned]))
        effects.append({str(n): x.double() for n, x in tensors.items() if torch.is_tensor(x)})
    assert effects[0].keys() == effects[1].keys()
    assert max(relative_errors(*effects).values()) < 1e-2
