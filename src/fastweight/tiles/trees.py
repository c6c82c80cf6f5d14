"""Draft trees of up to 64 tokens. A *path* is a token and its ancestors, as bits of an int64."""

import triton
import triton.language as tl

from fastweight.tiles.pools import Indices, load_index


@triton.jit
def parent_of(parents: Indices, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-1 for a root, and in place of anything but an earlier token."""
    parent = load_index(parents, sequence, token)
    return tl.where((parent >= 0) & (parent < token), parent, -1).to(tl.int32)


@triton.jit
def bit_of(token: tl.tensor) -> tl.tensor:
    return tl.cast(1, tl.int64) << tl.cast(token, tl.int64)


@triton.jit
def is_on(path: tl.tensor, token: tl.tensor) -> tl.tensor:
    return path & bit_of(token) != 0


@triton.jit
def path_to(parents: Indices, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    path = tl.cast(0, tl.int64)
    while token >= 0:
        path |= bit_of(token)
        token = parent_of(parents, sequence, token)
    return path


@triton.jit
def ancestry(parents: Indices | None, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where column j is on the path to row i. No parents mean a chain."""
    token = tl.arange(0, SIZE)
    if parents is None:
        related = token[:, None] >= token[None, :]
    else:
        parent = parent_of(parents, sequence, token)
        paths, leap = bit_of(token), tl.where(parent < 0, token, parent)
        for doubling in tl.static_range(6):
            if 1 << doubling < SIZE:
                paths |= tl.gather(paths, leap, 0)
                leap = tl.gather(leap, leap, 0)
        related = is_on(paths[:, None], token[None, :])
    return related


@triton.jit
def paths_of(parents: Indices | None, sequence: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The path to each token, for uses in several layouts. `ancestry` would gather for each."""
    token = tl.arange(0, SIZE)
    paths = bit_of(token)
    if parents is None:
        paths |= paths - 1
    else:
        token = parent_of(parents, sequence, token)
        while tl.max(token) >= 0:
            paths |= tl.where(token >= 0, bit_of(tl.maximum(token, 0)), 0)
            token = parent_of(parents, sequence, token)
    return paths
