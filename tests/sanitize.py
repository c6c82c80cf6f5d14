"""Ragged shapes through every kernel, to be run under NVIDIA's compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/sanitize.py

Numbers after the file name pick some of the layers. Without PyTorch's caching allocator each
tensor is an allocation of its own, so the tool knows its bounds.
"""

import sys

import torch
from helpers import HAS_HOPPER, make, run

from fastweight import use_backend

# Ragged; long enough to be split in time; and many enough for the wide scan.
RAGGED, LONG, MANY = (0, 3, 0, 67), (2500,), (1,) * 70 + (65,)
LAYERS = [
    ("triton", {}, [RAGGED, LONG, MANY]),
    ("triton", {"dims": (96, 192)}, [RAGGED, LONG]),
    ("triton", {"dims": (100, 100)}, [RAGGED, LONG]),
    ("triton", {"dims": (256, 512)}, [RAGGED]),
    (
        "triton",
        {"dims": (64, 64), "dtype": "fp16", "fused": True, "state_v_first": True},
        [RAGGED, LONG],
    ),
    ("triton", {"dims": (100, 48), "dtype": "fp32"}, [RAGGED]),
    ("hopper", {}, [RAGGED, LONG, MANY]),
    ("hopper", {"fused": True, "state_v_first": True}, [RAGGED, LONG, MANY]),
]

if __name__ == "__main__":
    for index in map(int, sys.argv[1:] or range(len(LAYERS))):
        backend, layer, batches = LAYERS[index]
        if backend == "hopper" and not HAS_HOPPER:
            continue
        for lengths in batches:
            with use_backend(backend):
                results = run(make(lengths, **layer))
            assert all(torch.isfinite(x).all() for x in results.values())
            print("ran", backend, layer, f"{len(lengths)} sequences", flush=True)
