"""What using the library costs the host: importing it, a cold first call, and each later call."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from fastweight.bench.timing import host_us
from fastweight.testing.accuracy import differentiable, random_cotangents, with_paired_states
from fastweight.testing.records import records_of

_IMPORT = "import time, torch; t = time.time(); import fastweight; print(time.time() - t)"


def report_startup(device: torch.device, model: str) -> None:
    """Measure in fresh processes with an empty kernel cache, and print the figures."""
    seconds = float(subprocess.check_output([sys.executable, "-c", _IMPORT]))
    print(f"import, beyond torch: {seconds:.3f} s", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, device.type, model]
        subprocess.run(command, env=environment, check=True)


def _measure(device: torch.device, model: str) -> None:
    wait = torch.get_device_module(device).synchronize
    case = records_of(model)[0].on_gpu[0].but(lengths=(512,))
    operator, arguments = case.operator, case.arguments(device)
    cotangents = random_cotangents(arguments)
    wait()
    start = time.perf_counter()
    case.run(arguments, cotangents=cotangents)
    wait()
    print(f"cold first forward and backward: {time.perf_counter() - start:.1f} s")
    if device.type == "cpu":
        return  # the host does all the work

    for label, training in ("inference", False), ("training", True):
        for x in differentiable(arguments).values():
            x.requires_grad_(training)
        microseconds = host_us([partial(operator, **with_paired_states(arguments))] * 1000)
        print(f"host time of a forward call, {label}: {microseconds / 1e3:.3f} ms")


if __name__ == "__main__":
    _measure(torch.device(sys.argv[1]), sys.argv[2])
