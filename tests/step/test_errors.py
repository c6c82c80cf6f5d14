"""Bad input is refused before anything is written, and unchecked indices touch no other memory."""

import pytest
import torch
from support.guards import Guarded, unchecked_values
from support.helpers import DEVICE
from support.pools import (
    BUFFER,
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

from fastweight import commit_gated_delta_rule as commit
from fastweight import fused_recurrent_gated_delta_rule_update as update
from fastweight import verify_gated_delta_rule as verify


def good(**options):
    return make_update([3, 3], rows=[0, 1], tree=True, **options)


def drafts(**options):
    return make_update([3, 3], tree=True, **options)


def assert_refused(function, arguments, message):
    before = cloned(arguments)
    with pytest.raises(ValueError, match=message):
        function(**arguments)
    assert_unchanged(arguments, before)


BAD = [
    (POOL, lambda x: x[:, :1], r"shape \[slots, Hv=2, K=32, V=16\], got \[4, 1, 32, 16\]"),
    (POOL, lambda x: x.mT, "shape"),
    (POOL, lambda x: x.int(), "dtype"),
    (POOL, lambda x: x[:1].expand(4, -1, -1, -1), "a tensor that can be written"),
    (POOL, lambda x: x.requires_grad_(), "no gradient: serving is inference only"),
    ("v", lambda x: x.requires_grad_(), "no gradient"),
    ("g", lambda x: x[..., None], r"shape \[B=1, T=6, Hv=2, K=32\]"),
    (SLOTS, lambda x: None, r"a tensor \[N\], got NoneType"),
    (SLOTS, lambda x: x[:1], r"shape \[N=2\]"),
    (SLOTS, lambda x: x.float(), "dtype"),
    (SLOTS, lambda x: x + 3, r"indices below 4, got 4 at \[0\]"),
    (SLOTS, lambda x: x * 0, "distinct indices to write, got 0 twice"),
    (BUFFER, lambda x: x[0], r"shape \[rows, steps, Hv=2"),
    (BUFFER, lambda x: x[:, :1].expand(-1, 4, -1, -1, -1), "a tensor that can be written"),
    (ROWS, lambda x: None, "a tensor"),
    (ROWS, lambda x: x + 2, "indices below 3"),
    (ROWS, lambda x: x * 0, "distinct"),
    ("cache_steps", lambda x: 5, "at most the buffer's 4 steps, got 5"),
    ("cache_steps", lambda x: 3.0, "a number of tokens"),
    (PARENTS, lambda x: x[0], r"shape \[N=2, tokens\]"),
    (PARENTS, lambda x: x * 0 + 1, r"-1 or an earlier token, got 1 at \[0, 1\]"),
    (PARENTS, lambda x: x * 0 - 2, "-1 or an earlier token, got -2"),
    ("cu_seqlens", lambda x: x + (x > 3).long(), "offsets from 0 to at most T=6"),
    ("cu_seqlens", lambda x: x - (x == 3).long(), r"lengths of at most 3 .*, got 4 at \[1\]"),
    ("out", lambda x: torch.zeros(1, 6, 2, 16, device=DEVICE), "dtype"),
]


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")


@pytest.mark.parametrize(("name", "change", "message"), BAD, ids=range(len(BAD)))
def test_bad_updates(portable_backend, checked, name, change, message):
    arguments = good()
    arguments[name] = change(arguments.get(name))
    assert_refused(update, arguments, f"^{name}: expected {message}")


def test_more_tokens_than_steps(checked):
    assert_refused(update, good() | {"cache_steps": 2}, "cu_seqlens: .* at most 2 .*cache_steps")
    dense = good(packed=False)
    assert_refused(update, dense | {"cache_steps": 2}, "cache_steps: expected room for T=3 tokens")
    assert_refused(update, dense | {BUFFER: dense[BUFFER][:, :2]}, f"{BUFFER}: expected room")
    assert_refused(update, dense | {PARENTS: dense[PARENTS][:, :2]}, f"{PARENTS}: expected room")
    unwanted = {"out": torch.zeros_like(dense["v"]), "disable_output_calculation": True}
    assert_refused(update, dense | unwanted, "out: expected None")


def test_bad_drafts(checked):
    arguments = drafts()
    assert_refused(verify, arguments | {PARENTS: None}, "max_seqlen: expected a bound")
    assert_refused(verify, arguments | {"max_seqlen": 2}, "cu_seqlens: expected lengths of at most")
    assert_refused(verify, arguments | {POOL: None}, f"{POOL}: expected a tensor")
    assert_verify(arguments | {SLOTS: indices([1, 1])})  # which writes none
    del arguments["q"]
    for accepted in [0, 3], [-2, 0]:
        wrong = {"accepted_token": indices(accepted)}
        assert_refused(commit, arguments | wrong, "accepted_token: expected -1 or a token")
    arguments["accepted_token"] = indices([0, 0])
    assert_refused(commit, arguments | {SLOTS: indices([1, 1])}, "distinct")
    assert_refused(commit, arguments | {"k": arguments["k"][0]}, "^k: expected shape")
    assert_refused(
        commit, arguments | {"k": arguments["k"].requires_grad_()}, "^k: expected no grad"
    )


def test_parameters_are_welcome_without_grad_mode():
    arguments = good(fused=True)
    arguments["A_log"] = torch.nn.Parameter(arguments["A_log"])
    assert_refused(update, arguments, "A_log: expected no gradient")
    with torch.no_grad():
        assert not assert_update(arguments).requires_grad


def test_an_unknown_keyword():
    with pytest.raises(TypeError, match="head_first"):
        update(**good(), head_first=True)


@pytest.fixture
def unchecked():
    """As on a GPU. It puts NaN around some arguments' floats, and around the outputs."""
    guarded = Guarded()

    def guard(arguments):
        floats = {
            n: x for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
        }
        return arguments | {name: guarded.guard(x).copy_(x) for name, x in floats.items()}

    with unchecked_values():
        yield guard
    guarded.assert_margins_untouched()


@pytest.mark.parametrize("layer", [{}, {"dims": (20, 9), "state_v_first": True}], ids=str)
def test_indices_out_of_range_are_padding(portable_backend, unchecked, layer):
    arguments = make_update([4, 4, 3], [5, 2, 2**31 - 1], [1, 4, -7], tree=True, **layer)
    arguments[PARENTS][:] = indices([[9, 1, 0, -5], [0, 0, 3, 2**30], [0, 0, 1, 99]])
    meant = {SLOTS: indices([-1, 2, -1]), ROWS: indices([1, -1, -1])}
    meant[PARENTS] = indices([[-1, -1, 0, -1], [-1, 0, -1, -1], [-1, 0, 1, -1]])
    arguments = unchecked(arguments | {"out": torch.zeros_like(arguments["v"]), "cache_steps": 4})
    assert_update(arguments, meant=meant)
    for name in BUFFER, ROWS, "out", "cache_steps":
        del arguments[name]
    assert_verify(arguments, meant=meant)
    for wrong in 4, -3, 2**31 - 1:
        assert_commit(
            arguments, [0, wrong, 0], meant=meant | {"accepted_token": indices([0, -1, 0])}
        )


def test_snapshots_past_cache_steps_are_skipped(portable_backend, unchecked):
    assert_update(unchecked(make_update([4, 1], rows=[0, 1]) | {"cache_steps": 2}))


@pytest.mark.parametrize("offsets", [[0, 3, 5000], [6, 3, 0], [-9, 2**40, 2]], ids=str)
@pytest.mark.parametrize("tree", [False, True])
def test_bad_offsets_stay_in_bounds(portable_backend, unchecked, offsets, tree):
    arguments = make_update([3, 3], rows=[0, 1], tree=tree)
    arguments["cu_seqlens"][:] = indices(offsets, torch.int64)
    arguments = unchecked(arguments | {"out": torch.zeros_like(arguments["v"])})
    before = cloned(arguments)
    assert update(**arguments).isfinite().all()
    assert torch.equal(arguments[POOL][2:], before[POOL][2:])
    assert torch.equal(arguments[BUFFER][2:], before[BUFFER][2:])
    for name in BUFFER, ROWS:
        del arguments[name]
    assert update(**arguments, disable_state_update=True).isfinite().all()
