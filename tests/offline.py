"""Compiles the kernels for a GPU that is not here, and prints what each needs as JSON.

    python tests/offline.py sm_90 '{"key_dim": 256, "dtype": "fp16"}' ...

Each argument after the target holds fields of a benchmark case, and perhaps `"backend": "hopper"`,
a serving `"task"` or a diagonal `"model"`. The back end runs as it would on the GPU, with CPU
tensors, and only its launches are replaced. With `"sizes_only": true`, compiling stops once
shared memory is laid out, which takes a quarter of the time.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton._C.libtriton import amd, nvidia
from triton.backends.compiler import GPUTarget

from fastweight.bench.accuracy import differentiable, evaluate, random_cotangents
from fastweight.bench.cases import Case
from fastweight.bench.diagonal import DiagonalCase
from fastweight.bench.serving import ServingCase, serve
from fastweight.engines.delta import triton_backend, triton_plan
from fastweight.engines.delta.hopper import backend as hopper_backend
from fastweight.engines.delta.problem import Problem
from fastweight.engines.diagonal import call as diagonal_call
from fastweight.engines.diagonal import operator as diagonal_operator
from fastweight.engines.step import operator as step_operator
from fastweight.engines.step import plan as step_plan
from fastweight.runtime import launch, rehearsal
from fastweight.runtime.device import TARGETS
from fastweight.runtime.miscompiles import dump, miscompiled_products


class Driver:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, target):
        self.target = GPUTarget(target.vendor, target.arch, 64 if target.vendor == "hip" else 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def is_serialised(sass):
    """Whether ptxas waits after every Hopper product instruction, as it does short of registers."""
    products = re.findall(r"HGMMA.*", sass)
    return len(products) > 1 and all("gsb0" in product for product in products)


def registers_and_spills(compiled):
    if "amdgcn" in compiled.asm:
        found = dict(
            re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", compiled.asm["amdgcn"])
        )
        return int(found["vgpr_count"]), 4 * int(found["vgpr_spill_count"])
    found = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled, "-res-usage")))
    return int(found["REG"]), int(found["STACK"])


def races_with_prefetch(compiled):
    """Whether a loop leaves a Hopper product unfinished and also reads a tile into registers.

    Triton 3.6 gives such a tile one buffer too few, and prefetches into it under the product.
    """
    bodies = re.findall(
        r"scf\.for((?:(?!scf\.for).)*?)scf\.yield", compiled.asm["ttgir"], re.DOTALL
    )
    unfinished = [body for body in bodies if re.search(r"dot_wait.*pendings = [1-9]", body)]
    return any(re.search(r"local_load.*memdesc<\d+x\d+x", body) for body in unfinished)


def train(backend, case):
    arguments = case.arguments("cpu")
    problem = Problem(
        **differentiable(arguments),
        cu_seqlens=arguments.get("cu_seqlens"),
        normalize=case.fused,
        beta_ceiling=1 if case.fused else None,
        state_v_first=case.state_v_first,
    )
    backend.forward(problem, True)
    backend.backward(problem, *random_cotangents(arguments).values())


def run(fields):
    """Launch the kernels of a case, and return it."""
    fields = {"lengths": (70, 70)} | fields
    backend, task = fields.pop("backend", None), fields.pop("task", None)
    if "model" in fields:
        case = DiagonalCase(**{"heads": 2, "key_dim": 64, "value_dim": 64} | fields)
        arguments = case.arguments("cpu")
        evaluate(case.operator, arguments, random_cotangents(arguments))
        return case
    case = Case(**{"key_heads": 1, "value_heads": 2} | fields)
    if task:
        serve(task, ServingCase(task, case, len(case.lengths)).arguments("cpu"))
    else:
        train(hopper_backend if backend == "hopper" else triton_backend, case)
    return case


def describe(kernel):
    registers, spills = registers_and_spills(kernel)
    sass = dump(kernel, "-sass") if "wgmma" in kernel.asm.get("ptx", "") else ""
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spill_bytes": spills,
        "scratch": getattr(kernel.metadata, "global_scratch_size", 0),
        "serialised": is_serialised(sass),
        "miscompiled": miscompiled_products(sass) if sass else [],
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


def sizes_of(fields):
    """An entry for each kernel of a case, from Triton's own passes up to the lowering to LLVM."""
    entries = {}

    def lay_out_all(builds):
        for kernel, variant, arguments in builds:
            key = kernel.__name__, variant, rehearsal._specialisation(tuple(arguments))
            try:
                if key not in entries:
                    entries[key] = describe(launch._build(kernel, variant, arguments))  # cached
            except _LaidOut as stopped:
                size = stopped.args[0].get_int_attr
                scratch = size("ttg.global_scratch_memory_size") or 0
                entries[key] = {"kernel": key[0], "shared": size("ttg.shared"), "scratch": scratch}
        return []

    with (
        mock.patch.object(launch, "compile_kernels", lay_out_all),
        mock.patch.object(
            launch.Launcher, "__call__", lambda self, _, x, *__: lay_out_all(self.builds(x))
        ),
        mock.patch.object(triton.knobs.runtime, "add_stages_inspection_hook", _stop_before_llvm),
    ):
        case = {"case": str(run(fields))}
    return [case | entry for entry in entries.values()]


def main(name, *cases):
    target, used = TARGETS[name], {}
    triton.runtime.driver.set_active(Driver(target))
    for plan in triton_plan, step_plan, diagonal_call:
        plan.target_of, plan.multiprocessors_of = lambda device: target, lambda device: 132
    step_operator.choose_backend = diagonal_operator.backend_for = lambda *_: "triton"
    launcher_call, compile_kernels = launch.Launcher.__call__, launch.compile_kernels

    def recorded(builds):
        kernels = compile_kernels(builds)
        used.update({kernel.hash: kernel for kernel in kernels})
        return kernels

    def checked_call(launcher, grid, arguments, variant=0):
        launcher_call(launcher, (0, 0), arguments)
        # Triton looks at the arguments afresh, and must pick the kernels that the launcher kept.
        for kept, one in zip(launcher._compiled, launcher.variants, strict=True):
            assert launch.compile_kernels([(launcher.kernel, one, arguments)])[0] is kept

    launch.Launcher.__call__, launch.compile_kernels = checked_call, recorded
    launch.refuse_miscompiled = lambda kernels: None  # the report has them
    report = []
    for fields in map(json.loads, cases):
        if fields.pop("sizes_only", False):
            report += sizes_of(fields)
            continue
        known = set(used)
        case = {"case": str(run(fields))}
        report += [case | describe(kernel) for key, kernel in used.items() if key not in known]
    print("[\n" + ",\n".join(map(json.dumps, report)) + "\n]")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
