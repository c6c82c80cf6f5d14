"""Halving by products of decays, on `[channels, tokens]` tiles whose threads hold whole blocks.

At a level, a *run* is `1 << level` tokens, and every second run reads the one before it. A table
has one column for each run, or from `BLOCK_LEVELS` on for each block. Below that level all of this
is a choice of registers, which the compiler makes.
"""

from typing import NamedTuple

from fastweight.tiles.bands import BLOCK_LEVELS
from fastweight.tiles.hopper.names import gl, jit

LEVELS = gl.constexpr(6)


class Level(NamedTuple):
    """Tiles. A token's decay since the start of the next level's run gains `before`, and so on."""

    is_reader: gl.tensor
    before: gl.tensor  # the decay of the run that it reads, or 1
    after: gl.tensor  # the decay of the run that reads it, or 1


@jit
def _pairs(table: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return table.reshape(64, table.shape[1] // 2, 2).split()


@jit
def _interleaved(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return gl.join(even, odd).reshape(64, 2 * even.shape[1])


@jit
def doubled(table: gl.tensor) -> gl.tensor:
    """For the level below."""
    return _interleaved(table, table)


@jit
def spread(table: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Each column repeated, to the shape and layout of `like`."""
    for _ in gl.static_range(BLOCK_LEVELS):
        if table.shape[1] < like.shape[1]:
            table = doubled(table)
    return gl.convert_layout(table, like.type.layout, assert_trivial=True)


@jit
def _blocks(table: gl.tensor) -> gl.tensor:
    return gl.arange(0, 4, gl.SliceLayout(0, table.type.layout))[None, :].broadcast_to(64, 4)


@jit
def partners(table: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """What the run that each one reads or is read by has."""
    if LEVEL < BLOCK_LEVELS:
        even, odd = _pairs(table)
        others = spread(_interleaved(odd, even), table)
    else:
        others = gl.gather(table, _blocks(table) ^ ((1 << LEVEL) // 16), 1)
    return others


@jit
def halve(decays: gl.tensor, like: gl.tensor, LEVEL: gl.constexpr) -> tuple[Level, gl.tensor]:
    """A level from the table of its runs' decays, and the next level's table."""
    others = partners(decays, LEVEL)
    if LEVEL < BLOCK_LEVELS:
        even, odd = _pairs(decays)
        zeros = gl.zeros_like(even)
        is_reader, decays = spread(_interleaved(zeros, zeros + 1), others) != 0, even * odd
    else:
        is_reader, decays = _blocks(decays) & ((1 << LEVEL) // 16) != 0, decays * others
    before, after = gl.where(is_reader, others, 1.0), gl.where(is_reader, 1.0, others)
    return Level(spread(is_reader, like), spread(before, like), spread(after, like)), decays


@jit
def within_runs(decays: gl.tensor, LEVEL: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The level's table, and the decays in a token's run before it and after it."""
    INNER: gl.constexpr = LEVEL if LEVEL < BLOCK_LEVELS else BLOCK_LEVELS
    table, halves = decays, ()
    for _ in gl.static_range(INNER):
        even, odd = _pairs(table)
        table, halves = even * odd, (even, odd) + halves
    since, until = gl.zeros_like(table) + 1, gl.zeros_like(table) + 1
    for n in gl.static_range(INNER, LEVEL):
        level, table = halve(table, table, n)
        since, until = since * level.before, until * level.after
    for n in gl.static_range(INNER):
        since, until = spread(since, halves[2 * n]), spread(until, halves[2 * n])
        since = _interleaved(since, since * halves[2 * n])
        until = _interleaved(until * halves[2 * n + 1], until)
    return table, spread(since, decays), spread(until, decays)


@jit
def crossings(paths: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """A table of the sums over each run's partner."""
    for level in gl.static_range(LEVEL):
        if level < BLOCK_LEVELS:
            even, odd = _pairs(paths)
            paths = even + odd
        else:
            paths += partners(paths, level)
    return partners(paths, LEVEL)
