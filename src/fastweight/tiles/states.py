"""A block of a user's state, held in kernels as an fp32 `[values, keys]` tile in either layout."""

import triton
import triton.language as tl

from fastweight.tiles.strided import Strided, row_address, row_stride
from fastweight.tiles.windows import load_tile, open_window, store_tile


@triton.jit
def load_state(
    states: Strided | None, sequence: tl.tensor, head: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Value channels from `column` on. `C` has the sizes and layout. No states mean zero."""
    if states is None:
        state = tl.zeros([C.value_block, C.key_block], tl.float32)
    else:
        origin, stride = row_address(states, sequence, 0, head), row_stride(states)
        if C.state_v_first:
            window = open_window(origin, stride, C.value_dim, C.key_dim, C.value_block, C.key_block)
            state = load_tile(window, column, 0).to(tl.float32)
        else:
            window = open_window(origin, stride, C.key_dim, C.value_dim, C.key_block, C.value_block)
            state = load_tile(window, 0, column).to(tl.float32).T
    return state


@triton.jit
def store_state(
    states: Strided | None,
    sequence: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    state: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The reverse of `load_state`. With no states it does nothing."""
    if states is not None:
        origin, stride = row_address(states, sequence, 0, head), row_stride(states)
        if C.state_v_first:
            window = open_window(origin, stride, C.value_dim, C.key_dim, C.value_block, C.key_block)
            store_tile(window, column, 0, state)
        else:
            window = open_window(origin, stride, C.key_dim, C.value_dim, C.key_block, C.value_block)
            store_tile(window, 0, column, state.T)
