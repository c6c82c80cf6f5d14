"""*Spare* tokens follow the last sequence of a packed batch, and their results are zeros.

A kernel that runs anyway writes those, so a full batch pays one load and no launch.
"""

import triton
import triton.language as tl

from fastweight.tiles.integers import reveal
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences, load_offset
from fastweight.tiles.strided import Strided, row_address


@triton.jit
def first_spare_token(sequences: Sequences) -> tl.tensor:
    """Of those that this program clears. The grid's first axis shares them out."""
    number = reveal(sequences.number).to(tl.int32)
    return load_offset(sequences, number).to(tl.int64) + tl.program_id(0)


@triton.jit
def clear_tokens(
    x: Strided,
    sequences: Sequences,
    first: tl.tensor,
    lanes: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """This program's share of `[1, T, HEADS, WIDTH]`. `lanes` counts the cells of one store."""
    for token in range(first, reveal(sequences.tokens), tl.num_programs(0)):
        for cell in range(0, HEADS * WIDTH, lanes.shape[0]):
            cells = cell + lanes
            address = row_address(x, 0, token, cells // WIDTH) + cells % WIDTH
            tl.store(address, 0.0, cells < HEADS * WIDTH)


@triton.jit
def clear_spare_tokens(
    x: Strided | None, sequences: Sequences, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    if x is not None and sequences.offsets is not None:
        LANES: tl.constexpr = 1024 if WIDTH % 8 == 0 else 128  # whole vectors, or few addresses
        clear_tokens(x, sequences, first_spare_token(sequences), tl.arange(0, LANES), HEADS, WIDTH)


@triton.jit
def clear_spare_scalars(x: Scalars, sequences: Sequences, HEADS: tl.constexpr) -> None:
    clear_spare_tokens(Strided(x.data, x.batch, x.token, x.head, 1), sequences, HEADS, 1)
