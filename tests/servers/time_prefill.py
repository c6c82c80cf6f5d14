"""Times a prefill of 8×4096 tokens through a server's own class, convolution included.

    FASTWEIGHT_PLUGIN=0 python -m servers.time_prefill vllm qwen 'kimi linear' 'kimi k3'
    FASTWEIGHT_PLUGIN=1 python -m servers.time_prefill sglang gdn kda

Without the plug-in, the kernels are those that the server chooses on Hopper.
"""

import contextlib
import importlib
import sys

from servers import conftest  # noqa: F401 (it prepares the servers' imports)
from support.helpers import DEVICE

from fastweight.bench.timing import kernel_ms, wall_ms

LENGTHS = (4096,) * 8


def report(server, model):
    def measure(call):
        wall, kernels = wall_ms(call, DEVICE), kernel_ms(call, DEVICE)
        print(f"{server}, {model}: {kernels:.3f} kernel ms, {wall:.3f} wall ms", flush=True)

    options = {"heads": (16, 32)} | ({"prefill": "FLASHINFER"} if model == "gdn" else {})
    module = importlib.import_module(f"servers.{server}_worker")
    with getattr(module, "server_arguments", contextlib.nullcontext)():
        module.Worker(model, **options).time_prefill(LENGTHS, measure)


if __name__ == "__main__":
    for model in sys.argv[2:]:
        report(sys.argv[1], model)
