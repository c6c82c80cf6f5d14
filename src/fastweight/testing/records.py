"""One record for each public operator. They drive `check`, `bench`, and the contract tests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastweight.testing.delta import DeltaCase
from fastweight.testing.diagonal import DiagonalCase
from fastweight.testing.layer import CONVOLUTION, MIXER, NORM, LayerCase
from fastweight.testing.pool import PoolCase
from fastweight.testing.serving import COMMIT, DECODE, SNAPSHOTS, VERIFY, ServingCase

Served = PoolCase | ServingCase
Case = DeltaCase | DiagonalCase | LayerCase | Served
Changes = dict[str, Any]  # to a case's fields. "fill" repeats its first sequence to fill a GPU


class Record(NamedTuple):
    """A case has the operator's function, its reference and its inputs."""

    case: Any  # a small one, of which all others are variations
    family: str  # as `bench --only` has it
    paths: Sequence[Changes] = ({},)  # for `check`: they reach each kernel of any one layer
    others: Sequence[Changes] = ()  # those that it adds by default
    on_gpu: Sequence[Any] = ()  # the cases of `bench`
    on_cpu: Sequence[Any] = ()
    largest: Sequence[Changes] = ()  # of each configuration's tiles: compiled for every target

    def checks(self, shape: Changes | None, multiprocessors: int) -> Iterator[Case]:
        """Of one shape, or the default ones. Without a GPU's multiprocessors, only the small."""
        for changes in [*self.paths, *self.others] if shape is None else self.paths:
            lengths, fields = changes.get("lengths", ()), (shape or {}) | changes
            if fills := fields.pop("fill", False):
                count = 2 * multiprocessors // fields.get("value_heads", 2)  # as the cases have
                fields["lengths"] = lengths[:1] * count + lengths[1:]
            if multiprocessors or not (fills or sum(lengths) > 1000):
                yield self.case.but(**fields)


_RAGGED, _MIXED = (0, 70, 1, 0, 131), (11000, 37, 6000, 1, 2900, 8191, 640, 3999)
_SHORT: Changes = {"lengths": (1, 0, 3)}
_LONG: Changes = {"lengths": (2500,)}  # which a GPU splits in time
_FUSED: Changes = {"fused": True, "state_v_first": True}
_MANY: Changes = {"lengths": (1, 1, 1), "fill": True}
_LAPS: Changes = {"lengths": (3, 0, 1) * 400 + (70, 200) + (0,) * 40, "states": False}
_PADDED: list[Changes] = [
    {"lengths": (512,) * 8 + (0,) * empty, "packed": True, "states": False} for empty in (0, 2040)
]
_TREES: list[Changes] = [{"lengths": (20,)}, {"lengths": (40,)}]
_DELTA, _DRAFTS = DeltaCase(_RAGGED, 1, 2), DeltaCase((0, 5, 1, 0, 3), 1, 2)
_SMALL_MIXED = DeltaCase((700, 37, 1, 286), 4, 8, dtype="fp32")
_STEP = DeltaCase((1,), 16, 16, dtype="fp32", packed=False, recurrent=True)
_KDA = DeltaCase((1,) * 32, 32, 32, fused=True, packed=False, channel_gate=True, recurrent=True)
_LONG_KDA = DeltaCase((4096,) * 8, 32, 32, fused=True, channel_gate=True)
_BOUNDED: Changes = {"fused": True, "lower_bound": -5.0}
_CHUNKED = Record(
    _DELTA,
    "chunked",
    others=[  # each schedule, dtype, tile width and way of loading
        _LONG,
        {"lengths": (1, 200), "fill": True},
        _LAPS | {"key_dim": 64, "value_dim": 64},
        _FUSED,
        _BOUNDED,
        {"key_dim": 64, "value_dim": 64, "dtype": "fp16", **_FUSED},
        {"value_heads": 3, "key_dim": 100, "value_dim": 48, "fused": True},
        {"value_heads": 1, "key_dim": 256, "value_dim": 512},
        {"lengths": (67, 67), "dtype": "fp32", "packed": False},
    ],
    on_gpu=[
        *map(DeltaCase, [(4096,) * 8, (32768,), _MIXED, (2048,)]),
        DeltaCase((32768,), 2, 8),
        DeltaCase((4096,) * 8, 16, 64),
        DeltaCase((8192,), 16, 16),
        DeltaCase((4096,) * 8, fused=True),
        DeltaCase((63,) * 512),
        *(DeltaCase(**x) for x in _PADDED),
    ],
    on_cpu=[DeltaCase((2048,), 16, 16, dtype="fp32"), _SMALL_MIXED],
    largest=[
        {"fused": True},
        {"key_dim": 64, "value_dim": 256, "dtype": "fp16", "state_v_first": True},
        {"key_dim": 256, "value_dim": 512, "fused": True},
        {"dtype": "fp32", "value_dim": 256, "fused": True, "packed": False},
        {"dtype": "fp32", "key_dim": 256, "value_dim": 256},
    ],
)


