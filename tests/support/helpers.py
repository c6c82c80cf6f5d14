"""Inputs, and the comparison with the fp64 token loop, that the tests share."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

from fastweight import chunk_gated_delta_rule, chunk_kda, use_backend
from fastweight.testing.accuracy import (
    bound,
    evaluate,
    evaluate_exactly,
    random_cotangents,
    relative_errors,
)
from fastweight.testing.delta import DeltaCase

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_HOPPER = HAS_TRITON and (not ON_GPU or torch.cuda.get_device_capability() == (9, 0))
FAST_BACKENDS = ["torch", "triton"] if ON_GPU and HAS_TRITON else ["torch"]  # not the interpreter
RAGGED = (0, 64, 0, 6, 67)
TOKENWISE = {"o", *(d + x for d in ("", "d") for x in (*"qrkvsgwxzab", "beta", "gate", "qkv"))}


def make(lengths=RAGGED, heads=(1, 2), dims=None, dtype="bf16", seed=0, **options):
    """Arguments for a call. Most tests share the default heads and sizes, and so their kernels."""
    dims = dims or ((32, 32) if dtype in ("fp32", "fp64") else (128, 128))
    return DeltaCase(tuple(lengths), *heads, *dims, dtype, **options).arguments(DEVICE, seed)


def zeros(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def offsets(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def with_spare_tokens(tensors, count):
    """With so many more tokens, which are NaN."""

    def longer(x):
        return torch.cat([x, x.new_full((x.shape[0], count, *x.shape[2:]), torch.nan)], 1)

    tokenwise = {name for name, x in tensors.items() if name in TOKENWISE and x is not None}
    return tensors | {name: longer(tensors[name]) for name in tokenwise if count}


def part_of(tensors, lengths, n):
    """The tokens and states of sequence n, among a packed batch's arguments or results."""
    tokens = slice(sum(lengths[:n]), sum(lengths[: n + 1]))
    present = {name: x for name, x in tensors.items() if torch.is_tensor(x)}
    states = {name: x[n, None] for name, x in present.items() if name.endswith("state")}
    return states | {name: x[:, tokens] for name, x in present.items() if name in TOKENWISE}


def small_dims(backend):
    """The quickest head sizes that a back end serves."""
    return (128, 128) if backend == "hopper" else (64, 64)


def chunked_rule(**arguments):
    return (chunk_kda if arguments["g"].ndim == 4 else chunk_gated_delta_rule)(**arguments)


def run(arguments, operator=chunked_rule, cotangents=None):
    """Outputs and gradients."""
    return evaluate(operator, arguments, cotangents or random_cotangents(arguments))


def assert_within_bounds(results, exact, dtype, slack=1):
    errors = relative_errors(results, exact)
    assert errors.keys() == exact.keys()
    beyond = {name: error for name, error in errors.items() if error > slack * bound(name, dtype)}
    assert not beyond, errors


def assert_accurate(arguments, cotangents=None, slack=1, reference_device="cpu"):
    """Hold outputs and gradients to the token loop, and return them."""
    cotangents = cotangents or random_cotangents(arguments)
    results = evaluate(chunked_rule, arguments, cotangents)
    exact = evaluate_exactly(arguments, cotangents, device=reference_device)
    assert_within_bounds(results, exact, arguments["v"].dtype, slack)
    return results


def assert_close_to_fp64_chunks(arguments, results):
    """For sizes beyond the token loop, which other tests hold these chunks to at 1e-10."""
    with use_backend("torch"):
        cotangents = random_cotangents(arguments)
        exact = evaluate_exactly(arguments, cotangents, chunked_rule, DEVICE)
    assert_within_bounds(results, exact, arguments["v"].dtype)


def assert_identical(results, expected):
    assert results.keys() == expected.keys()
    assert not [name for name, x in results.items() if not torch.equal(x, expected[name])]


def python(*arguments, status=0, **environment):
    """Run Python in a process of its own, outside the interpreter's mode."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(
        [str(ROOT / "src"), str(ROOT / "tests"), inherited.get("PYTHONPATH", "")]
    )
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"PYTHONPATH": path} | environment,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
