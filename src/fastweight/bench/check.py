"""Holds the kernels that this machine would use to the fp64 token loop."""

import time
from collections.abc import Sequence

import torch

from fastweight import chunk_gated_delta_rule
from fastweight.bench.accuracy import (
    bound,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
)
from fastweight.bench.cases import DTYPES, Case
from fastweight.engines.delta.operator import backend_for

RAGGED = (0, 70, 1, 0, 131)
_REPEATS = 10


def default_cases(device: torch.device) -> list[Case]:
    """Each dtype, tile width and way of loading, and on a GPU the split and the wide scan."""
    cases = [
        Case(RAGGED, 1, 2),
        Case(RAGGED, 1, 2, fused=True, state_v_first=True),
        Case(RAGGED, 1, 2, 64, 64, "fp16", fused=True, state_v_first=True),
        Case(RAGGED, 1, 3, 100, 48, fused=True),
        Case(RAGGED, 1, 1, 256, 512),
        Case((67, 67), 1, 2, dtype="fp32", packed=False),
    ]
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        cases[1:1] = [Case((2500,), 1, 2), Case((1,) * processors + (200,), 1, 2)]
    return cases


def _verdict(case: Case, device: torch.device) -> tuple[bool, str]:
    arguments = case.arguments(device)
    cotangents = random_cotangents(arguments)
    backend = backend_for(arguments["q"], arguments["v"], case.fused)
    results = evaluate(chunk_gated_delta_rule, arguments, cotangents)
    errors = relative_errors(results, evaluate_exactly(arguments, cotangents))
    dtype = DTYPES[case.dtype]
    worst = max(errors, key=lambda name: errors[name] / bound(name, dtype))
    summary = (
        f"{backend}, worst error {errors[worst]:.1e} in {worst}, bound {bound(worst, dtype):.1e}"
    )
    if errors[worst] > bound(worst, dtype):
        return False, summary
    for _ in range(_REPEATS if device.type == "cuda" else 1):  # a race shows as a changing result
        again = evaluate(chunk_gated_delta_rule, arguments, cotangents)
        if changed := [name for name, x in results.items() if not torch.equal(x, again[name])]:
            return False, f"{backend}, {', '.join(changed)} changed between runs"
    return True, summary


def check(cases: Sequence[Case], device: torch.device) -> bool:
    """Print a line per case, and return whether all passed."""
    failures = 0
    for count, case in enumerate(cases, 1):
        print(f"[{count}/{len(cases)}] {case}: ", end="", flush=True)
        start = time.monotonic()
        try:
            passed, summary = _verdict(case, device)
        except Exception as error:
            passed, summary = False, f"{type(error).__name__}: {error}"
        failures += not passed
        print(f"{'ok' if passed else 'FAILED'} ({summary}; {time.monotonic() - start:.0f} s)")
    if failures:
        print(f"{failures} of {len(cases)} failed. FASTWEIGHT_BACKEND=torch avoids the kernels.")
    else:
        print(f"All {len(cases)} agree with the fp64 token loop, gradients included.")
    return not failures
