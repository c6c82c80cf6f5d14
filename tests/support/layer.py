"""Inputs for the convolution, the gated norm and the mixer, and the comparison with their loops."""

from support.helpers import DEVICE, assert_within_bounds

from fastweight.testing.layer import LayerCase


def case_of(function, lengths=(0, 5, 1, 2), heads=(1, 2), dims=(32, 16), dtype="fp32", **fields):
    return LayerCase(function, tuple(lengths), *heads, *dims, dtype, **fields)


def make(*case, **fields):
    return case_of(*case, **fields).arguments(DEVICE)


def assert_accurate(case, arguments=None, **changes):
    """Hold results and gradients to the token loop, and return them."""
    arguments = (arguments or case.arguments(DEVICE)) | changes
    results = case.run(arguments)
    assert_within_bounds(results, case.exact(arguments), results["o"].dtype, case.slack)
    return results
