"""Time and memory of a call, and the ceilings of the device."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def timed_ms(call: Call, device: torch.device, repeats: int = 1) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) * 1e3 / repeats


def _repeats(call: Call, device: torch.device, budget_ms: float) -> int:
    call()
    most = 20 if device.type == "cuda" else 200
    return max(1, min(most, int(budget_ms / timed_ms(call, device))))


def wall_ms(call: Call, device: torch.device, loops: int = 5) -> float:
    """The median time of a call in an eager loop: the host's or the device's, whichever is more."""
    repeats = _repeats(call, device, 50)
    return statistics.median(timed_ms(call, device, repeats) for _ in range(loops))


def host_us(calls: Sequence[Call]) -> float:
    """The median time that the host takes to issue one of them. The GPU's queue never fills."""
    times = []
    for count, call in enumerate(calls):
        if count % 20 == 0:
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def kernel_ms(call: Call, device: torch.device) -> float:
    """The mean time for which a call keeps a GPU busy: its kernels' and copies' durations."""
    repeats = _repeats(call, device, 50)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        timed_ms(call, device, repeats)
    on_device = (e for e in profiler.key_averages() if e.device_type.name == "CUDA")
    microseconds = sum(event.self_device_time_total for event in on_device)
    if microseconds == 0:
        raise RuntimeError("the profiler saw no kernels")
    return float(microseconds) / 1e3 / repeats


def peak_mib(call: Call, device: torch.device) -> float:
    """The most memory that a call holds at once, with its results and without its inputs."""
    if device.type == "cuda":
        gc.collect()  # older tensors that were freed during the call would hide as much of it
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    results: Any = profiler.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in results.events() if e.name() == "[memory]")
    held = peak = 0
    for _, change in changes:
        held += change
        peak = max(peak, held)
    return peak / 2**20


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """From a large copy, counting reads and writes, and a large matrix product."""
    on_gpu = device.type == "cuda"
    size, side = (1 << 30, 8192) if on_gpu else (1 << 27, 512)
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    matrix = torch.randn(side, side, device=device).to(dtype if on_gpu else torch.float32)
    copy = wall_ms(lambda: target.copy_(source), device)
    product = wall_ms(lambda: matrix @ matrix, device)
    return Ceilings(2e3 * size / copy, 2e3 * side**3 / product)


def graph_ms(calls: Sequence[Call]) -> float:
    """The time of a call when all are replayed in one CUDA graph, with the gaps between them."""
    graph, repeats = torch.cuda.CUDAGraph(), -(-16 // len(calls))
    with torch.cuda.graph(graph):
        for call in list(calls) * repeats:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times = []
    for _ in range(9):
        graph.replay()  # so that the device is busy while the host launches the next
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times)) / (repeats * len(calls))
