"""Ragged shapes through every kernel, to be run under NVIDIA's compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m support.sanitize

Numbers after that pick some of the layers, and racecheck needs `--every-thread`, which `arrivals`
explains. Without PyTorch's caching allocator each tensor is an allocation of its own, so the tool
knows its bounds.
"""

import sys

import torch
from support import arrivals, diagonal
from support.helpers import DEVICE, HAS_HOPPER, make, run, with_spare_tokens
from support.pools import assert_commit, assert_update, assert_verify, make_update

from fastweight import use_backend
from fastweight.testing.layer import MIXER, LayerCase
from fastweight.testing.pool import PoolCase

# Ragged; long enough to be split in time; and many enough for the wide scan.
RAGGED, LONG, MANY = (0, 3, 0, 67), (2500,), (1,) * 70 + (65,)
LAPS = (3, 0, 1) * 400 + (70, 0, 0)  # more sequences than have places
DRAFTS = [(1, 1), (1,) * 140, (0, 5, 3), (19, 2), (37, 1)]  # one for each variant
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
    ("serving", {"dims": (100, 100)}, DRAFTS),
    ("serving", {"dims": (128, 128), "fused": True, "state_v_first": True}, DRAFTS),
    ("rwkv6", {}, [RAGGED, LONG, (0, 2), (67,) * 132, (67, 0, 30) * 132]),
    ("rwkv6", {"dims": (100, 48), "dtype": "fp32"}, [RAGGED, (0, 2)]),
    ("gla", {"dims": (200, 136), "dtype": "fp16", "state_v_first": True}, [RAGGED, (0, 2)]),
    ("gsa", {"dims": (100, 136), "slots": 48}, [RAGGED, LONG, (0, 2)]),
    ("triton", {"channel_gate": True, "fused": True}, [RAGGED, LONG, MANY]),
    ("triton", {"channel_gate": True, "dims": (100, 48), "dtype": "fp32"}, [RAGGED]),
    ("triton", {"channel_gate": True, "dims": (200, 136), "dtype": "fp16"}, [RAGGED]),
    (
        "serving",
        {"channel_gate": True, "dims": (100, 100), "fused": True, "lower_bound": -5.0},
        DRAFTS,
    ),
    ("mixer", {}, [RAGGED, (1, 2, 129, 256, 0), (1, 1)]),
    ("mixer", {"key_dim": 100, "value_dim": 48, "width": 2}, [RAGGED, (1, 2, 129, 256, 0)]),
    ("pool", {"calls": 10}, [(1, 1), (1, 0, 3), RAGGED]),
    ("pool", {"calls": 4, "draft": True, "key_dim": 100, "value_dim": 48}, DRAFTS),
    ("pool", {"calls": 4, "draft": True, "channel_gate": True, "width": 2}, DRAFTS),
    ("pool", {"calls": 4, "draft": True, "max_draft": 4, "pool_dtype": "bf16"}, [(0, 4, 3)]),
    ("hopper", {"channel_gate": True, "fused": True}, [RAGGED, LONG, MANY]),
    # With relays and cuts, in tensors so large that nothing is mapped just before them.
    ("hopper", {"heads": (8, 16), "states": False}, [(700, 0, 37, 1, 310) * 3, (5, 8000)]),
    ("gsa", {"dims": (128, 192), "slots": 128}, [RAGGED]),
    ("hopper", {"channel_gate": True, "fused": True, "states": False}, [LAPS]),
    ("triton", {"states": False}, [LAPS]),
    ("rwkv6", {"states": False}, [LAPS, (67,) * 132 + (0,) * 800]),
    ("gsa", {"states": False}, [LAPS]),
    ("mixer", {"states": False}, [LAPS]),
]


def serve(lengths, layer):
    """Chains and trees, with a slot and a row of padding."""
    slots = [*range(len(lengths) - 1), -1]
    for tree in False, True:
        assert_update(make_update(lengths, slots, slots, tree, **layer))
    drafts = make_update(lengths, slots, tree=True, **layer)
    assert_verify(drafts)
    assert_commit(drafts, [length - 1 for length in lengths])


def decay(model, lengths, layer):
    """Mild and hard chunks. Many sequences make a dense batch, which takes the fused kernel."""
    arguments = diagonal.make(
        model, lengths, packed=len(set(lengths)) > 1 or len(lengths) < 100, **layer
    )
    diagonal.gate_of(arguments)[:, -1] *= 1000
    arguments = with_spare_tokens(arguments, 3 * ("cu_seqlens" in arguments))
    assert all(x.isfinite().all() for x in diagonal.run(arguments | {"reverse": False}).values())


def mix(lengths, layer):
    """It launches the convolution's and the norm's kernels."""
    case = LayerCase(MIXER, lengths, 1, 2, **layer)
    results = case.run(with_spare_tokens(case.arguments(DEVICE), 3))
    assert all(x.isfinite().all() for x in results.values())


if __name__ == "__main__":
    if "--every-thread" in sys.argv:
        sys.argv.remove("--every-thread")
        arrivals.install()
    for index in map(int, sys.argv[1:] or range(len(LAYERS))):
        backend, layer, batches = LAYERS[index]
        if backend == "hopper" and not HAS_HOPPER:
            continue
        for lengths in batches:
            if backend == "serving":
                serve(lengths, layer)
            elif backend == "mixer":
                mix(lengths, layer)
            elif backend == "pool":
                case = PoolCase(LayerCase(MIXER, lengths, 1, 2)).but(**layer)
                assert all(x.isfinite().all() for x in case.run(case.arguments(DEVICE)).values())
            elif backend in diagonal.MODELS:
                decay(backend, lengths, layer)
            else:
                with use_backend(backend):
                    results = run(with_spare_tokens(make(lengths, **layer), 3))
                assert all(torch.isfinite(x).all() for x in results.values())
            print("ran", backend, layer, f"{len(lengths)} sequences", flush=True)
