"""Context parallelism: the chunked operators on sequences that are cut in time across ranks.

Each takes the arguments of its namesake in `fastweight`, and two more:

    group: a process group or a one-dimensional `DeviceMesh`. All ranks by default.
    lengths: how many tokens each rank holds. A packed batch needs it unless all hold as many.

Each rank passes its own run of tokens, in rank order, and gets the outputs for those. Everything
else describes the whole batch and is the same on all ranks: `cu_seqlens`, the states and the
parameters. Gradients are those of the sum of all ranks' losses. For the initial state and the
parameters a rank gets its share, and the shares add up to the whole.
"""

from fastweight.distributed.operators import (
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_gsa,
    chunk_kda,
    chunk_rwkv6,
)

__all__ = ["chunk_gated_delta_rule", "chunk_gla", "chunk_gsa", "chunk_kda", "chunk_rwkv6"]
