"""What using the library costs the host: importing it, a cold first call, and each later call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import torch

from fastweight import chunk_gated_delta_rule
from fastweight.bench.accuracy import (
    Operator,
    differentiable,
    evaluate,
    random_cotangents,
    with_paired_states,
)
from fastweight.bench.cases import Case
from fastweight.bench.diagonal import DIAGONAL_CASES

_IMPORT = "import time, torch; t = time.time(); import fastweight; print(time.time() - t)"


def report_startup(device: torch.device, model: str | None) -> None:
    """Measure in fresh processes with an empty kernel cache, and print the figures."""
    seconds = float(subprocess.check_output([sys.executable, "-c", _IMPORT]))
    print(f"import, beyond torch: {seconds:.3f} s", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, device.type, model or ""]
        subprocess.run(command, env=environment, check=True)


def _measure(device: torch.device, model: str) -> None:
    wait = torch.get_device_module(device).synchronize
    operator: Operator = chunk_gated_delta_rule
    arguments = Case((512,)).arguments(device)
    if model:
        case = replace(next(c for c in DIAGONAL_CASES if c.model == model), lengths=(512,))
        operator, arguments = case.operator, case.arguments(device)
    cotangents = random_cotangents(arguments)
    wait()
    start = time.perf_counter()
    evaluate(operator, arguments, cotangents)
    wait()
    print(f"cold first forward and backward: {time.perf_counter() - start:.1f} s")
    if device.type == "cpu":
        return  # the host does all the work

    for label, training in ("inference", False), ("training", True):
        for x in differentiable(arguments).values():
            x.requires_grad_(training)
        times, paired = [], with_paired_states(arguments)
        for _ in range(1000):  # the GPU finishes each call sooner than the host issues the next
            start = time.perf_counter()
            operator(**paired)
            times.append(time.perf_counter() - start)
        print(f"host time of a forward call, {label}: {statistics.median(times) * 1e3:.3f} ms")


if __name__ == "__main__":
    _measure(torch.device(sys.argv[1]), sys.argv[2])
