"""Inputs for `chunk_kda`."""

from support import helpers
from torch.nn.functional import softplus

from fastweight.runtime.settings import BACKEND
from fastweight.testing.accuracy import bound, evaluate_exactly, random_cotangents


def make(lengths=helpers.RAGGED, heads=(1, 2), dims=None, dtype="bf16", seed=0, **options):
    """By default with small heads. The interpreter's time grows with each slice of 16 channels."""
    size = 128 if BACKEND.get() == "hopper" else 64 if helpers.ON_GPU else 32
    dims = dims or (size, size)
    return helpers.make(lengths, heads, dims, dtype, seed, channel_gate=True, **options)


def assert_accurate_where_dA_log_vanishes(arguments, results):
    """For a softplus gate. That signed sum is then judged against the L2 norm of its terms."""
    exact, dtype = evaluate_exactly(arguments, random_cotangents(arguments)), arguments["v"].dtype
    raw = (arguments["g"] + arguments["dt_bias"].view(arguments["g"].shape[2:])).double().cpu()
    terms, total = exact["dg"] * softplus(raw) / raw.sigmoid(), exact.pop("dA_log")
    assert total.norm() < terms.norm() / 4
    assert (results["dA_log"].cpu() - total).norm() <= bound("dA_log", dtype) * terms.norm()
    helpers.assert_within_bounds({name: results[name] for name in exact}, exact, dtype)
