"""Bad input is named, and nothing has then been written."""

import pytest
import torch
from pool.shadow import SLOTS, Shadowed
from support.helpers import DEVICE
from support.pools import indices

from fastweight import StatePool, serve_gated_delta_mixer

SIZES = {"slots": 2, "key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16}


@pytest.fixture
def drafted(monkeypatch):
    """Slot 0 has a draft of two tokens."""
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    s = Shadowed(max_draft=3)
    s.serve(s.tokens([2]), [0], draft=True)
    with s.only([]):
        yield s


def pool(**changes):
    return StatePool(**SIZES | changes, device=DEVICE)


@pytest.mark.parametrize(
    "change",
    [
        {"slots": 0},
        {"key_heads": 1.0},
        {"key_heads": 3},
        {"conv_width": 0},
        {"max_draft": -1},
        {"dtype": torch.int8},
        {"conv_dtype": "bf16"},
    ],
    ids=str,
)
def test_a_bad_pool(change):
    name = "value_heads" if change == {"key_heads": 3} else next(iter(change))
    with pytest.raises(ValueError, match=f"^{name}: expected .*, got "):
        StatePool(**SIZES | change)


BAD_CALLS = [
    ({"pool": None}, "pool: expected a StatePool, got NoneType"),
    ({"pool": StatePool(**SIZES, device="meta")}, "pool: expected device"),
    ({"pool": pool(key_heads=2)}, "pool: expected key_heads=1, .*got key_heads=2"),
    ({"pool": pool(value_dim=8)}, "pool: expected value_dim=16"),
    ({"pool": pool(conv_width=2)}, "pool: expected conv_width=4"),
    ({"pool": pool(channel_gate=True)}, "pool: expected channel_gate=False"),
    ({"pool": pool(), "draft": True}, "pool: expected a max_draft of at least 1, got 0"),
    ({"slots": [0, 1]}, r"slots: expected a tensor \[N\], got list"),
    ({"slots": indices([0])}, r"slots: expected shape \[N=2\], got \[1\]"),
    ({"slots": indices([0, SLOTS])}, f"slots: expected indices below {SLOTS}"),
    ({"slots": indices([1, 1])}, "slots: expected distinct"),
    ({"cu_seqlens": indices([0, 4, 9])}, "cu_seqlens: expected offsets from 0 to at most T=6"),
    ({"cu_seqlens": indices([0, 4, 6]), "draft": True}, "cu_seqlens: expected drafts of at most 3"),
    ({"parents": indices([[0] * 3] * 2)}, "parents: expected None unless draft=True"),
    (
        {"parents": indices([[0] * 2] * 2), "draft": True},
        "cu_seqlens: expected drafts of at most 2",
    ),
    (
        {"parents": indices([[0, 0, 2]] * 2), "draft": True},
        "parents: expected -1 or an earlier token",
    ),
    ({"parents": indices([0, 0]), "draft": True}, r"parents: expected shape \[N=2, tokens\]"),
    ({"out": torch.zeros(1, 6, 2, 16, device=DEVICE).half()}, "out: expected dtype"),
    ({"A_log": torch.zeros(2, device=DEVICE, requires_grad=True)}, "A_log: expected no gradient"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_a_bad_call(drafted, changes, message):
    given = (
        drafted.tokens([3, 3]) | drafted.layer | {"pool": drafted.pool, "slots": indices([0, 1])}
    )
    with pytest.raises(ValueError, match=f"^{message}"):
        serve_gated_delta_mixer(**given | changes)


def test_a_dense_draft_that_is_too_long(drafted):
    with pytest.raises(ValueError, match=r"^pool: expected a max_draft of at least 4, got 3"):
        drafted.call(drafted.tokens([4], packed=False), [0], draft=True)
    with pytest.raises(ValueError, match=r"^parents: expected room for 3 tokens"):
        drafted.call(drafted.tokens([3], packed=False), [0], draft=True, parents=indices([[0, 0]]))


STATE = torch.zeros(1, 2, 32, 16, device=DEVICE)
BAD_METHODS = [
    ("commit", [0], [2], "accepted_token: expected -1 or a token of the slot's draft, got 2"),
    ("commit", [0, 1], [0, 0], r"accepted_token: .* got 0 at \[1\]"),
    ("commit", [0], [-2], "accepted_token: expected -1"),
    ("commit", [0], [0, 0], r"slots: expected shape \[N=2\]"),
    ("commit", [0, 0], [0, 1], "slots: expected distinct"),
    ("commit", [0], [0.0], "accepted_token: expected a tensor"),
    ("read", [SLOTS], "slots: expected indices below"),
    ("read", 0, r"slots: expected a tensor \[N\], got int"),
    ("reset", [0, SLOTS], "slots: expected indices below"),
    ("write", [0], STATE, "state: expected a pair"),
    ("write", [0], (STATE, None), r"state\[0\]: expected shape \[N=1, D=96, W-1=3\]"),
    ("write", [0], (None, STATE.mT), r"state\[1\]: expected shape \[N=1, Hv=2, K=32, V=16\]"),
    ("write", [0], (None, STATE.clone().requires_grad_()), r"state\[1\]: expected no gradient"),
]


@pytest.mark.parametrize("case", BAD_METHODS, ids=range(len(BAD_METHODS)))
def test_a_bad_call_of_a_method(drafted, case):
    name, *arguments, message = case
    with pytest.raises(ValueError, match=f"^{message}"):
        getattr(drafted.pool, name)(*arguments)


def test_a_draft_is_committed_once_and_not_after_another_call():
    s = Shadowed(max_draft=2)
    for follow in (lambda: s.commit([0], [0])), (lambda: s.serve(s.tokens([1]), [0])):
        s.serve(s.tokens([2]), [0], draft=True)
        follow()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FASTWEIGHT_CHECK", "1")
            with pytest.raises(ValueError, match=r"^accepted_token: expected"):
                s.pool.commit([0], [0])
    s.read()
