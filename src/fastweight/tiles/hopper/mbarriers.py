"""Rings of mbarriers, by which the roles of a kernel signal an event of each iteration `i`.

A role may run ahead of one that waits for it by no more than the ring's size.
"""

from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, mbarrier, role_barrier


@jit
def new_ring(SIZE: gl.constexpr, ARRIVALS: gl.constexpr):
    """A phase completes after `ARRIVALS` calls of `arrive` or `expect_bytes`."""
    ring = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(ring.index(index), ARRIVALS)
    return ring


@jit
def stage_of(ring, i: gl.tensor):
    """Iteration i's stage in any ring of buffers."""
    return ring.index((gl.cast(i, gl.uint32) % ring.shape[0]).to(gl.int32))


@jit
def wait(ring, i: gl.tensor) -> None:
    """Iterations before the first, as many as the ring has stages, count as complete."""
    SIZE: gl.constexpr = ring.shape[0]
    shifted = gl.cast(i + SIZE, gl.uint32)
    mbarrier.wait(stage_of(ring, shifted), ((shifted // SIZE & 1) ^ 1).to(gl.int32))


@jit
def arrive(ring, i: gl.tensor) -> None:
    """Once, when all of the role's warps have done their part."""
    role_barrier()
    mbarrier.arrive(stage_of(ring, i))


@jit
def fence_and_arrive(ring, i: gl.tensor) -> None:
    """`arrive`, where the role wrote tiles that wgmmas will read."""
    fence_async_shared()
    arrive(ring, i)


@jit
def expect_bytes(ring, i: gl.tensor, BYTES: gl.constexpr):
    """Arrive, and hold the phase until TMA has loaded so many bytes. It returns their mbarrier."""
    barrier = stage_of(ring, i)
    mbarrier.expect(barrier, BYTES)
    return barrier
