"""The rosters that the Hopper back end writes on the device cover each batch once, and evenly."""

import random
from collections import Counter

import pytest
from support.helpers import make, run

pytest.importorskip("triton")

from delta.test_hopper import force_schedule

from fastweight import use_backend
from fastweight.engines.delta.hopper.config import NARROW, WIDE
from fastweight.engines.delta.hopper.kernels import rosters
from fastweight.engines.delta.hopper.schedule import Schedule
from fastweight.runtime import compile

SCANS, MAPS, GRADIENTS, WAITS, RELAYS = (
    getattr(rosters, name).value for name in ("SCANS", "MAPS", "GRADIENTS", "WAITS", "RELAYS")
)
FIELDS = "sequence", "start", "length", "entry", "head", "column", "source", "target", "copy"
FIELDS += "marks", "pause", "spacing"
pytestmark = pytest.mark.emulated


@pytest.fixture
def schedule(monkeypatch, hopper_backend):
    """A training call's rosters, by kind and whether they are the backward pass's.

    No other kernel runs.
    """
    tables, start = {}, compile.Kernel.start

    def only_the_scheduler(kernel, grid, arguments, tensors):
        if kernel.function.__name__ == "schedule_works":
            start(kernel, grid, arguments, tensors)
            config = kernel.variant.config
            tables[config.backward] = tensors[arguments["table"].index].tolist()
            tables["gang"] = config.gang

    def schedule(lengths, heads, processors, cuts=0, states=True):
        force_schedule(monkeypatch, Schedule((WIDE, NARROW), cuts), processors=processors)
        monkeypatch.setattr(compile.Kernel, "start", only_the_scheduler)
        with use_backend("hopper"):
            run(make(lengths, heads, states=states))
        gangs = range(max(processors // tables["gang"], 1))
        pages = (SCANS, False), (MAPS, False), (SCANS, True), (MAPS, True), (GRADIENTS, True)
        return {page: [roster(tables[page[1]], page[0], n) for n in gangs] for page in pages}

    return schedule


def roster(table, kind, gang):
    at = rosters._HEADERS.value + (kind * rosters.MOST_CTAS.value + gang) * 4
    (first, count, chunks), size = table[at : at + 3], rosters.WORK_FIELDS.value
    starts = (first - n * size for n in range(count))
    works = [dict(zip(FIELDS, table[n : n + size], strict=True)) for n in starts]
    assert chunks == count_chunks(works)
    return works


def count_chunks(works):
    return sum(-(-work["length"] // 64) for work in works)


def covered(page):
    return Counter(
        (work["head"], work["start"] + n, min(work["length"] - n, 64))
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
            assert covered(page) == {(0, *x): 1 for x in chunks}  # those heads are one gang
        relayed = None
        for works in page:  # a gang relays first of all, and waits last of all
            assert not any(work["marks"] & RELAYS for work in works[1:])
            assert not any(work["marks"] & WAITS for work in works[:-1])
            if kind != GRADIENTS and works and works[-1]["marks"] & WAITS:
                assert works[-1]["source"] == relayed
            relayed = works[0]["target"] if works and works[0]["marks"] & RELAYS else None
    assert_states_are_kept(pages, heads[1])


def assert_states_are_kept(pages, gang):
    kept = {
        work["copy"] + turn * gang: (work["head"], work["start"] + 64 * chunk)
        for works in pages[SCANS, False]
        for work in works
        for turn, chunk in enumerate(range(work["pause"], count_chunks([work]), work["spacing"]))
    }
    starts = {work["sequence"]: work["start"] for x in pages[GRADIENTS, True][::-1] for work in x}
    for work in (work for works in pages[GRADIENTS, True] for work in works):
        if work["start"] > starts[work["sequence"]]:
            assert kept[work["source"]] == (work["head"], work["start"])


def test_several_blocks_of_heads(schedule):
    pages = schedule([700, 0, 130], (4, 8), 20)
    assert {head for head, *_ in covered(pages[GRADIENTS, True])} == {0, 4}
    assert covered(pages[GRADIENTS, True]) == covered(pages[SCANS, False])
    assert_states_are_kept(pages, 4)


def test_gangs_end_together(schedule):
    lengths = [64 * chunks for chunks in (9, 2, 7, 7, 1, 8, 6)]
    pages = schedule(lengths, (1, 2), 8, states=False)
    assert [*map(count_chunks, pages[GRADIENTS, True])] == [10] * 4
    assert [*map(count_chunks, pages[SCANS, True])] == [10] * 4


def test_empty_sequences_without_states_get_no_work(schedule):
    pages = schedule([70, 0, 3] + [0] * 600, (1, 2), 4, states=False)
    assert {work["sequence"] for page in pages.values() for x in page for work in x} == {0, 2}


@pytest.mark.slow
def test_only_a_sequence_that_would_outlast_the_others_is_cut(schedule):
    pages = schedule([300, 6400, 200], (1, 1), 24, cuts=20)
    assert {work["sequence"] for works in pages[MAPS, True] for work in works} == {1}
    assert max(map(count_chunks, pages[SCANS, True])) < 25
    assert not any(schedule([640] * 12, (1, 1), 24, cuts=20)[MAPS, True])
