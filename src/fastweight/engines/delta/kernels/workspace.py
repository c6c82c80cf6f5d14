"""The buffers that the kernels hand to each other, laid out as in `tiles.workspaces`."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import Window, open_window, token_window
from fastweight.tiles.workspaces import count_rows

# A buffer of vectors holds some for each chunk, one after the other, of one fp32 number per token.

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

    weights: tl.tensor  # vectors
    scores: tl.tensor  # [value heads, tokens, chunk]
    inverse: tl.tensor  # the same, but fp16 for bf16, which is too coarse for correlated keys


def prepared_width(chunk: int, element_size: int) -> int:
    """The elements that a token takes."""
    return 2 * chunk + int(WEIGHTS.value) * 4 // element_size


class Vectors(NamedTuple):
    """One chunk's. Past its length they read as zeros."""

    origin: tl.tensor
    token: tl.tensor
    length: tl.tensor


@triton.jit
def open_prepared(workspace, sequences: Sequences, C: tl.constexpr) -> Prepared:
    rows = count_rows(sequences) * C.value_heads
    weights = workspace.to(tl.pointer_type(tl.float32))
    scores = (weights + rows * WEIGHTS).to(workspace.dtype)
    inverse = scores + rows * C.chunk
    if workspace.dtype.element_ty == tl.bfloat16:
        inverse = inverse.to(tl.pointer_type(tl.float16))
    return Prepared(weights, scores, inverse)


@triton.jit
def open_vectors(
    buffer, row: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr
) -> Vectors:
    """Of the first chunk of `length` tokens, from that row on."""
    return Vectors(buffer + row * COUNT, tl.arange(0, C.chunk), tl.minimum(length, C.chunk))


@triton.jit
def load_vector(vectors: Vectors, which: tl.tensor) -> tl.tensor:
    cells = vectors.origin + which * vectors.length + vectors.token
    return tl.load(cells, vectors.token < vectors.length, 0.0)


@triton.jit
def load_last(vectors: Vectors, which: tl.tensor) -> tl.tensor:
    return tl.load(vectors.origin + ((which + 1) * vectors.length - 1))


@triton.jit
def store_vector(vectors: Vectors, which: tl.tensor, values: tl.tensor) -> None:
    cells = vectors.origin + which * vectors.length + vectors.token
    tl.store(cells, values, vectors.token < vectors.length)


@triton.jit
def key_window(
    x: Strided, span: Span, head: tl.tensor, C: tl.constexpr, TMA: tl.constexpr = False
) -> Window:
    """Of a tensor like q or k."""
    return token_window(x, span, head, C.key_dim, C.chunk, C.key_block, TMA)


@triton.jit
def square_window(
    squares, row: tl.tensor, length: tl.tensor, C: tl.constexpr, TMA: tl.constexpr = False
) -> Window:
    """The inverses or scores of `length` tokens from that row on."""
    return open_window(squares + row * C.chunk, C.chunk, length, C.chunk, C.chunk, C.chunk, TMA)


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
