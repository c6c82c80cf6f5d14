"""What the roles of a scan share: rings of buffers in shared memory, and their milestones.

A step is a chunk, counted in the order in which the scan visits them.
"""

from typing import NamedTuple, TypeAlias

from fastweight.tiles.hopper.milestones import new_milestone, slot_of
from fastweight.tiles.hopper.names import gl, jit
from fastweight.tiles.hopper.products import WIDE, shared_tiles
from fastweight.tiles.hopper.vectors import VECTOR, load_columns

Shared: TypeAlias = gl.shared_memory_descriptor

# A step's weights: rows of one fp32 number per token. The norms of q and k, and the scale, are
# folded in.
GATE = gl.constexpr(0)  # the running sum G, in base 2
SINCE_ANCHOR = gl.constexpr(1)  # the decay since the token's anchor: the first of its block of 16
KEY_FACTOR = gl.constexpr(2)  # the norm factor alone
QUERY_FACTOR = gl.constexpr(3)
CARRY = gl.constexpr(4)  # exp(G_last), in every entry
# These are kept in the order of `store_columns`.
READ_KEY = gl.constexpr(5)  # exp(G)
READ_QUERY = gl.constexpr(6)
WRITE = gl.constexpr(7)  # beta exp(G_last - G)
WRITTEN_AT = gl.constexpr(8)  # G
WRITER = gl.constexpr(9)  # beta
# One row for each block but the last. Entry `16 i + j` is the reach of its token j at the anchor of
# a later block i, or 0.
TO_ANCHORS = gl.constexpr(10)
_WEIGHTS = gl.constexpr(13)


class Tiles(NamedTuple):
    queries: Shared
    keys: Shared
    scores: Shared
    inverses: Shared
    freight: Shared  # the values of a step and carrier, which its results replace
    states: Shared  # on their way out, one per carrier


class Progress(NamedTuple):
    loaded: Shared  # q, k and the weights are there
    solved: Shared  # and the scores and the inverse are there
    landed: Shared  # the values are there
    begun: Shared  # the last step's tiles are spent, and its results and this step's state await
    sent: Shared  # those have left


class Pipeline(NamedTuple):
    tiles: Tiles
    weights: Shared
    progress: Progress
    steps: gl.tensor


@jit
def _new_tiles(dtype: gl.constexpr, QUERIES: gl.constexpr, C: gl.constexpr) -> Tiles:
    """The keys stand in for rings that are never used."""
    keys = shared_tiles(dtype, C.stages, 64, 128)
    queries, scores, states = keys, keys, keys
    if QUERIES:
        queries = shared_tiles(dtype, C.stages, 64, 128)
        scores = shared_tiles(dtype, C.solutions, 64, 64)
    if C.sends_states:
        states = shared_tiles(dtype, C.carriers, 64, 128)
    freight = shared_tiles(dtype, C.value_stages * C.carriers, 64, 64)
    inverses = shared_tiles(gl.float16, C.solutions, 64, 64)
    return Tiles(queries, keys, scores, inverses, freight, states)


@jit
def _new_progress(QUERIES: gl.constexpr, C: gl.constexpr) -> Progress:
    loaded = new_milestone(C.stages, 3 if QUERIES else 2)
    solved, landed = new_milestone(C.solutions, 1), new_milestone(C.value_stages, 1)
    return Progress(loaded, solved, landed, new_milestone(4, C.carriers), new_milestone(2, 1))


@jit
def new_pipeline(
    dtype: gl.constexpr, steps: gl.tensor, QUERIES: gl.constexpr, C: gl.constexpr
) -> Pipeline:
    weights = gl.allocate_shared_memory(gl.float32, [C.stages * _WEIGHTS, 64], VECTOR)
    return Pipeline(_new_tiles(dtype, QUERIES, C), weights, _new_progress(QUERIES, C), steps)


@jit
def weight(weights, step: gl.tensor, ROW: gl.constexpr):
    stage = gl.cast(step, gl.uint32) % (weights.shape[0] // _WEIGHTS)
    return weights.index(stage.to(gl.int32) * _WEIGHTS + ROW)


@jit
def by_row(weights, step: gl.tensor, ROW: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return weight(weights, step, ROW).load(gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def first_weight(weights, step: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    """As a row factor of a state. Every thread reads the same address, which takes no register."""
    return weight(weights, step, ROW).slice(0, 1).load(gl.SliceLayout(1, WIDE))[:, None]


@jit
def by_column(weights, step: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return load_columns(weight(weights, step, ROW))[None, :]


@jit
def chunk_at(step: gl.tensor, steps: gl.tensor, REVERSE: gl.constexpr) -> gl.tensor:
    return steps - 1 - step if REVERSE else step


@jit
def value_tile(tiles: Tiles, step: gl.tensor, CARRIER: gl.constexpr, C: gl.constexpr):
    return slot_of(tiles.freight, step * C.carriers + CARRIER)
