"""Inputs and comparisons that the tests of GLA, RWKV-6 and Gated Slot Attention share."""

import pytest
from support.helpers import DEVICE, assert_within_bounds

import fastweight
from fastweight.testing.accuracy import evaluate, evaluate_exactly, random_cotangents
from fastweight.testing.diagonal import DiagonalCase

MODELS = "rwkv6", "gsa", "gla"
RAGGED = (0, 64, 0, 6, 67)
each_model = pytest.mark.parametrize("model", MODELS)


def make(model, lengths=RAGGED, dims=(64, 64), dtype="bf16", seed=0, **fields):
    """Arguments for a call. Most tests share two query heads of 64, and so their kernels."""
    heads = {"heads": 1, "group": 2} if model == "gsa" else {"heads": 2}
    fields = {"key_dim": dims[0], "value_dim": dims[1], "packed": True} | heads | fields
    return DiagonalCase(model, tuple(lengths), dtype=dtype, **fields).arguments(DEVICE, seed)


def model_of(arguments):
    return "rwkv6" if "u" in arguments else "gsa" if "s" in arguments else "gla"


def gate_of(arguments):
    return arguments["w" if "u" in arguments else "g"]


def tokens_of(arguments):
    return {n: arguments[n] for n in "qrkvsgw" if arguments.get(n) is not None}


def without_states(arguments):
    kept = {name: x for name, x in arguments.items() if not name.endswith("state")}
    return kept | {"output_final_state": False}


def operator_for(arguments):
    """A call that names `reverse`, true or false, goes to the recurrent form."""
    form = "fused_recurrent_" if "reverse" in arguments else "chunk_"
    return getattr(fastweight, form + model_of(arguments))


def run(arguments, operator=None, cotangents=None):
    """Outputs and gradients."""
    cotangents = cotangents or random_cotangents(arguments)
    return evaluate(operator or operator_for(arguments), arguments, cotangents)


def exact_results(arguments, cotangents=None, device="cpu"):
    loop = getattr(fastweight.reference, model_of(arguments))
    plain = {name: x for name, x in arguments.items() if name != "checkpoint_level"}
    return evaluate_exactly(plain, cotangents or random_cotangents(arguments), loop, device)


def assert_accurate(arguments, cotangents=None, reference_device="cpu"):
    """Hold outputs and gradients to the token loop, and return them."""
    results = run(arguments, cotangents=cotangents)
    exact = exact_results(arguments, cotangents, reference_device)
    assert_within_bounds(results, exact, arguments["v"].dtype)
    return results


def assert_close_to_fp64_chunks(arguments, results):
    """For sizes beyond the token loop, which other tests hold these chunks to at 1e-10."""
    with fastweight.use_backend("torch"):
        cotangents = random_cotangents(arguments)
        exact = evaluate_exactly(arguments, cotangents, operator_for(arguments), DEVICE)
    assert_within_bounds(results, exact, arguments["v"].dtype)
