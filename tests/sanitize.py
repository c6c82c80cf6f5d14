"""Ragged shapes through every kernel, to be run under NVIDIA's compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/sanitize.py

Numbers after the file name pick some of the layers. Without PyTorch's caching allocator each
tensor is an allocation of its own, so the tool knows its bounds.
"""

import sys

import torch
from helpers import make, run

LAYERS = [
    {},
    {"dims": (96, 192)},
    {"dims": (100, 100)},
    {"dims": (256, 512)},
    {"dims": (64, 64), "dtype": "fp16", "fused": True, "state_v_first": True},
    {"dims": (100, 48), "dtype": "fp32"},
]
# Ragged; long enough to be split in time; and many enough for the wide scan.
LENGTHS = [(0, 3, 0, 67), (2500,), (1,) * 70 + (65,)]

if __name__ == "__main__":
    for index in map(int, sys.argv[1:] or range(len(LAYERS))):
        for lengths in LENGTHS[: 3 if index == 0 else 2 if index in (1, 2, 4) else 1]:
            results = run(make(lengths, **LAYERS[index]))
            assert all(torch.isfinite(x).all() for x in results.values())
            print("ran", LAYERS[index], f"{len(lengths)} sequences", flush=True)
