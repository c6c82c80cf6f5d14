"""Holds the kernels that this machine would use to the fp64 token loop."""

import logging
import multiprocessing
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from fastweight.runtime.backends import CompileWarning
from fastweight.runtime.plan import look_up
from fastweight.runtime.settings import BACKEND, use_backend
from fastweight.testing.accuracy import bound, relative_errors
from fastweight.testing.records import Case

_REPEATS = 10
_MOST_PROCESSES, _PROCESS_BYTES = 16, 2 << 30  # of a GPU's memory


class Verdict(NamedTuple):
    passed: bool | None  # None if it raised
    summary: str
    seconds: float


def backend_for(function: Callable[..., Any], **arguments: Any) -> str:
    """The name of the back end that serves this call of a public function."""
    with torch.no_grad():
        return look_up(vars(function)["__wrapped__"], (), arguments)[0].backend


def _compare(case: Case, device: torch.device) -> tuple[bool, str]:
    arguments, backends = case.arguments(device), []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(**given: Any) -> Any:
            results = function(**given)
            backends.append(backend_for(function, **given))
            return results

        return call

    exact, results = case.exact(arguments), case.run(arguments, noting)
    errors, dtype = relative_errors(results, exact), results["o"].dtype
    worst = max(errors, key=lambda name: errors[name] / bound(name, dtype))
    error, most = errors[worst], bound(worst, dtype) * getattr(case, "slack", 1)
    for _ in range(_REPEATS if device.type == "cuda" else 1):  # a race shows as a changing result
        again = case.run(arguments)
        if changed := [name for name, x in results.items() if not torch.equal(x, again[name])]:
            return False, f"{backends[0]}, {', '.join(changed)} changed between runs"
    return error <= most, f"{backends[0]}, worst error {error:.1e} in {worst}, bound {most:.1e}"


def _verdict(case: Case, device: torch.device) -> Verdict:
    start = time.monotonic()
    try:
        with warnings.catch_warnings():  # or another back end would pass in a kernel's place
            warnings.simplefilter("error", CompileWarning)
            return Verdict(*_compare(case, device), time.monotonic() - start)
    except Exception as error:
        return Verdict(None, f"{type(error).__name__}: {error}", time.monotonic() - start)


def _work(cases: list[Case], device: torch.device, backend: str) -> list[Verdict]:
    torch.set_num_threads(1)
    logging.getLogger("fastweight").setLevel(logging.ERROR)  # the parent has said that it compiles
    with use_backend(backend):
        return [_verdict(case, device) for case in cases]


def _count_processes(device: torch.device) -> int:
    if device.type != "cuda":  # nothing is compiled
        return 1
    room = torch.cuda.mem_get_info(device)[0] // _PROCESS_BYTES
    return min(os.cpu_count() or 1, room, _MOST_PROCESSES)


def _layer(case: Any) -> Any:
    """Cases that agree in this take the same kernels."""
    both_forms = {"hard": False, "recurrent": False} if hasattr(case, "hard") else {}
    return case.but(lengths=(), **both_forms)


def _verdicts(cases: Sequence[Case], device: torch.device) -> Iterator[Verdict]:
    """Each layer compiles in a process of its own, as Triton's front end holds Python's lock."""
    layers = defaultdict(list)
    for case in cases:
        layers[_layer(case)].append(case)
    if (processes := min(_count_processes(device), len(layers))) < 2:
        yield from (_verdict(case, device) for case in cases)
        return
    print(f"Compiling {len(layers)} layers in {processes} processes. That can take minutes.")
    backend = BACKEND.get() or os.environ.get("FASTWEIGHT_BACKEND") or "auto"
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        work = {layer: pool.submit(_work, own, device, backend) for layer, own in layers.items()}
        for case in cases:
            done, index = work[_layer(case)], layers[_layer(case)].index(case)
            verdict = None if done.exception() else done.result()[index]
            # A GPU may admit one process only, or lack the memory for all.
            yield _verdict(case, device) if verdict is None or verdict.passed is None else verdict


def check(cases: Sequence[Case], device: torch.device) -> bool:
    """Print a line per case, and return whether all passed."""
    failures = 0
    for index, (passed, summary, seconds) in enumerate(_verdicts(cases, device)):
        failures += not passed
        outcome = f"{'ok' if passed else 'FAILED'} ({summary}; {seconds:.0f} s)"
        print(f"[{index + 1}/{len(cases)}] {cases[index]}: {outcome}", flush=True)
    if failures:
        print(f"{failures} of {len(cases)} failed. FASTWEIGHT_BACKEND=torch avoids the kernels.")
    else:
        print(f"All {len(cases)} agree with the fp64 token loop, gradients included.")
    return not failures
