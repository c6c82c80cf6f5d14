"""Compiles the kernels for a GPU that is not here, and prints what each needs as JSON.

    python -m support.offline sm_90 '{"operator": "chunk_gla", "key_dim": 256}' ...

Each argument after the target holds changes to the case of an operator's record, and perhaps
`"backend": "hopper"`, or `"for_servers": "prefill"` or `"updates"`.
The call runs as it would on the GPU, with CPU tensors, and launches nothing.
With `"sizes_only": true`, compiling stops once shared memory is laid out, which takes a quarter of
the time. `"only"` lists the kernels to compile.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from support import driver
from triton._C.libtriton import amd, nvidia

from fastweight import use_backend
from fastweight.compat import sglang
from fastweight.plugins import rules
from fastweight.runtime import backends, compile, plan
from fastweight.runtime.buffer import buffers_in, with_tensors
from fastweight.runtime.miscompiles import dump, miscompiled_in
from fastweight.testing.records import RECORDS


def is_serialised(sass):
    """Whether ptxas waits after every wgmma instruction, as it does short of registers."""
    products = re.findall(r"HGMMA.*", sass)
    return len(products) > 1 and all("gsb0" in product for product in products)


def registers_and_spills(compiled):
    if "amdgcn" in compiled.asm:
        found = dict(
            re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", compiled.asm["amdgcn"])
        )
        return int(found["vgpr_count"]), 4 * int(found["vgpr_spill_count"])
    found = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled.asm["cubin"], "-res-usage")))
    return int(found["REG"]), int(found["STACK"])


def races_with_prefetch(compiled):
    """Whether a loop leaves a wgmma unfinished and also reads a tile into registers.

    Triton 3.6 gives such a tile one buffer too few, and prefetches into it under the product.
    """
    bodies = re.findall(
        r"scf\.for((?:(?!scf\.for).)*?)scf\.yield", compiled.asm["ttgir"], re.DOTALL
    )
    unfinished = [body for body in bodies if re.search(r"dot_wait.*pendings = [1-9]", body)]
    return any(re.search(r"local_load.*memdesc<\d+x\d+x", body) for body in unfinished)


def loses_count(compiled):
    """Whether a role's loop over works carries nothing, so that each work starts at iteration 0.

    Triton 3.6 drops a variable that only bounds the inner loop.
    """
    text = compiled.asm["ttgir"]
    bare = re.findall(r"^( +)scf\.for .*\n((?:\1 .*\n)*)", text, re.MULTILINE)
    return "warp_specialize" in text and any("scf.for" in body for _, body in bare)


def _prefill(a):
    tokens = tuple(a[name] for name in ("q", "k", "v", "g", "beta"))
    gate = a["A_log"], a["dt_bias"], None, False
    pool, slots = a["initial_state"], a["cu_seqlens"][1:].int()
    kept = {"continues": slots > 0, "checkpoints": pool.clone(), "checkpoint_tokens": slots}
    rules.prefill(tokens, gate, a["v"].clone(), pool, slots, a["cu_seqlens"], **kept)


def _keep_updates(a):
    slots, (_, tokens, heads, _) = a["cu_seqlens"][1:].int(), a["v"].shape
    sizes = {"u": a["v"].shape[3:], "k": a["k"].shape[3:], "g": ()}
    sglang.fused_sigmoid_gating_delta_rule_update(
        *(a["A_log"], a["g"], a["dt_bias"], 1.0, 20.0, a["q"], a["k"], a["v"], a["beta"]),
        *(a["initial_state"], slots, None, True, a["cu_seqlens"]),
        disable_state_update=True,
        intermediate_state_indices=slots,
        **{f"{name}_states_buffer": torch.zeros(1, tokens, heads, *x) for name, x in sizes.items()},
    )


_OF_SERVERS = {"prefill": _prefill, "updates": _keep_updates}


def run(fields):
    """Launch the kernels of a case, and return it."""
    fields = {"lengths": (70, 70)} | fields
    if serve := _OF_SERVERS.get(fields.pop("for_servers", None)):
        fields |= {"fused": True, "state_v_first": True}
    record = RECORDS[fields.pop("operator", "chunk_gated_delta_rule")]
    backend = fields.pop("backend", "triton")
    case = record.case.but(**fields | {"lengths": tuple(fields["lengths"])})
    with use_backend(backend):
        (serve or case.run)(case.arguments("cpu"))
    return case


def describe(kernel):
    registers, spills = registers_and_spills(kernel)
    sass = dump(kernel.asm["cubin"], "-sass") if "wgmma" in kernel.asm.get("ptx", "") else ""
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spill_bytes": spills,
        "scratch": getattr(kernel.metadata, "global_scratch_size", 0),
        "serialised": is_serialised(sass),
        "miscompiled": miscompiled_in(sass) if sass else [],
        "loses_count": loses_count(kernel),
        "races": "ttir" in kernel.asm and races_with_prefetch(kernel),  # not in Gluon
    }


class _LaidOut(BaseException):
    pass


def _stop_before_llvm(backend, stages, *_):
    def lay_out(module, metadata, lower=stages["llir"]):
        def stop(passes, *_):
            passes.run(module, "lay out")
            raise _LaidOut(module)

        vendor = amd if backend.target.backend == "hip" else nvidia
        with mock.patch.object(vendor.passes.ttgpuir, "add_to_llvmir", stop):
            lower(module, metadata)

    stages["llir"] = lay_out


def _lay_out(kernel):
    """Its entry, from Triton's own passes up to the lowering to LLVM."""
    try:
        with mock.patch.object(
            triton.knobs.runtime, "add_stages_inspection_hook", _stop_before_llvm
        ):
            return describe(kernel.build())  # it was in the cache
    except _LaidOut as stopped:
        size = stopped.args[0].get_int_attr
        scratch = size("ttg.global_scratch_memory_size") or 0
        return {
            "kernel": kernel.function.__name__,
            "shared": size("ttg.shared"),
            "scratch": scratch,
        }


