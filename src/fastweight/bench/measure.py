"""One contender on one case."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fastweight import chunk_gated_delta_rule, use_backend
from fastweight.bench import timing
from fastweight.bench.accuracy import (
    Results,
    differentiable,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
)
from fastweight.bench.cases import Arguments, Case
from fastweight.bench.contenders import CONTENDERS
from fastweight.bench.diagonal import DiagonalCase
from fastweight.bench.serving import ServingCase, exact_results, results_of
from fastweight.bench.serving_peers import Step

_MOST_CALLS = 128  # in a graph. Even of one sequence each, their states outgrow any cache


@dataclass(frozen=True)
class Job:
    contender: str
    case: Case | DiagonalCase | ServingCase
    backward: bool


@dataclass(frozen=True)
class Measurement:
    """On a CPU, kernel time is wall time."""

    kernel_ms: float
    wall_ms: float
    peak_mib: float
    errors: dict[str, float]


def _first_group(tensors: Arguments, case: Case | DiagonalCase) -> Arguments:
    """The part of some arguments or results that belongs to the first key head."""
    groups = case.key_heads if isinstance(case, Case) else case.heads

    def part(name: str, x: Tensor) -> Tensor:
        axis = 0 if x.ndim <= 2 else 1 if name.endswith("state") else 2
        return x.narrow(axis, 0, x.shape[axis] // groups)

    return tensors | {name: part(name, x) for name, x in differentiable(tensors).items()}


@functools.lru_cache(maxsize=1)
def _exact(case: Case | DiagonalCase, device: torch.device) -> Results:
    """The PyTorch back end in fp64, which equals the token loop and is quick at any length."""
    arguments = case.arguments(device)
    cotangents = _first_group(random_cotangents(arguments), case)
    operator = chunk_gated_delta_rule if isinstance(case, Case) else case.operator
    with use_backend("torch"):
        return evaluate_exactly(_first_group(arguments, case), cotangents, operator, device)


def prepared_call(job: Job, device: torch.device) -> "functools.partial[Results]":
    contender, arguments = CONTENDERS[job.contender], job.case.arguments(device)
    cotangents = random_cotangents(arguments) if job.backward else None
    if isinstance(job.case, DiagonalCase):
        assert contender.diagonal is not None
        return functools.partial(evaluate, contender.diagonal(job.case), arguments, cotangents)
    assert contender.load is not None
    return functools.partial(evaluate, contender.load(), contender.convert(arguments), cotangents)


def _serving(name: str, case: ServingCase, device: torch.device) -> tuple[Step, Arguments]:
    server, arguments = CONTENDERS[name].server, case.arguments(device)
    assert server is not None
    return server(case.task, arguments), arguments


def _serving_errors(name: str, case: ServingCase, device: torch.device) -> dict[str, float]:
    """Of the first sequence."""
    step, arguments = _serving(name, case, device)
    first = arguments | {n: arguments[n][:1] for n in ("q", "k", "v", "g", "beta")}
    exact = exact_results(case.task, first)
    results = results_of(case.task, arguments, step(arguments["initial_state_indices"]))
    return relative_errors({n: x[:1] for n, x in results.items()}, exact)


@functools.cache
def errors_of(job: Job, device: torch.device) -> dict[str, float]:
    """It needs no quiet device, so it doubles as the warm-up."""
    if isinstance(job.case, ServingCase):
        return _serving_errors(job.contender, job.case, device)
    results = prepared_call(job, device)()
    return relative_errors(_first_group(results, job.case), _exact(job.case, device))


def measure(job: Job, device: torch.device) -> Measurement:
    errors = errors_of(job, device)
    calls: list[timing.Call]
    if isinstance(job.case, ServingCase):
        step = _serving(job.contender, job.case, device)[0]
        calls = [functools.partial(step, slots) for slots in job.case.walk(device)[:_MOST_CALLS]]
    else:
        calls = [prepared_call(job, device)]
    call = calls[0]
    kernel = wall = timing.wall_ms(call, device)
    if device.type == "cuda":
        serves = isinstance(job.case, ServingCase)
        kernel = timing.graph_ms(calls) if serves else timing.kernel_ms(call, device)
    return Measurement(kernel, wall, timing.peak_mib(call, device), errors)
