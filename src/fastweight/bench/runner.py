"""Runs each contender in processes of its own: many compile at once, then one is timed at a time.

So a peer that crashes or hangs costs only its own rows.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from fastweight.bench.contenders import CONTENDERS, LOOP
from fastweight.bench.measure import Job, Measurement, errors_of, measure
from fastweight.testing.delta import DeltaCase
from fastweight.testing.diagonal import DiagonalCase
from fastweight.testing.layer import LayerCase
from fastweight.testing.pool import PoolCase
from fastweight.testing.serving import ServingCase

Outcome = Measurement | str  # or why there is none

_MOST_PROCESSES = 16  # at once. Warming up, more than 18 exhaust an 80 GB GPU


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _obstacle(job: Job, device: torch.device) -> str | None:
    contender = CONTENDERS[job.contender]
    if importlib.util.find_spec(contender.module) is None:
        return "not installed"
    if contender.needs_gpu and device.type != "cuda":
        return "needs a GPU"
    if isinstance(job.case, PoolCase):
        return contender.pooled.obstacle(job.case) if contender.pooled else "not timed on a pool"
    if isinstance(case := job.case, ServingCase):
        if case.task not in contender.tasks:
            return "has no such serving task"
        takes_raw = contender.needs_gpu or contender.has_all
        return None if takes_raw or not case.batch.fused else "not timed with fused gates"
    if contender.load is None:
        return "timed on serving only"
    if job.backward and not contender.has_backward:
        return "has no backward"
    if job.contender == LOOP and (device.type != "cpu" or max(case.lengths) > 1):
        return "timed on decoding on a CPU only"
    if contender.has_all:
        return None
    if isinstance(case, LayerCase) and job.contender == "transformers":
        return "takes no packed batch" if case.packed else None
    if not isinstance(case, DeltaCase) or case.function not in contender.forms:
        return f"timed on {', '.join(contender.forms)} only"
    if not case.states:
        return "timed with states only"
    is_fusible = contender.fuses_bounded and case.lower_bound is not None and not job.backward
    return "not timed with fused gates" if case.fused and not is_fusible else None


def _kernel_set(job: Job) -> Hashable:
    """Jobs that differ in this have other kernels to compile, and get another process."""
    if isinstance(job.case, (DeltaCase, LayerCase)):
        return job.case.function, job.case.key_heads, job.case.value_heads
    return job.case.model if isinstance(job.case, DiagonalCase) else None


def _work(parent: Connection, jobs: list[Job], device: torch.device) -> None:
    os.dup2(2, 1)  # keep a peer's chatter out of the table
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # and the profiler's out of the progress
    if device.type == "cuda":
        for job in jobs:
            with contextlib.suppress(Exception):  # it is tried again alone, and reported then
                errors_of(job, device)
            torch.cuda.empty_cache()
    parent.send("ready")
    for job in jobs:
        parent.recv()
        outcome: Outcome
        try:
            outcome = measure(job, device)
        except Exception as error:
            summary = (str(error).strip().splitlines() or [""])[0]
            outcome = f"failed: {type(error).__name__}: {summary[:200]}"
        torch.cuda.empty_cache()
        parent.send(outcome)


class _Worker:
    def __init__(self, jobs: list[Job], device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self.jobs, self.failure = jobs, ""
        self._connection, child = context.Pipe()
        self._process = context.Process(target=_work, args=(child, jobs, device))
        self._process.start()
        child.close()

    def receive(self, seconds: float, ask: bool = False) -> Outcome:
        """The worker's next message. Once it has died or timed out, that is every answer."""
        if not self.failure:
            try:
                if ask:
                    self._connection.send("next")
                if self._connection.poll(max(seconds, 0)):
                    outcome: Outcome = self._connection.recv()
                    return outcome
                self.failure = "failed: timed out"
            except (EOFError, OSError):
                self._process.join(5)
                self.failure = f"failed: its process ended with code {self._process.exitcode}"
            self.stop()
        return self.failure

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _run_wave(
    groups: list[list[Job]], device: torch.device, timeout: float
) -> Iterator[tuple[Job, Outcome]]:
    """Each group in a process."""
    with contextlib.ExitStack() as stack:
        workers = []
        for group in groups:
            workers.append(_Worker(group, device))
            stack.callback(workers[-1].stop)
        progress(f"Warming up {len(workers)} processes. Peers can take minutes to compile.")
        start = time.monotonic()
        for worker in workers:
            status, first = worker.receive(start + timeout - time.monotonic()), worker.jobs[0]
            progress(
                f"  {time.monotonic() - start:4.0f} s  {first.contender}, {first.case}: {status}"
            )
        for worker in workers:
            yield from ((job, worker.receive(timeout, ask=True)) for job in worker.jobs)


def run_jobs(jobs: Sequence[Job], device: torch.device, timeout: float) -> dict[Job, Outcome]:
    """`timeout` bounds each wave's compiling, and then each measurement."""
    outcomes: dict[Job, Outcome] = {}
    by_process = defaultdict(list)
    for job in jobs:
        if obstacle := _obstacle(job, device):
            outcomes[job] = obstacle
        else:
            by_process[job.contender, device.type == "cuda" and _kernel_set(job)].append(job)
    groups, total = [*by_process.values()], sum(map(len, by_process.values()))
    waves = (groups[n : n + _MOST_PROCESSES] for n in range(0, len(groups), _MOST_PROCESSES))
    measured = (pair for wave in waves for pair in _run_wave(wave, device, timeout))
    for count, (job, outcome) in enumerate(measured, 1):
        outcomes[job] = outcome
        result = outcome if isinstance(outcome, str) else f"{outcome.kernel_ms:.4g} ms"
        passes = "with backward" if job.backward else "forward"
        progress(f"[{count}/{total}] {job.contender}, {job.case}, {passes}: {result}")
    return {job: outcomes[job] for job in jobs}
