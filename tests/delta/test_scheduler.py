"""The rosters that the Hopper back end writes on the device cover each batch once, and evenly."""

import random
from collections import Counter
from itertools import product

import pytest
from support.helpers import make, run

pytest.importorskip("triton")

from delta.test_hopper import force_schedule

from fastweight import use_backend
from fastweight.engines.delta.hopper.config import NARROW, WIDE
from fastweight.engines.delta.hopper.kernels import rosters
from fastweight.engines.delta.hopper.schedule import Schedule, size_gang
from fastweight.runtime import compile

SCANS, MAPS, GRADIENTS, WAITS, RELAYS = (
    getattr(rosters, name).value for name in ("SCANS", "MAPS", "GRADIENTS", "WAITS", "RELAYS")
)
FIELDS = "sequence", "start", "length", "entry", "member", "column", "source", "target", "copy"
pytestmark = pytest.mark.emulated


@pytest.fixture
def schedule(monkeypatch, hopper_backend):
    """A backward pass's rosters, by kind and direction. No other kernel runs."""
    tables, start = [], compile.Kernel.start

    def only_the_scheduler(kernel, grid, arguments, tensors):
        if kernel.function.__name__ == "schedule_works" and kernel.variant.config.backward:
            start(kernel, grid, arguments, tensors)
            tables.append(tensors[arguments["table"].index].tolist())

    def schedule(lengths, heads, processors, cuts=0, states=True):
        force_schedule(monkeypatch, Schedule((WIDE, NARROW), cuts), processors=processors)
        monkeypatch.setattr(compile.Kernel, "start", only_the_scheduler)
        with use_backend("hopper"):
            run(make(lengths, heads, states=states))
        gangs = size_gang(heads[1], heads[1] // heads[0]), size_gang(heads[0])
        pages = [*product((SCANS, MAPS), (0, 1)), (GRADIENTS, 0)]
        return {
            page: [roster(tables[-1], *page, n) for n in range(max(processors // gang, 1))]
            for page in pages
            for gang in [gangs[page[0] == GRADIENTS]]
        }

    return schedule


def roster(table, kind, direction, gang):
    at = rosters._HEADERS.value + ((2 * kind + direction) * rosters.MOST_CTAS.value + gang) * 4
    first, count, chunks = table[at : at + 3]
    starts = (first - n * rosters.WORK_FIELDS.value for n in range(count))
    works = [dict(zip((*FIELDS, "marks"), table[n : n + 10], strict=True)) for n in starts]
    assert chunks == count_chunks(works)
    return works


def count_chunks(works):
    return sum(-(-work["length"] // 64) for work in works)


def covered(page):
    return Counter(
        (work["member"], work["start"] + n, min(work["length"] - n, 64))
        for works in page
        for work in works
        for n in range(0, work["length"], 64)
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_batches(schedule, seed):
    source = random.Random(seed)
    heads, processors = source.choice([(1, 1), (1, 2), (3, 3), (2, 4)]), source.randint(3, 13)
    sizes = range(source.choice([1, 3, 9, 300]))
    lengths = [int(source.lognormvariate(5, 2) * source.randint(0, 3) / len(sizes)) for _ in sizes]
    lengths = [min(length, 3000) for length in lengths] + [source.randint(1, 1500)]
    pages = schedule(lengths, heads, processors, cuts=6 * (seed % 2), states=seed < 4)
    starts = [sum(lengths[:n]) for n in range(len(lengths))]
    chunks = [
        (start + n, min(length - n, 64))
        for start, length in zip(starts, lengths, strict=True)
        for n in range(0, length, 64)
    ]
    for (kind, _), page in pages.items():
        if kind != MAPS:
            count = heads[kind == SCANS]
            gang = size_gang(count, count // heads[0])
            assert covered(page) == {(n, *x): 1 for n in range(0, count, gang) for x in chunks}
        relayed = None
        for works in page:  # a gang relays first of all, and waits last of all
            assert not any(work["marks"] & RELAYS for work in works[1:])
            assert not any(work["marks"] & WAITS for work in works[:-1])
            if kind != GRADIENTS and works and works[-1]["marks"] & WAITS:
                assert works[-1]["source"] == relayed
            relayed = works[0]["target"] if works and works[0]["marks"] & RELAYS else None


def test_gangs_end_together(schedule):
    lengths = [64 * chunks for chunks in (9, 2, 7, 7, 1, 8, 6)]
    pages = schedule(lengths, (1, 2), 8, states=False)
    assert [*map(count_chunks, pages[GRADIENTS, 0])] == [5] * 8
    assert [*map(count_chunks, pages[SCANS, 0])] in ([10] * 4, [20, 20, 0, 0])  # or side by side


def test_empty_sequences_without_states_get_no_work(schedule):
    pages = schedule([70, 0, 3] + [0] * 600, (1, 2), 4, states=False)
    assert {work["sequence"] for page in pages.values() for x in page for work in x} == {0, 2}


@pytest.mark.slow
def test_only_a_sequence_that_would_outlast_the_others_is_cut(schedule):
    pages = schedule([300, 6400, 200], (1, 1), 24, cuts=20)
    assert {work["sequence"] for works in pages[MAPS, 0] for work in works} == {1}
    assert max(map(count_chunks, pages[SCANS, 0])) < 25
    assert not any(schedule([640] * 12, (1, 1), 24, cuts=20)[MAPS, 0])
