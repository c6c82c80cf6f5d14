"""What the roles of the gradients kernel share, and the role that loads it.

A *task* is a chunk of one key head, and a *step* one of its value heads. Programs take the tasks in
turn. Tiles that are 128 value channels wide are held as two halves.
"""

from typing import NamedTuple

from fastweight.engines.delta.hopper.kernels.pipeline import Shared
from fastweight.engines.delta.hopper.kernels.slabs import Slab, slab_heads
from fastweight.engines.delta.kernels.workspace import Vectors
from fastweight.tiles.hopper.copies import fetch_chunk
from fastweight.tiles.hopper.instructions import pinned
from fastweight.tiles.hopper.milestones import new_milestone, report_copies, slot_of, wait_for
from fastweight.tiles.hopper.names import gl, jit, tma_load
from fastweight.tiles.hopper.products import shared_tiles
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import Sequences, Span, chunk_span, workspace_index


class Tiles(NamedTuple):
    query: Shared
    key: Shared
    d_out: Shared  # these three hold two steps
    errors: Shared
    dv: Shared
    state: Shared
    d_state: Shared
    d_grams: Shared  # the gradients of K Qᵀ and K Kᵀ, by writer and reader


class Progress(NamedTuple):
    keys_landed: Shared  # by task
    paired: Shared
    keys_spent: Shared
    values_landed: Shared  # by step
    values_spent: Shared
    state_landed: Shared
    state_spent: Shared
    d_state_landed: Shared
    d_state_spent: Shared


class Sources(NamedTuple):
    """Descriptors."""

    q: object
    k: object
    d_out: object
    even_errors: object
    odd_errors: object
    dv: object
    states: object
    d_states: object


@jit
def new_tiles(dtype: gl.constexpr) -> Tiles:
    return Tiles(
        shared_tiles(dtype, 1, 64, 128),
        shared_tiles(dtype, 1, 64, 128),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 4, 64, 64),
        shared_tiles(dtype, 2, 64, 128),
        shared_tiles(dtype, 2, 64, 128),
        shared_tiles(dtype, 2, 64, 64),
    )


@jit
def new_progress() -> Progress:
    return Progress(
        new_milestone(1, 1), new_milestone(1, 1), new_milestone(1, 1),
        new_milestone(2, 1), new_milestone(2, 2),
        new_milestone(1, 1), new_milestone(1, 1), new_milestone(1, 1), new_milestone(1, 1),
    )  # fmt: skip


@jit
def unhoisted(tiles, INDEX: gl.constexpr):
    """One of some tiles. Given a constant, the compiler keeps all its products' addresses live."""
    return tiles.index(pinned(gl.to_tensor(INDEX)))


@jit
def half_of(ring, step: gl.tensor, HALF: gl.constexpr):
    return slot_of(ring, 2 * step + HALF)


@jit
def count_places(sequences: Sequences, slab: Slab, C: gl.constexpr) -> gl.tensor:
    """A place is a slot and key head. It is a task unless the slot is empty."""
    return reveal(sequences.slots).to(gl.int32) * (slab_heads(slab)[1] // C.group)


@jit
def locate(
    sequences: Sequences, slab: Slab, place: gl.tensor, C: gl.constexpr
) -> tuple[Span, gl.tensor]:
    """A place's tokens and key head."""
    first, heads = slab_heads(slab)
    key_heads = heads // C.group
    return chunk_span(sequences, place // key_heads, 64), first // C.group + place % key_heads


@jit
def vectors_at(
    buffer, sequences: Sequences, span: Span, head: gl.tensor, ROWS: gl.constexpr, token: gl.tensor
) -> Vectors:
    return Vectors(buffer + workspace_index(sequences, head, span.slot) * (ROWS * 64), token)


@jit
def _fetch_state(source, row: gl.tensor, halves, landed, spent, step: gl.tensor) -> None:
    wait_for(spent, step - 1)
    landing = report_copies(landed, step, 32768)
    for half in gl.static_range(2):
        tma_load(source, [row + 64 * half, 0], landing, halves.index(half))


@jit
def feed(
    tiles: Tiles,
    progress: Progress,
    sources: Sources,
    sequences: Sequences,
    slab: Slab,
    C: gl.constexpr,
) -> None:
    """One warp. It asks for each tile as soon as its buffer is free."""
    task = 0
    for place in range(gl.program_id(0), count_places(sequences, slab, C), gl.num_programs(0)):
        span, key_head = locate(sequences, slab, place, C)
        if span.length > 0:
            for member in range(C.group):
                step, head = task * C.group + member, key_head * C.group + member
                in_slab = head - slab_heads(slab)[0]
                pair = in_slab // 2
                wait_for(progress.values_spent, step - 2)
                landing = report_copies(progress.values_landed, step, 49152)
                for half in gl.static_range(2):
                    d_out, dv = half_of(tiles.d_out, step, half), half_of(tiles.dv, step, half)
                    errors = half_of(tiles.errors, step, half)
                    fetch_chunk(sources.d_out, span, head, 64 * half, landing, d_out)
                    fetch_chunk(sources.dv, span, head, 64 * half, landing, dv)
                    if in_slab % 2 == 0:
                        fetch_chunk(sources.even_errors, span, pair, 64 * half, landing, errors)
                    else:
                        fetch_chunk(sources.odd_errors, span, pair, 64 * half, landing, errors)
                row = workspace_index(sequences, in_slab, span.slot).to(gl.int32) * 128
                _fetch_state(
                    sources.states,
                    row,
                    tiles.state,
                    progress.state_landed,
                    progress.state_spent,
                    step,
                )
                _fetch_state(
                    sources.d_states,
                    row,
                    tiles.d_state,
                    progress.d_state_landed,
                    progress.d_state_spent,
                    step,
                )
                if member == 0:
                    wait_for(progress.keys_spent, task - 1)
                    keys_landing = report_copies(progress.keys_landed, task, 32768)
                    fetch_chunk(sources.q, span, key_head, 0, keys_landing, tiles.query.index(0))
                    fetch_chunk(sources.k, span, key_head, 0, keys_landing, tiles.key.index(0))
            task += 1
