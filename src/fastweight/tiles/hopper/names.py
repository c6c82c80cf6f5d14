"""Gluon under the names that the kernels use. It is experimental, and releases rename its parts."""

from typing import Any

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fastweight.runtime import unstable

__all__ = [
    "async_copy",
    "async_load",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "role_barrier",
    "tma",
    "tma_add",
    "tma_load",
    "tma_store",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]


def _either(module: Any, name: str, name_in_3_6: str) -> Any:
    return getattr(module, name if hasattr(module, name) else name_in_3_6)


role_barrier = _either(gl, "barrier", "thread_barrier")  # among the warps of one role
async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")  # cp.async
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
tma_add = getattr(tma, "async_atomic_add", None) or unstable.tma_add_of_3_6(tma)
