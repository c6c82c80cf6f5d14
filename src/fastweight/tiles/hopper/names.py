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


if hasattr(tma, "async_atomic_add"):
    tma_add = tma.async_atomic_add
else:  # Triton 3.6 compiles the instruction, but has no function for it
    from triton._C.libtriton import ir

    @tma.builtin
    def tma_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
        place = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, place, tile.handle)
