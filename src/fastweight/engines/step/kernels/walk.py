"""The kernel that steps through tokens in fp32. It serves every kind of request.

It holds one state. So it reaches each leaf of a tree from the root, which the cache still holds.
"""

import triton
import triton.language as tl

from fastweight.engines.step.kernels.token import (
    keep_step,
    load_block,
    locate_values,
    output_of,
    store_block,
    take_step,
)
from fastweight.engines.step.kernels.work import StepWork, find_work
from fastweight.engines.step.request import MAX_TREE
from fastweight.tiles.gates import Gates
from fastweight.tiles.integers import reveal
from fastweight.tiles.pools import Indices, Pool, load_index
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.trees import is_on, path_to

_MAX_TREE = tl.constexpr(MAX_TREE)


@triton.jit
def _report(
    state: tl.tensor,
    q: Strided,
    scale: tl.tensor,
    out: Strided | None,
    snapshots: Pool | None,
    rows: Indices | None,
    work: StepWork,
    token: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write a token's snapshot and output."""
    counts = work.is_real | (not C.skips_padding)
    if snapshots is not None:
        row = load_index(rows, work.sequence, token if C.row_per_token else 0)
        step = 0 if C.row_per_token else token
        wanted = (row >= C.first_row) & (row < reveal(snapshots.rows))
        wanted &= counts & (step < reveal(snapshots.steps))
        store_block(snapshots, row, step, state, wanted, work, C, "evict_first")  # the roots stay
    if out is not None:
        output = output_of(state, q, work, token, C) * scale
        address, exists = locate_values(out, work, token, C)
        tl.store(address, tl.where(counts, output, 0.0), exists)


@triton.jit
def walk_block(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    scale: tl.tensor,
    out: Strided | None,
    pool: Pool | None,
    snapshots: Pool | None,
    rows: Indices | None,
    parents: Indices | None,
    work: StepWork,
    length: tl.tensor,
    C: tl.constexpr,
    updates: Pool | None = None,
    keys: Pool | None = None,
    log_gates: Pool | None = None,
) -> tl.tensor:
    """Report the first `length` tokens for a block of the state, and return it after the last."""
    state = load_block(pool if parents is None else None, work, C)
    if parents is None:
        for token in range(length):
            state, step = take_step(state, k, v, gates, work, token, C)
            _report(state, q, scale, out, snapshots, rows, work, token, C)
            if updates is not None:
                row = load_index(rows, work.sequence, 0)
                keep_step(step, updates, keys, log_gates, row, work, token, C)
    else:
        # Going backwards, a token that no walk has reached is a leaf. The last one comes last, as
        # its state replaces the pool's.
        last = length - 1
        last_path, reached = path_to(parents, work.sequence, last), tl.cast(0, tl.int64)
        for left in range(0 if out is None and snapshots is None else last, -1, -1):
            leaf = tl.where(left == 0, last, left - 1)
            if (left == 0) | ~is_on(reached | last_path, leaf):
                state, path = load_block(pool, work, C), path_to(parents, work.sequence, leaf)
                for token in range(leaf + 1):
                    if is_on(path, token):
                        state = take_step(state, k, v, gates, work, token, C)[0]
                        if not is_on(reached, token):
                            _report(state, q, scale, out, snapshots, rows, work, token, C)
                reached |= path
    return state


@triton.jit
def walk_tokens(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    sequences: Sequences,
    scale: float,
    out: Strided | None,
    final: Pool | None,
    pool: Pool | None,
    snapshots: Pool | None,
    slots: Indices | None,
    resume: Indices | None,
    rows: Indices | None,
    parents: Indices | None,
    accepted: Indices | None,
    updates: Pool | None,
    keys: Pool | None,
    log_gates: Pool | None,
    C: tl.constexpr,
) -> None:
    """One program per sequence, head and block of value channels."""
    work = find_work(sequences, pool, slots, resume, C.value_block, C)
    length = work.span.length
    if parents is not None:
        length = tl.minimum(length, _MAX_TREE)
    if accepted is not None:
        chosen = load_index(accepted, work.sequence, 0)
        length = tl.where((chosen >= 0) & (chosen < length), chosen + 1, 0).to(tl.int32)
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    if final is None:
        if length == 0:
            return

    state = walk_block(
        q,
        k,
        v,
        gates,
        scale,
        out,
        pool,
        snapshots,
        rows,
        parents,
        work,
        length,
        C,
        updates,
        keys,
        log_gates,
    )
    if C.writes_back:
        store_block(pool, work.slot, 0, state, work.is_real, work, C)
    if final is not None:
        store_block(final, work.sequence, 0, state, True, work, C)
