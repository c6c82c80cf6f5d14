"""Inputs for `chunk_kda`."""

from support import helpers


def make(lengths=helpers.RAGGED, heads=(1, 2), dims=(64, 64), dtype="bf16", seed=0, **options):
    return helpers.make(lengths, heads, dims, dtype, seed, channel_gate=True, **options)