def _served(
    task: str, sequences: int, tokens: int, v_first: bool = True, slots: int = 512
) -> ServingCase:
    batch = DeltaCase((tokens,) * sequences, fused=True, packed=False, state_v_first=v_first)
    return ServingCase(task, batch, slots)


def _serving(task: str, paths: list[Changes], on_gpu: list[Any]) -> Record:
    """`paths` are checked in both layouts."""
    both = [x | {"packed": False, "state_v_first": v} for v in (False, True) for x in paths]
    tasks = dict.fromkeys(case.task for case in on_gpu)
    on_cpu = [_served(x, 2, 4, slots=4) for x in tasks if x != DECODE]
    steps = [_STEP.but(lengths=(1,) * number, recurrent=False) for number in (1, 16)]
    on_cpu += [ServingCase(DECODE, step, 32) for step in steps if task == DECODE]
    return Record(ServingCase(task, _DRAFTS).but(), "serving", both, (), on_gpu, on_cpu)


def _diagonal(case: DiagonalCase, timed: list[DiagonalCase], **fields: Any) -> list[Record]:
    """The chunked and the recurrent form. The first that is `timed` is also timed decoding."""
    timed = timed + [timed[0].but(lengths=(1,) * number, recurrent=True) for number in (1, 32)]
    chunked, recurrent = ([x for x in timed if x.recurrent == form] for form in (False, True))
    small = timed[0].but(lengths=(1024,), heads=2, dtype="fp32")
    decoding = [timed[0].but(lengths=(1,) * n, dtype="fp32", recurrent=True) for n in (1, 16)]
    return [
        Record(case, "diagonal", [{}, {"hard": True}], on_gpu=chunked, on_cpu=[small], **fields),
        Record(case.but(recurrent=True, **_SHORT), "diagonal", [_SHORT], (), recurrent, decoding),
    ]


def _layer(function: str, **fields: Any) -> Record:
    timed = LayerCase(function, (4096,) * 8, packed=False, states=False)
    packed = [{"lengths": _MIXED, "packed": True}, *_PADDED] if function != NORM else []
    on_gpu = [timed, *(timed.but(**x) for x in packed)]
    on_cpu = [timed.but(lengths=(2048,), value_heads=16, dtype="fp32")]
    case = LayerCase(function, _RAGGED, 1, 2)
    return Record(case, "layer", on_gpu=on_gpu, on_cpu=on_cpu, **fields)


