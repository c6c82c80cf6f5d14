"""Facts about a GPU that kernel configurations depend on."""

import functools
import os
from typing import NamedTuple

import torch

from fastweight.runtime.unstable import shared_memory_limit

_SPARE_BYTES = 4096  # of shared memory, for barriers, vectors and reductions


class Target(NamedTuple):
    """What a kernel is compiled for."""

    vendor: str  # "cuda" or "hip"
    arch: int | str  # a compute capability such as 90, or a name such as "gfx942"
    shared_memory: int  # bytes that one program may use


TARGETS = {
    "sm_80": Target("cuda", 80, 166_912),
    "sm_89": Target("cuda", 89, 101_376),
    "sm_90": Target("cuda", 90, 232_448),
    "sm_100": Target("cuda", 100, 232_448),
    "sm_120": Target("cuda", 120, 101_376),
    "gfx942": Target("hip", "gfx942", 65_536),
}


def pipeline_stages(target: Target, stage_bytes: int, resident_bytes: int) -> int:
    """How many iterations' tiles fit in shared memory. More than three gain nothing."""
    return max(1, min(3, (target.shared_memory - resident_bytes - _SPARE_BYTES) // stage_bytes))


def triton_release() -> tuple[int, ...]:
    """The major and minor number of the installed one."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def interpreting() -> bool:
    """Whether Triton's interpreter stands in for a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def target_of(device: torch.device) -> Target:
    """The target for tensors on `device`. The interpreter runs what an H100 would."""
    if device.type != "cuda":
        return TARGETS["sm_90"]
    facts, shared_memory = torch.cuda.get_device_properties(device), shared_memory_limit(device)
    if torch.version.hip is not None:
        return Target("hip", facts.gcnArchName.partition(":")[0], shared_memory)
    return Target("cuda", 10 * facts.major + facts.minor, shared_memory)


@functools.cache
def multiprocessors_of(device: torch.device) -> int:
    """How many programs of a kernel that fills its multiprocessor run at once."""
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
