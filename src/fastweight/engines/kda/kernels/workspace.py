"""The buffers that KDA's kernels hand to each other, laid out as in `tiles.workspaces`.

A chunk's *pairs* are one square for both readers. Below the diagonal, `[i, j]` is what key i reads
of token j. On and above it, `[j, i]` is what query i reads of token j.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import Vectors, open_vectors
from fastweight.tiles.sequences import Span

# A chunk's vectors.
QUERY_NORM = tl.constexpr(0)  # with the scale
KEY_NORM = tl.constexpr(1)
BETA = tl.constexpr(2)
BETA_SLOPE = tl.constexpr(3)  # its derivative by the stored value
D_OWN = tl.constexpr(4)  # the gradient of the diagonal of the pairs
D_LOG_BETA = tl.constexpr(5)
FEEDS_TOKENS = tl.constexpr(6)  # the part of beta's gradient that goes through the pairs
FEEDS_STATE = tl.constexpr(7)  # and through the outgoing state: one for each slice of channels


class Work(NamedTuple):
    span: Span
    head: tl.tensor  # a value head
    row: tl.tensor  # in a workspace
    column: tl.tensor  # the first key channel


@triton.jit
def vectors_of(buffer, row: tl.tensor, span: Span, C: tl.constexpr) -> Vectors:
    return open_vectors(buffer, row, span.length, FEEDS_STATE + C.slices, C)


@triton.jit
def parameter_shares(shares, EACH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """This program's in `[places, value heads, 2, K]`, if a head and place have `EACH` programs.

    It adds up its laps' shares for `A_log` and `dt_bias` there. No other program does.
    """
    return shares + (tl.program_id(0) // EACH).to(tl.int64) * (2 * C.key_dim)


@triton.jit
def is_keys_pair(C: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, C.chunk)
    return token[:, None] > token[None, :]


@triton.jit
def pair_norms(query_norm: tl.tensor, key_norm: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return key_norm[:, None] * tl.where(is_keys_pair(C), key_norm[None, :], query_norm[None, :])


@triton.jit
def pair_betas(beta: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """That of each pair's writer."""
    return tl.where(is_keys_pair(C), beta[None, :], beta[:, None])