def _check_choice(kernel, grid, arguments, tensors):
    """In place of a launch. Triton looks at the tensors afresh, and must pick the same kernel.

    A view of an empty tensor has no address to judge by.
    """
    is_empty = any(x.take and not x.numel() for x in buffers_in((*arguments.values(),)))
    if kernel.compiled is not None and not is_empty:
        with mock.patch.object(
            kernel, "_example", {n: with_tensors(x, tensors) for n, x in arguments.items()}
        ):
            assert kernel.build() is kernel.compiled


def main(name, *cases):
    driver.install(name, launches=False)
    if name == "gfx942":  # where Triton would specialise small tensors, which no plan relies on
        triton.knobs.amd.use_buffer_ops = False
    compile.miscompiled_wgmmas = lambda compiled: []  # the report has them
    compile.Kernel.start, backends.checks_values = _check_choice, lambda *_: False
    report, seen = [], set()
    for fields in map(json.loads, cases):
        sizes_only, known = fields.pop("sizes_only", False), set(compile.KERNELS.values())
        only = fields.pop("only", None)

        def wanted(kernels, only=only):
            return [x for x in kernels if only is None or x.function.__name__ in only]

        build = list if sizes_only else lambda kernels: compile.compile_kernels(wanted(kernels))
        with (
            mock.patch.object(plan, "compile_kernels", build),
            mock.patch.object(compile.Kernel, "load"),
        ):
            case = {"case": str(run(fields))}
        for kernel in wanted(x for x in compile.KERNELS.values() if x not in known):
            if kernel.failure:
                raise kernel.failure
            if sizes_only:
                report.append(case | _lay_out(kernel))
            elif kernel.compiled.hash not in seen:
                seen.add(kernel.compiled.hash)
                report.append(case | describe(kernel.compiled))
    print("[\n" + ",\n".join(map(json.dumps, report)) + "\n]")


if __name__ == "__main__":
    main(*sys.argv[1:])
