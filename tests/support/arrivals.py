"""Makes every thread of a role arrive at its mbarriers, for compute-sanitizer's racecheck.

As they are shipped, the role's threads meet at a barrier and one of them then arrives. That orders
all their stores in PTX's memory model, but racecheck credits only the one. The same waits and
arrives remain after this rewrite, so a missing one would still be reported.
"""

import re

import triton
from triton.backends.nvidia.compiler import CUDABackend

WHOLE = 256  # the count of one role's arrival, which its threads share
_BARRIER = r"bar(?:rier)?\.(?:warp\.sync|sync\s+\d+, (\d+))"
_MBARRIER = (
    r"(@%p\d+) mbarrier\.(init|arrive\.expect_tx|arrive)\.\S+ (?:_, )?(\[[^\]]+\])(?:, (\d+))?;"
)


def by_every_thread(ptx):
    threads = 0

    def rewritten(match):
        nonlocal threads
        in_barrier, predicate, kind, address, count = match.groups()
        arrive = f"mbarrier.arrive.shared::cta.b64 _, {address}"
        if kind == "init":
            return f"{predicate} mbarrier.init.shared::cta.b64 {address}, {int(count) * WHOLE};"
        if kind == "arrive":
            return f"{arrive}, {WHOLE // threads};"
        if kind:
            return f"{match[0]} {predicate} {arrive}, {WHOLE - 1};"
        threads = int(in_barrier or 32)
        return match[0]

    return re.sub(f"{_BARRIER}|{_MBARRIER}", rewritten, ptx)


def install():
    """Only kernels with roles are rewritten. They get a cache of their own."""

    def make_ptx(*arguments, original=CUDABackend.make_ptx):
        ptx = original(*arguments)
        return by_every_thread(ptx) if "setmaxnreg" in ptx else ptx

    CUDABackend.make_ptx = make_ptx
    triton.knobs.cache.dir += "-by-every-thread"
