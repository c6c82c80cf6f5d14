"""One contender on one case."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastweight import use_backend
from fastweight.bench import timing
from fastweight.bench.contenders import CONTENDERS, OURS
from fastweight.bench.pool_peers import Cycle, SlotCall
from fastweight.runtime.plan import forget_plans
from fastweight.testing import accuracy
from fastweight.testing.accuracy import Results, differentiable, evaluate, random_cotangents
from fastweight.testing.delta import DeltaCase
from fastweight.testing.diagonal import DiagonalCase
from fastweight.testing.inputs import Arguments
from fastweight.testing.layer import LayerCase
from fastweight.testing.pool import PoolCase
from fastweight.testing.records import Case
from fastweight.testing.serving import ServingCase, exact_results, results_of, walk_pool

_MOST_CALLS = 128  # in a graph. Even of one sequence each, their states outgrow any cache
_HOST_CALLS = 200
_COMPARED_TOKENS = 256  # of each sequence, for the operators around the rule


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
    host_us: float | None = None  # of a forward call of under 5 ms, on a GPU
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
        return accuracy.evaluate_exactly(
            _first_group(arguments, case), cotangents, case.operator, device
        )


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


def _serving(name: str, case: ServingCase, device: torch.device) -> tuple[SlotCall, Arguments]:
    server, arguments = CONTENDERS[name].server, case.arguments(device)
    assert server is not None
    return server(case.task, arguments), arguments


def _layer_errors(job: Job, case: LayerCase, device: torch.device) -> dict[str, float]:
    short = case.but(lengths=tuple(min(length, _COMPARED_TOKENS) for length in case.lengths))
    operator, arguments, cotangents = _operator(replace(job, case=short), device)
    with use_backend("torch"):
        exact = accuracy.evaluate_exactly(arguments, cotangents, case.operator, device)
    return accuracy.relative_errors(evaluate(operator, arguments, cotangents), exact)


def _cycle(name: str, case: PoolCase, arguments: Arguments, slots: int) -> Cycle:
    pooled = CONTENDERS[name].pooled
    assert pooled is not None
    return pooled.cycle(case, arguments, slots)


def _pool_errors(name: str, case: PoolCase, device: torch.device) -> dict[str, float]:
    """Of the first sequence's y. Ours is taken after a write of the state."""
    one = case.but(lengths=case.layer.lengths[:1], calls=case.cycle + 1 if name == OURS else 1)
    cycle = _cycle(name, one, arguments := one.arguments(device), 2)
    results = [cycle.calls[0](arguments["slots"]) for _ in range(one.calls)]
    return accuracy.relative_errors({"o": cycle.finish(results[-1])}, one.exact(arguments))


def _measure_pool(
    name: str, case: PoolCase, device: torch.device, errors: dict[str, float]
) -> Measurement:
    """Over whole cycles of writes."""
    number = len(case.layer.lengths)
    slots = min(_MOST_CALLS * number, 512) if device.type == "cuda" else 32
    cycle = _cycle(name, case, case.arguments(device), slots)
    walk = walk_pool(slots, number, device)
    calls = [functools.partial(call, own) for call in cycle.calls for own in walk]
    wall = timing.wall_ms(lambda: [call() for call in calls], device) / len(calls)
    peak = timing.peak_mib(calls[0], device)
    if device.type != "cuda":
        return Measurement(wall, wall, peak, errors)
    host = timing.host_us(calls[:1] * _HOST_CALLS)
    return Measurement(timing.graph_ms(calls), wall, peak, errors, host)


@functools.cache
def errors_of(job: Job, device: torch.device) -> dict[str, float]:
    """Of the first key head, or sequence served. It needs no quiet device, so it is the warm-up."""
    if isinstance(case := job.case, LayerCase):
        evaluate(*_operator(job, device))
        return _layer_errors(job, case, device)
    if isinstance(case, PoolCase):
        return _pool_errors(job.contender, case, device)
    if not isinstance(case, ServingCase):
        operator, arguments, cotangents = _operator(job, device)
        results = CONTENDERS[job.contender].restore(evaluate(operator, arguments, cotangents))
        return accuracy.relative_errors(_first_group(results, case), _exact(case, device))
    serve, arguments = _serving(job.contender, case, device)
    first = arguments | {n: arguments[n][:1] for n in ("q", "k", "v", "g", "beta")}
    exact = exact_results(case.task, first)
    results = results_of(case.task, arguments, serve(arguments["initial_state_indices"]))
    return accuracy.relative_errors(*({n: x[:1] for n, x in y.items()} for y in (results, exact)))


def _host_times(job: Job, operator: Any, arguments: Arguments) -> list[float]:
    """Without the views that bring a peer's results into our layout."""
    bare, paired = getattr(operator, "bare", operator), accuracy.with_paired_states(arguments)
    batches = [[paired] * _HOST_CALLS]
    if job.contender == OURS and job.case.function == "chunk_gated_delta_rule":
        forget_plans()
        counts = range(min(_HOST_CALLS, arguments["v"].shape[1]))
        batches.append([_shortened(arguments, count + 1) for count in counts])
    return [timing.host_us([functools.partial(bare, **x) for x in batch]) for batch in batches]


def measure(job: Job, device: torch.device) -> Measurement:
    errors, calls = errors_of(job, device), list[timing.Call]()
    if isinstance(job.case, PoolCase):
        return _measure_pool(job.contender, job.case, device, errors)
    if isinstance(job.case, ServingCase):
        serve = _serving(job.contender, job.case, device)[0]
        calls += [functools.partial(serve, slots) for slots in job.case.walk(device)[:_MOST_CALLS]]
    else:
        operator, arguments, cotangents = _operator(job, device)
        alone = functools.partial(operator, **accuracy.with_paired_states(arguments))
        trained = functools.partial(evaluate, operator, arguments, cotangents)
        calls.append(trained if job.backward else alone)
    wall, peak = timing.wall_ms(calls[0], device), timing.peak_mib(calls[0], device)
    if device.type != "cuda":
        return Measurement(wall, wall, peak, errors)
    if isinstance(job.case, ServingCase):
        host = timing.host_us(calls[:1] * _HOST_CALLS)
        return Measurement(timing.graph_ms(calls), wall, peak, errors, host)
    hosts = [] if job.backward or wall > 5 else _host_times(job, operator, arguments)
    return Measurement(timing.kernel_ms(calls[0], device), wall, peak, errors, *hosts)
