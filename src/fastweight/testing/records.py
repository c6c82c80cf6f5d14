"""One record for each public operator. They drive `check`, `bench`, and the contract tests."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fastweight.testing.delta import DeltaCase
from fastweight.testing.diagonal import DiagonalCase
from fastweight.testing.serving import COMMIT, DECODE, SNAPSHOTS, VERIFY, ServingCase

Case = DeltaCase | DiagonalCase | ServingCase
Changes = dict[str, Any]  # to a case's fields

RAGGED = (0, 70, 1, 0, 131)
_SHORT, _LONG = {"lengths": (1, 0, 3)}, {"lengths": (2500,)}  # a GPU splits the second in time
_FUSED = {"fused": True, "state_v_first": True}


class Record(NamedTuple):
    """A case has the operator's function, its reference and its inputs.

    Functions here take the number of multiprocessors, which is 0 without a GPU.
    """

    case: Case  # a small one, of which the others are variations
    model: str  # as `--model` has it
    family: str  # as `--only` has it
    paths: Callable[[Any, int], list[Case]]  # from a case to one for each kernel of its layer
    others: Callable[[int], list[Changes]] = lambda _: []  # more that `check` takes by default
    timed: dict[str, tuple[Any, ...]] = {}  # noqa: RUF012 (by type of device, and never changed)
    largest: tuple[Changes, ...] = ()  # of each configuration's tiles: compiled for every target

    def checks(self, shape: Changes, processors: int) -> list[Case]:
        return self.paths(self.case.but(**shape), processors)

    def standard_checks(self, processors: int) -> list[Case]:
        return self.checks({}, processors) + [self.case.but(**x) for x in self.others(processors)]


def _delta_checks(processors: int) -> list[Changes]:
    """Each dtype, tile width and way of loading, and on a GPU the split and the wide scan."""
    large: list[Changes] = [_LONG, {"lengths": (1,) * processors + (200,)}] if processors else []
    return [
        *large,
        _FUSED,
        {"key_dim": 64, "value_dim": 64, "dtype": "fp16", **_FUSED},
        {"value_heads": 3, "key_dim": 100, "value_dim": 48, "fused": True},
        {"value_heads": 1, "key_dim": 256, "value_dim": 512},
        {"lengths": (67, 67), "dtype": "fp32", "packed": False},
    ]


def _serving_paths(*sizes: tuple[str, int | None, int]) -> Callable[[Any, int], list[Case]]:
    """Tasks with their sequences and tokens, in both layouts. None is enough to fill a GPU."""

    def paths(case: ServingCase, processors: int) -> list[Case]:
        many = 2 + 2 * processors // case.batch.value_heads
        return [
            replace(case, task=task).but(lengths=(t,) * (n or many), packed=False, state_v_first=v)
            for v in (False, True)
            for task, n, t in sizes
        ]

    return paths


def _kda_paths(case: DeltaCase, processors: int) -> list[Case]:
    paths = _serving_paths((DECODE, None, 1), (COMMIT, 2, 9))
    return [case, *paths(ServingCase(DECODE, case), processors)]


def _served(task: str, sequences: int, tokens: int = 1, v_first: bool = True) -> ServingCase:
    batch = DeltaCase((tokens,) * sequences, fused=True, packed=False, state_v_first=v_first)
    return ServingCase(task, batch)


def _serving(task: str, paths: Any, *timed: ServingCase) -> Record:
    tasks = dict.fromkeys(case.task for case in timed)
    on_cpu = tuple(replace(_served(x, 2, 1 if x == DECODE else 4), slots=4) for x in tasks)
    case = ServingCase(task, _DELTA).but(lengths=(0, 5, 1, 0, 3))
    return Record(case, "gdn", "serving", paths, timed={"cuda": timed, "cpu": on_cpu})


def _diagonal(
    case: DiagonalCase, timed: DiagonalCase, largest: tuple[Changes, ...], *more: Changes
) -> tuple[Record, Record]:
    """The chunked and the recurrent form. `more` are changes to the case that is `timed`."""
    decoded = [{"lengths": (1,) * number, "recurrent": True} for number in (1, 32)]
    on_gpu = [timed, *(timed.but(**changes) for changes in (*more, *decoded))]
    on_cpu = timed.but(lengths=(1024,), heads=2, dtype="fp32")

    def others(processors: int) -> list[Changes]:
        if case.model != "rwkv6":
            return [_LONG] if processors else []
        dense = {"lengths": (70,) * processors, "packed": False}  # it fills the GPU, and is fused
        large: list[Any] = [_LONG, dense, dense | {"hard": True}] if processors else []
        return [*large, {"dtype": "fp16"}, {"dtype": "fp32"}]

    chunked = Record(
        case,
        case.model,
        "diagonal",
        paths=lambda case, _: [case, case.but(hard=True)],
        others=others,
        timed={"cuda": tuple(x for x in on_gpu if not x.recurrent), "cpu": (on_cpu,)},
        largest=largest,
    )
    decoding = on_cpu.but(lengths=(1, 1), recurrent=True)
    return chunked, Record(
        case.but(recurrent=True, **_SHORT),
        case.model,
        "diagonal",
        paths=lambda case, _: [case.but(**_SHORT)],
        timed={"cuda": tuple(x for x in on_gpu if x.recurrent), "cpu": (decoding,)},
    )


_DELTA = DeltaCase(RAGGED, 1, 2)
_KDA_DECODE = DeltaCase((1,) * 32, 32, 32, fused=True, packed=False, channel_gate=True)
_ALL = (
    Record(
        _DELTA,
        "gdn",
        "chunked",
        paths=lambda case, _: [case],
        others=_delta_checks,
        timed={
            "cuda": (
                DeltaCase((4096,) * 8),
                DeltaCase((32768,)),
                DeltaCase((11000, 37, 6000, 1, 2900, 8191, 640, 3999)),
                DeltaCase((2048,)),
                DeltaCase((32768,), 2, 8),
                DeltaCase((4096,) * 8, 16, 64),
                DeltaCase((8192,), 16, 16),
                DeltaCase((4096,) * 8, fused=True),
            ),
            "cpu": (
                DeltaCase((2048,), 16, 16, dtype="fp32"),
                DeltaCase((700, 37, 1, 286), 4, 8, dtype="fp32"),
            ),
        },
        largest=(
            {"fused": True},
            {"key_dim": 64, "value_dim": 256, "dtype": "fp16", "state_v_first": True},
            {"key_dim": 256, "value_dim": 512, "fused": True},
            {"dtype": "fp32", "value_dim": 256, "fused": True, "packed": False},
            {"dtype": "fp32", "key_dim": 256, "value_dim": 256},
        ),
    ),
    Record(
        _DELTA.but(recurrent=True, **_SHORT), "gdn", "recurrent", lambda x, _: [x.but(**_SHORT)]
    ),
    Record(
        _DELTA.but(channel_gate=True, **_SHORT),
        "kda",
        "recurrent",
        _kda_paths,
        others=lambda _: [_FUSED],
        timed={"cuda": (_KDA_DECODE,), "cpu": (_KDA_DECODE.but(lengths=(1, 1), dtype="fp32"),)},
    ),
    _serving(
        DECODE,
        _serving_paths((DECODE, 1, 1), (DECODE, None, 1), (SNAPSHOTS, 2, 5)),
        *(_served(DECODE, n, 1, v_first) for v_first in (True, False) for n in (1, 32, 256)),
        *(_served(SNAPSHOTS, 32, n) for n in (4, 16)),
    ),
    _serving(
        VERIFY,
        _serving_paths((VERIFY, 1, 20), (VERIFY, 1, 40)),
        *(_served(VERIFY, 32, n) for n in (4, 16)),
    ),
    _serving(COMMIT, _serving_paths((COMMIT, 2, 9)), _served(COMMIT, 32, 16)),
    *_diagonal(
        DiagonalCase("rwkv6", RAGGED, 2, 64, 64, packed=True),
        DiagonalCase("rwkv6", (4096,) * 8, 32, 64, 64),
        ({"packed": False},),
        {"hard": True},
        {"recurrent": True},
        {"lengths": (32768,), "heads": 64, "recurrent": True},
    ),
    *_diagonal(
        DiagonalCase("gsa", RAGGED, 1, 128, 128, group=2, packed=True),
        DiagonalCase("gsa", (2048,) * 8, 4, 512, 512),
        ({"key_dim": 256, "value_dim": 256, "slots": 128, "dtype": "fp16"},),
    ),
    *_diagonal(
        DiagonalCase("gla", RAGGED, 1, 256, 128, packed=True, state_v_first=True),
        DiagonalCase("gla", (2048,) * 8, 4, 256, 512),
        ({"value_dim": 512}, {"value_dim": 64, "dtype": "fp32"}),
    ),
)
RECORDS = {record.case.function: record for record in _ALL}
MODELS = tuple(dict.fromkeys(record.model for record in _ALL))


def records_of(model: str) -> list[Record]:
    """The first is the one that `bench` times for a shape."""
    return [record for record in _ALL if record.model == model]
