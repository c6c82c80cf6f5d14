"""A chunk's scores over 64 channels, up the levels of halving.

The products are in fp16, for its three more bits, with each token moved to the top of its range.
"""

# mypy takes a tuple that grows in an unrolled loop to stay empty.
# mypy: disable-error-code=misc

from typing import NamedTuple

from fastweight.tiles.decay import exp
from fastweight.tiles.hopper import wgmma
from fastweight.tiles.hopper.ascent import PLAIN, by_channel, store_operand, straddles
from fastweight.tiles.hopper.instructions import magnitude, once, pinned, widened
from fastweight.tiles.hopper.names import async_load, fence_async_shared, gl, jit, role_barrier
from fastweight.tiles.hopper.runs import LEVELS, halve
from fastweight.tiles.hopper.squares import apart, by_token, locate, token_index
from fastweight.tiles.hopper.vectors import VECTOR
from fastweight.tiles.hopper.wgmma import SQUARE, TILE, Shared, transposed
from fastweight.tiles.inverse import fp16_scales
from fastweight.tiles.sequences import Span
from fastweight.tiles.strided import Strided

_ROWS = gl.constexpr(  # those of a square, with eight channels side by side
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 32], [8, 0]],
        [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)


class Inputs(NamedTuple):
    """Stages of `[tokens, channels]` squares in shared memory."""

    queries: Shared
    keys: Shared
    gates: Shared


class Factors(NamedTuple):
    reader: gl.tensor  # the query, scaled, and decayed from the incoming state
    writer: gl.tensor  # the key, decayed to the outgoing state
    carry: gl.tensor
    scores: gl.tensor  # `[readers, writers]`


@jit
def _new_stages(x: Strided, STAGES: gl.constexpr):
    return gl.allocate_shared_memory(x.data.dtype.element_ty, [STAGES, 64, 64], PLAIN)


@jit
def new_inputs(q: Strided, k: Strided, g: Strided, STAGES: gl.constexpr) -> Inputs:
    return Inputs(_new_stages(q, STAGES), _new_stages(k, STAGES), _new_stages(g, STAGES))


@jit
def fetch_square(tile, x: Strided, span: Span, head: gl.tensor, column: gl.tensor) -> None:
    cells, exists = locate(x, span, head, column, pinned(token_index(x)))
    async_load(tile, cells, exists)


@jit
def fetch_inputs(
    inputs: Inputs,
    stage: gl.tensor,
    q: Strided,
    k: Strided,
    g: Strided,
    span: Span,
    head: gl.tensor,
    column: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Start their copies."""
    fetch_square(inputs.queries.index(stage), q, span, head, column)
    fetch_square(inputs.keys.index(stage), k, span, head // C.group, column)
    fetch_square(inputs.gates.index(stage), g, span, head // C.group, column)


@jit
def load_bonus(bonus, head: gl.tensor, column: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The weights with which a token reads its own key."""
    channels = column + gl.arange(0, 64, gl.SliceLayout(0, _ROWS))
    if bonus is None:
        weights = gl.zeros_like(channels) + 1.0
    else:
        weights = gl.load(bonus + head * C.key_dim + channels).to(gl.float32)
    return weights


@jit
def _of_rows(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(x, 1), gl.SliceLayout(1, SQUARE), assert_trivial=True)


@jit
def find_factors(
    inputs: Inputs, stage: gl.tensor, weights: gl.tensor, scale: gl.tensor, C: gl.constexpr
) -> Factors:
    queries, keys = inputs.queries.index(stage), inputs.keys.index(stage)
    query, key = widened(queries.load(_ROWS)), widened(keys.load(_ROWS))
    own = _of_rows(query * weights[None, :] * key) * scale
    query_down, query_up = fp16_scales(_of_rows(magnitude(query)))
    key_down, key_up = fp16_scales(_of_rows(magnitude(key)))
    query_up *= scale
    vectors = gl.allocate_shared_memory(gl.float32, [4, 64], VECTOR)
    scales = query_down, key_down, query_up, key_up
    for n in gl.static_range(4):
        vectors.index(n).store(scales[n])
    role_barrier()

    gate = by_channel(inputs.gates.index(stage))
    carry = exp(gl.sum(gate, 1))  # a product of weak decays would round alike in every chunk
    decays = pinned(exp(gate))
    reader = by_channel(queries) * by_token(vectors.index(0), gate)
    writer = by_channel(keys) * by_token(vectors.index(1), gate)
    if not C.exclusive:
        reader *= decays
    tiles, started = (), ()
    for _ in gl.static_range(2):
        tiles += (gl.allocate_shared_memory(gl.float16, [64, 64], TILE),)
    for n in gl.static_range(LEVELS):
        level, decays = halve(decays, writer, n)
        store_operand(tiles[n % 2], gl.where(level.is_reader, reader, writer))
        if n == 1:
            pairs = wgmma.finish(started[0])
        elif n > 1:
            product = wgmma.finish(started[n - 1])
            for _ in range(once()):
                pairs = pinned(gl.where(straddles(n - 1), product, pairs))
        fence_async_shared()
        role_barrier()
        started += (wgmma.start(transposed(tiles[n % 2]), tiles[n % 2]),)
        reader, writer = pinned(reader * level.before), pinned(writer * level.after)
    reader *= by_token(vectors.index(2), gate)
    writer *= by_token(vectors.index(3), gate)
    pairs = gl.where(straddles(LEVELS - 1), wgmma.finish_reading(started[LEVELS - 1], tiles), pairs)
    pairs = pairs * query_up[:, None] * by_token(vectors.index(3), pairs)
    on_diagonal = gl.where(apart()[0] == apart()[1], own[:, None], 0.0)
    return Factors(reader, writer, carry, gl.where(wgmma.on_or_below(1), pairs, on_diagonal))
