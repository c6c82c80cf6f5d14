"""The buffers that the kernels hand to each other, laid out as `[value heads, entries, ...]`."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.sequences import Sequences, workspace_index
from fastweight.tiles.windows import Window, open_window

# A buffer of vectors holds some rows for each chunk, of one fp32 number per token.

# Weights, for the scans. The norms of q and k, and the scale, are folded in.
READ_KEY = tl.constexpr(0)  # exp(G): how much of the incoming state a key reads
READ_QUERY = tl.constexpr(1)  # the same for a query
WRITE = tl.constexpr(2)  # beta exp(G_last - G): how much of an error reaches the outgoing state
CARRY = tl.constexpr(3)  # exp(G_last), for every token
WEIGHTS = tl.constexpr(4)

# Factors: what the weights are made of, kept for the gradients.
GATE_COARSE = tl.constexpr(0)
BETA = tl.constexpr(1)
KEY_NORM = tl.constexpr(2)
QUERY_NORM = tl.constexpr(3)
GATE_FINE = tl.constexpr(4)
FACTORS = tl.constexpr(5)

# Sums, from which the gradients of g and beta are finished. Each is the derivative of the loss by a
# factor on one kind of path.
CROSSING = tl.constexpr(0)  # from this token or an earlier one into a later one
QUERY_READS_STATE = tl.constexpr(1)  # from the incoming state into this token's output
KEY_READS_STATE = tl.constexpr(2)  # from the incoming state into this token's error
FEEDS_TOKENS = tl.constexpr(3)  # from this token into itself and later ones, without its beta
FEEDS_STATE = tl.constexpr(4)  # from this token into the outgoing state, without its beta
CARRIED = tl.constexpr(5)  # from state to state, without the chunk's decay, for every token
SUMS = tl.constexpr(6)


class Prepared(NamedTuple):
    """All that the scans need of a chunk and that does not depend on the state.

    These are the three parts of one buffer, which has the dtype of the inputs.
    """

    weights: tl.tensor  # [..., WEIGHTS, chunk], fp32
    scores: tl.tensor  # [..., chunk, chunk]
    inverse: tl.tensor  # the same, but fp16 for bf16, which is too coarse for correlated keys


def prepared_elements(chunks: int, chunk: int, element_size: int) -> int:
    return max(chunks, 1) * chunk * (2 * chunk + int(WEIGHTS.value) * 4 // element_size)


class Vectors(NamedTuple):
    """One chunk's rows in a buffer of vectors."""

    origin: tl.tensor
    token: tl.tensor


@triton.jit
def open_prepared(workspace, sequences: Sequences, C: tl.constexpr) -> Prepared:
    chunks = workspace_index(sequences, C.value_heads, 0)
    weights = workspace.to(tl.pointer_type(tl.float32))
    scores = (weights + chunks * (WEIGHTS * C.chunk)).to(workspace.dtype)
    inverse = scores + chunks * (C.chunk * C.chunk)
    if workspace.dtype.element_ty == tl.bfloat16:
        inverse = inverse.to(tl.pointer_type(tl.float16))
    return Prepared(weights, scores, inverse)


@triton.jit
def open_vectors(buffer, index: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr) -> Vectors:
    return Vectors(buffer + index * (ROWS * C.chunk), tl.arange(0, C.chunk))


@triton.jit
def load_row(vectors: Vectors, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(vectors.origin + ROW * vectors.token.shape[0] + vectors.token)


@triton.jit
def load_last(vectors: Vectors, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(vectors.origin + ((ROW + 1) * vectors.token.shape[0] - 1))


@triton.jit
def store_row(vectors: Vectors, ROW: tl.constexpr, values: tl.tensor) -> None:
    tl.store(vectors.origin + ROW * vectors.token.shape[0] + vectors.token, values)


@triton.jit
def square_window(
    squares, index: tl.tensor, chunks: tl.tensor, C: tl.constexpr, TMA: tl.constexpr = False
) -> Window:
    """The inverses or scores of `chunks` chunks from `index` on, stacked."""
    origin = squares + index * (C.chunk * C.chunk)
    return open_window(origin, C.chunk, chunks * C.chunk, C.chunk, C.chunk, C.chunk, TMA)


@triton.jit
def state_window(
    states,
    index: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
    TMA: tl.constexpr = False,
) -> Window:
    """`height` rows of the stacked `[state_rows, state_width]` states from `index` on."""
    origin = states + index * (C.state_rows * C.state_width)
    return open_window(origin, C.state_width, height, C.state_width, ROWS, C.key_block, TMA)
