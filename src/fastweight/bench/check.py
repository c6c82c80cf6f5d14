"""Holds the kernels that this machine would use to the fp64 token loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fastweight import chunk_gated_delta_rule
from fastweight.bench.accuracy import (
    Results,
    bound,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
)
from fastweight.bench.cases import Case
from fastweight.bench.diagonal import DiagonalCase
from fastweight.bench.serving import (
    COMMIT,
    DECODE,
    SNAPSHOTS,
    VERIFY,
    ServingCase,
    exact_results,
    results_of,
    serve,
)
from fastweight.engines.delta.operator import backend_for
from fastweight.engines.diagonal.operator import backend_for as diagonal_backend_for
from fastweight.engines.step.operator import backend_for as step_backend_for
from fastweight.runtime.backends import forced_backend
from fastweight.runtime.device import multiprocessors_of

AnyCase = Case | DiagonalCase | ServingCase

RAGGED = (0, 70, 1, 0, 131)
_REPEATS = 10


def default_cases(device: torch.device) -> list[Case]:
    """Each dtype, tile width and way of loading, and on a GPU the split and the wide scan."""
    cases = [
        Case(RAGGED, 1, 2),
        Case(RAGGED, 1, 2, fused=True, state_v_first=True),
        Case(RAGGED, 1, 2, 64, 64, "fp16", fused=True, state_v_first=True),
        Case(RAGGED, 1, 3, 100, 48, fused=True),
        Case(RAGGED, 1, 1, 256, 512),
        Case((67, 67), 1, 2, dtype="fp32", packed=False),
    ]
    if device.type == "cuda":
        processors = multiprocessors_of(device)
        cases[1:1] = [Case((2500,), 1, 2), Case((1,) * processors + (200,), 1, 2)]
    return cases


def diagonal_cases(device: torch.device) -> list[DiagonalCase]:
    """Each model with mild and hard decay, and a token at a time. On a GPU, split in time too."""
    rwkv6 = DiagonalCase("rwkv6", RAGGED, 2, 64, 64, packed=True)
    gsa = DiagonalCase("gsa", RAGGED, 1, 128, 128, group=2, packed=True)
    gla = DiagonalCase("gla", RAGGED, 1, 256, 128, packed=True, state_v_first=True)
    changes: list[dict[str, Any]] = [{}, {"hard": True}, {"lengths": (1, 0, 3), "recurrent": True}]
    if device.type == "cuda":
        changes.append({"lengths": (2500,)})
    cases = [replace(case, **change) for case in (rwkv6, gsa, gla) for change in changes]
    if device.type == "cuda":  # and a dense batch that fills it
        dense = replace(rwkv6, lengths=(70,) * multiprocessors_of(device), packed=False)
        cases += [dense, replace(dense, hard=True)]
    return [*cases, replace(rwkv6, dtype="fp16"), replace(rwkv6, dtype="fp32")]


def serving_cases(layer: Case, device: torch.device) -> list[ServingCase]:
    """Each serving kernel and tile size, for the heads and dtype of `layer` in both layouts."""
    many = 2
    if device.type == "cuda":
        many += 2 * multiprocessors_of(device) // layer.value_heads
    sizes = [(DECODE, 1, 1), (DECODE, many, 1), (SNAPSHOTS, 2, 5), (COMMIT, 2, 9)]
    sizes += [(VERIFY, 1, 20), (VERIFY, 1, 40)]
    return [
        ServingCase(task, replace(layer, lengths=(tokens,) * n, packed=False, state_v_first=v), n)
        for v in (False, True)
        for task, n, tokens in sizes
    ]


def _serve_once(case: ServingCase, device: torch.device) -> Results:
    arguments = case.arguments(device)
    return results_of(case.task, arguments, serve(case.task, arguments))


def _trial(case: AnyCase, device: torch.device) -> tuple[str, Callable[[], Results], Results]:
    """The back end that serves a case, a way to run it, and the exact results."""
    arguments = case.arguments(device)
    if isinstance(case, ServingCase):
        on_host = {n: x.cpu() if isinstance(x, torch.Tensor) else x for n, x in arguments.items()}
        exact = exact_results(case.task, on_host)
        return step_backend_for(arguments["q"]), partial(_serve_once, case, device), exact
    cotangents = random_cotangents(arguments)
    if isinstance(case, DiagonalCase):
        backend = diagonal_backend_for(forced_backend(), arguments["k"], arguments.get("s"))
        run = partial(evaluate, case.operator, arguments, cotangents)
        return backend, run, evaluate_exactly(arguments, cotangents, case.reference)
    backend = backend_for(arguments["q"], arguments["v"], case.fused)
    run = partial(evaluate, chunk_gated_delta_rule, arguments, cotangents)
    return backend, run, evaluate_exactly(arguments, cotangents)


def _verdict(case: AnyCase, device: torch.device) -> tuple[bool, str]:
    backend, run, exact = _trial(case, device)
    results = run()
    errors, dtype = relative_errors(results, exact), results["o"].dtype
    worst = max(errors, key=lambda name: errors[name] / bound(name, dtype))
    summary = (
        f"{backend}, worst error {errors[worst]:.1e} in {worst}, bound {bound(worst, dtype):.1e}"
    )
    if errors[worst] > bound(worst, dtype):
        return False, summary
    for _ in range(_REPEATS if device.type == "cuda" else 1):  # a race shows as a changing result
        again = run()
        if changed := [name for name, x in results.items() if not torch.equal(x, again[name])]:
            return False, f"{backend}, {', '.join(changed)} changed between runs"
    return True, summary


def check(cases: Sequence[AnyCase], device: torch.device) -> bool:
    """Print a line per case, and return whether all passed."""
    failures = 0
    for count, case in enumerate(cases, 1):
        print(f"[{count}/{len(cases)}] {case}: ", end="", flush=True)
        start = time.monotonic()
        try:
            passed, summary = _verdict(case, device)
        except Exception as error:
            passed, summary = False, f"{type(error).__name__}: {error}"
        failures += not passed
        print(f"{'ok' if passed else 'FAILED'} ({summary}; {time.monotonic() - start:.0f} s)")
    if failures:
        print(f"{failures} of {len(cases)} failed. FASTWEIGHT_BACKEND=torch avoids the kernels.")
    else:
        print(f"All {len(cases)} agree with the fp64 token loop, gradients included.")
    return not failures