_ODD: Changes = {"key_dim": 100, "value_dim": 48, "value_heads": 3, "width": 3, "dtype": "fp16"}
_PLAIN: Changes = {"lengths": (300, 300), "packed": False, "states": False}
_POOLED = PoolCase(LayerCase(MIXER, (1,), packed=False), published=True)
_CYCLE: Changes = {"lengths": (1, 1), "packed": False, "calls": 10}  # which folds
_POOL_DRAFTS: Changes = {"lengths": (7, 0, 12), "draft": True, "calls": 4}
_SHORT_DRAFTS: Changes = _POOL_DRAFTS | {"lengths": (4, 0, 3), "max_draft": 4}
_RWKV6 = DiagonalCase("rwkv6", (4096,) * 8, 32, 64, 64)
_LONG_RWKV6 = _RWKV6.but(lengths=(32768,), heads=64, recurrent=True)
_DENSE: Changes = {"lengths": (70,), "packed": False, "fill": True}  # which takes the fused kernel
_ALL = [
    _CHUNKED,
    Record(
        _DELTA.but(channel_gate=True),
        "kda",
        paths=[{}, {"hard_share": 0.1}],
        others=[
            _LONG,
            _FUSED,
            _FUSED | _LAPS | {"value_heads": 3},
            _BOUNDED | {"key_dim": 64, "value_dim": 64, "dtype": "fp16"},
            {"value_heads": 3, "key_dim": 100, "value_dim": 48, "fused": True},
            {"lengths": (67, 67), "dtype": "fp32", "packed": False},
        ],
        on_gpu=[
            *(_LONG_KDA.but(lengths=x) for x in [(4096,) * 8, (32768,), _MIXED]),
            *(_LONG_KDA.but(**x) for x in (_BOUNDED, {"fused": False})),
            *(_LONG_KDA.but(hard_share=share) for share in (0.1, 1)),
            *(_LONG_KDA.but(key_heads=heads, value_heads=heads) for heads in (12, 96)),
            *(_LONG_KDA.but(**x) for x in _PADDED),
        ],
        on_cpu=[DeltaCase((1024,), 8, 8, dtype="fp32", channel_gate=True)],
        largest=[
            {"fused": True},
            {"dtype": "fp16", **_BOUNDED},
            {"key_dim": 256, "value_dim": 64},
            {"dtype": "fp32"},
        ],
    ),
    Record(
        _DELTA.but(recurrent=True, **_SHORT),
        "recurrent",
        paths=[_SHORT],
        on_cpu=[_STEP.but(lengths=(1,) * number) for number in (1, 16)],
    ),
    Record(
        _DELTA.but(channel_gate=True, recurrent=True, **_SHORT),
        "recurrent",
        paths=[{}, _MANY, {"lengths": (1,)}],
        others=[_FUSED, _BOUNDED],
        on_gpu=[_KDA],
        on_cpu=[_KDA.but(lengths=(1,) * number, dtype="fp32") for number in (1, 16)],
    ),
    _serving(
        DECODE,
        [{"lengths": (1,)}, _MANY, {"task": SNAPSHOTS, "lengths": (5, 5)}],
        [_served(DECODE, n, 1, v_first) for v_first in (True, False) for n in (1, 32, 256)]
        + [replace(_served(DECODE, 256, 1), pool_dtype="bf16")]
        + [_served(SNAPSHOTS, 32, n) for n in (4, 16)],
    ),
    _serving(VERIFY, _TREES, [_served(VERIFY, 32, n) for n in (4, 16)]),
    _serving(COMMIT, [{"lengths": (9, 9)}], [_served(COMMIT, 32, 16)]),
    _layer(CONVOLUTION, others=[_ODD, _PLAIN, _LAPS], largest=[{"dtype": "fp32"}]),
    _layer(NORM, others=[_ODD], largest=[{"value_dim": 8192, "dtype": "fp32"}]),
    _layer(MIXER, paths=[{}, _SHORT], others=[_ODD, _PLAIN, {"channel_gate": True}]),
    Record(
        PoolCase(LayerCase(MIXER, _RAGGED, 1, 2)),
        "pool",
        paths=[{}, _CYCLE, _MANY, _POOL_DRAFTS, _SHORT_DRAFTS],
        others=[
            _ODD | _CYCLE,
            *({"channel_gate": True, "lower_bound": -5.0} | x for x in (_CYCLE, _POOL_DRAFTS)),
            {"lengths": (20,), "draft": True, "dtype": "fp32"},
        ],
        largest=[
            {"lengths": (9,), "draft": True},
            {"lengths": (1,), "packed": False},
            {"lengths": (9,), "draft": True, "channel_gate": True, "dtype": "fp32"},
        ],
        on_gpu=[
            *(_POOLED.but(lengths=(1,) * number) for number in (1, 32, 256)),
            _POOLED.but(lengths=(1,) * 256, pool_dtype="bf16"),
            _POOLED.but(lengths=(1,) * 256, key_heads=32, channel_gate=True),
            _POOLED.but(lengths=(16,) * 32, draft=True),
            _POOLED.but(lengths=(4,) * 256, draft=True, max_draft=4, pool_dtype="bf16"),
        ],
        on_cpu=[
            *(_POOLED.but(lengths=(1,) * number, dtype="fp32") for number in (1, 16)),
            _POOLED.but(lengths=(8,) * 4, dtype="fp32", draft=True),
        ],
    ),
    *_diagonal(
        DiagonalCase("rwkv6", _RAGGED, 2, 64, 64, packed=True),
        [
            *(_RWKV6, _RWKV6.but(hard=True), _RWKV6.but(lengths=_MIXED, packed=True)),
            *(_RWKV6.but(**x) for x in _PADDED),
            *(_RWKV6.but(recurrent=True), _LONG_RWKV6),
        ],
        others=[
            *(
                _LONG,
                _DENSE,
                _DENSE | {"hard": True},
                _DENSE | {"packed": True},
                {"dtype": "fp16"},
                {"dtype": "fp32"},
            ),
            {"key_dim": 48, "hard": True},
            _LAPS,
        ],
        largest=[{}],
    ),
    *_diagonal(
        DiagonalCase("gsa", _RAGGED, 1, 128, 128, group=2, packed=True),
        [DiagonalCase("gsa", (2048,) * 8, 4, 512, 512)],
        others=[_LONG, _LAPS],
        largest=[{"key_dim": 256, "value_dim": 256, "slots": 128, "dtype": "fp16"}],
    ),
    *_diagonal(
        DiagonalCase("gla", _RAGGED, 1, 256, 128, packed=True, state_v_first=True),
        [DiagonalCase("gla", (2048,) * 8, 4, 256, 512)],
        others=[_LONG],
        largest=[{"value_dim": 512}, {"value_dim": 64, "dtype": "fp32"}],
    ),
]
RECORDS = {record.case.function: record for record in _ALL}
MODELS = ("gdn", "kda", "rwkv6", "gsa", "gla")


def records_of(model: str) -> list[Record]:
    """`bench` times the first for a shape. The pool functions serve both delta rules."""
    own = [record for record in _ALL if record.case.model == model]
    served = [x for x in _ALL if x.family in ("serving", "pool") and model == "kda"]
    return own + [x._replace(case=x.case.but(channel_gate=True)) for x in served]
