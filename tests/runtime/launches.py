"""Runs calls down to the stand-in driver by the direct launch and by Triton's public one.

It prints the names of the kernels. It fails unless the driver gets the same from both.
"""

import functools

import torch
from support import driver

import fastweight
from fastweight.compat import sglang
from fastweight.runtime import backends, compile, plan, unstable
from fastweight.testing.accuracy import with_paired_states
from fastweight.testing.records import RECORDS

library = driver.install()
backends.checks_values = lambda *_: False
allocated = []


def allocate(sizes, strides, dtype):
    allocated.append(torch.empty_strided(sizes, strides, dtype=dtype))
    return allocated[-1]


def launches_of(call):
    """With each pointer into a new tensor as that tensor's number, and an offset."""
    library.launches.clear()
    allocated.clear()
    call()
    spans = [(x.data_ptr(), x.nbytes) for x in allocated if x.nbytes]

    def located(pointer):
        inside = [
            (n, pointer - at) for n, (at, size) in enumerate(spans) if 0 <= pointer - at < size
        ]
        return inside[0] if inside else pointer

    return [x._replace(pointers=[*map(located, x.pointers)]) for x in library.launches]


def calls():
    """With views of a projection, with TMA descriptors and cuts, and with two passes."""
    a = RECORDS["fused_recurrent_gated_delta_rule_update"].case
    a = a.but(lengths=(1, 1), packed=False, fused=True, state_v_first=True).arguments("cpu")
    yield functools.partial(
        sglang.fused_recurrent_gated_delta_rule_packed_decode,
        mixed_qkv=torch.cat([a[name].flatten(1) for name in "qkv"], 1),
        a=a["g"][:, 0],
        b=a["beta"][:, 0],
        A_log=a["A_log"],
        dt_bias=a["dt_bias"],
        scale=0.25,
        initial_state=a["initial_state_source"],
        out=torch.empty_like(a["v"]),
        ssm_state_indices=a["initial_state_indices"],
    )
    hopper = RECORDS["chunk_gated_delta_rule"].case.but(
        lengths=(4096,), fused=True, state_v_first=True
    )
    yield functools.partial(fastweight.chunk_gated_delta_rule, **hopper.arguments("cpu"))
    slots = RECORDS["fused_recurrent_gsa"].case.but(key_dim=64, value_dim=64)
    yield functools.partial(slots.operator, **with_paired_states(slots.arguments("cpu")))


def main():
    unstable.allocator = lambda device: allocate
    library.listen()
    every = list(calls())
    direct = [launches_of(call) for call in every]
    used = [kernel for kernel in compile.KERNELS.values() if kernel._is_loaded]
    assert all(kernel._launch for kernel in used), "a kernel has no direct launch"

    compile.KERNELS.clear()
    plan.forget_plans()
    unstable.direct_launcher = lambda *_: None
    assert [launches_of(call) for call in every] == direct
    assert {launch.stream for launches in direct for launch in launches} == {driver.STREAM}
    print(*(launch.kernel for launches in direct for launch in launches))


if __name__ == "__main__":
    main()
