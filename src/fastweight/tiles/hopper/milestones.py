"""How the roles of a kernel tell each other of their progress.

A milestone is something that happens once per step, such as "its tiles have landed". It is a ring
of barriers, so it may run ahead of a role that waits for it by no more than the ring's size.
"""

from fastweight.tiles.hopper.names import fence_async_shared, gl, jit, mbarrier, role_barrier


@jit
def new_milestone(SIZE: gl.constexpr, REPORTS: gl.constexpr):
    """A step is reached after `REPORTS` calls of `report` or `report_copies`."""
    ring = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(ring.index(index), REPORTS)
    return ring


@jit
def slot_of(ring, step: gl.tensor):
    """The step's place in any ring of buffers."""
    return ring.index((gl.cast(step, gl.uint32) % ring.shape[0]).to(gl.int32))


@jit
def wait_for(milestone, step: gl.tensor) -> None:
    """Steps from minus the ring's size on count as reached."""
    SIZE: gl.constexpr = milestone.shape[0]
    shifted = gl.cast(step + SIZE, gl.uint32)
    mbarrier.wait(slot_of(milestone, shifted), ((shifted // SIZE & 1) ^ 1).to(gl.int32))


@jit
def report(milestone, step: gl.tensor) -> None:
    """All of the role's warps have done their part."""
    role_barrier()
    mbarrier.arrive(slot_of(milestone, step))


@jit
def report_operands(milestone, step: gl.tensor) -> None:
    """`report`, where the role wrote tiles that products will read."""
    fence_async_shared()
    report(milestone, step)


@jit
def report_copies(milestone, step: gl.tensor, BYTES: gl.constexpr):
    """A report that counts once so many bytes have landed. The copies take what it returns."""
    barrier = slot_of(milestone, step)
    mbarrier.expect(barrier, BYTES)
    return barrier
