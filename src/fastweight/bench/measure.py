"""One contender on one case."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastweight import use_backend
from fastweight.bench import timing
from fastweight.bench.contenders import CONTENDERS, OURS
from fastweight.bench.serving_peers import Step
from fastweight.testing.accuracy import (
    Results,
    differentiable,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
    with_paired_states,
)
from fastweight.testing.delta import DeltaCase
from fastweight.testing.diagonal import DiagonalCase
from fastweight.testing.inputs import Arguments
from fastweight.testing.records import Case
from fastweight.testing.serving import ServingCase, exact_results, results_of

_MOST_CALLS = 128  # in a graph. Even of one sequence each, their states outgrow any cache
_HOST_CALLS = 200


@dataclass(frozen=True)
class Job:
    contender: str
    case: Case
    backward: bool


@dataclass(frozen=True)
class Measurement:
    """On a CPU, kernel time is wall time."""

    kernel_ms: float
    wall_ms: float
    peak_mib: float
    errors: dict[str, float]
    host_us: float | None = None  # of a forward call, on a GPU
    new_length_us: float | None = None  # the same for a length that it has not seen


def _first_group(tensors: Arguments, case: DeltaCase | DiagonalCase) -> Arguments:
    """The part of some arguments or results that belongs to the first key head."""
    groups = case.key_heads if isinstance(case, DeltaCase) else case.heads

    def part(name: str, x: Tensor) -> Tensor:
        axis = 0 if x.ndim <= 2 else 1 if name.endswith("state") else 2
        return x.narrow(axis, 0, x.shape[axis] // groups)

    return tensors | {name: part(name, x) for name, x in differentiable(tensors).items()}


@functools.lru_cache(maxsize=1)
def _exact(case: DeltaCase | DiagonalCase, device: torch.device) -> Results:
    """The PyTorch back end in fp64, which equals the token loop and is quick at any length."""
    arguments = case.arguments(device)
    cotangents = _first_group(random_cotangents(arguments), case)
    with use_backend("torch"):
        return evaluate_exactly(_first_group(arguments, case), cotangents, case.operator, device)


def _operator(job: Job, device: torch.device) -> tuple[Any, Arguments, Results | None]:
    """The contender's function, its arguments, and any cotangents."""
    contender, arguments = CONTENDERS[job.contender], job.case.arguments(device)
    assert contender.load is not None
    cotangents = random_cotangents(arguments) if job.backward else None
    return contender.load(job.case), contender.convert(arguments), cotangents


def _shortened(arguments: Arguments, count: int) -> Arguments:
    """Without the last tokens of a packed batch."""
    tokens = arguments["v"].shape[1] - count
    views = {name: arguments[name][:, :tokens] for name in ("q", "k", "v", "g", "beta")}
    return arguments | views | {"cu_seqlens": arguments["cu_seqlens"].clamp(max=tokens)}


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
    return relative_errors(*({n: x[:1] for n, x in y.items()} for y in (results, exact)))


@functools.cache
def errors_of(job: Job, device: torch.device) -> dict[str, float]:
    """It needs no quiet device, so it doubles as the warm-up."""
    if isinstance(job.case, ServingCase):
        return _serving_errors(job.contender, job.case, device)
    results = evaluate(*_operator(job, device))
    return relative_errors(_first_group(results, job.case), _exact(job.case, device))


def _measure_serving(job: Job, case: ServingCase, device: torch.device) -> Measurement:
    errors, step = errors_of(job, device), _serving(job.contender, case, device)[0]
    calls = [functools.partial(step, slots) for slots in case.walk(device)[:_MOST_CALLS]]
    wall, peak = timing.wall_ms(calls[0], device), timing.peak_mib(calls[0], device)
    if device.type != "cuda":
        return Measurement(wall, wall, peak, errors)
    host = timing.host_us(calls[:1] * _HOST_CALLS)
    return Measurement(timing.graph_ms(calls), wall, peak, errors, host)


def measure(job: Job, device: torch.device) -> Measurement:
    if isinstance(job.case, ServingCase):
        return _measure_serving(job, job.case, device)
    errors, (operator, arguments, cotangents) = errors_of(job, device), _operator(job, device)
    call = functools.partial(evaluate, operator, arguments, cotangents)
    wall, peak = timing.wall_ms(call, device), timing.peak_mib(call, device)
    if device.type != "cuda":
        return Measurement(wall, wall, peak, errors)
    host = new_length = None
    if not job.backward:  # without the views that bring a peer's results into our layout
        bare, paired = getattr(operator, "bare", operator), with_paired_states(arguments)
        host = timing.host_us(
            [functools.partial(bare, **paired)] * (_HOST_CALLS if wall < 2 else 9)
        )
        if job.contender == OURS and job.case.function == "chunk_gated_delta_rule":
            counts = range(1, min(_HOST_CALLS, arguments["v"].shape[1]) + 1)
            calls = [functools.partial(bare, **_shortened(arguments, n)) for n in counts]
            new_length = timing.host_us(calls)
    return Measurement(timing.kernel_ms(call, device), wall, peak, errors, host, new_length)
