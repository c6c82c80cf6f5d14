"""Inputs for `chunk_kda`, and the comparison with the fp64 token loop."""

import functools

from support import helpers

from fastweight import chunk_kda

run = functools.partial(helpers.run, operator=chunk_kda)
assert_accurate = functools.partial(helpers.assert_accurate, operator=chunk_kda)


def make(lengths=helpers.RAGGED, heads=(1, 2), dims=(64, 64), dtype="bf16", seed=0, **options):
    return helpers.make(lengths, heads, dims, dtype, seed, channel_gate=True, **options)
