"""Grids that do not grow with the number of sequences, so that empty ones cost next to nothing.

A grid has a *place* for each entry, or in a scan for each sequence. A batch with far more sequences
than chunks' worth of tokens gets fewer. Programs then go on in *laps*, a grid apart, up to the last
sequence that has tokens. Those loops have `disable_licm`, as what is hoisted from them spills.
"""

from typing import Any

import triton
import triton.language as tl

from fastweight.runtime.chunks import count_entries
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import Target, target_of, triton_release
from fastweight.runtime.plan import Plan
from fastweight.tiles.integers import reveal
from fastweight.tiles.sequences import (
    Sequences,
    Span,
    chunk_span,
    load_offset,
    owner_of,
    sequences_of,
)

_FEWEST_PROGRAMS = 1024  # enough to fill a GPU
_MOST_SEQUENCES = 1.25  # for each chunk's worth of tokens. Up to that, idle programs cost less
_SHARED_TOKENS = 256  # of the batch, for each sequence's place that is left
_WITH_TENSOR_MEMORY = range(100, 120)  # compute capabilities


def _compiles_laps(target: Target) -> bool:
    """Triton 3.6 fails an assertion on a scan in a branch in a loop, if it uses tensor memory."""
    return target.arch not in _WITH_TENSOR_MEMORY or triton_release() >= (3, 8)


class Places:
    """Those of a problem whose kernels have at least so many programs at each."""

    def __init__(self, p: Any, chunk: int, programs: int) -> None:
        is_packed, tokens = p.cu_seqlens is not None, p[0].shape[1]
        self._may_lap = is_packed and _compiles_laps(target_of(p[0].device))
        fewest = -(-_FEWEST_PROGRAMS // max(programs, 1))
        is_sparse = p.sequences > fewest + _MOST_SEQUENCES * tokens / chunk
        # Triton 3.9 can round a kernel's results differently if it has the loop over laps.
        self.has_laps = self._may_lap and is_sparse and not p.batch_invariant
        self.entries = count_entries(p.sequences, tokens, is_packed, chunk)
        self.of_sequences = max(tokens // _SHARED_TOKENS, fewest) if self.has_laps else p.sequences
        self.of_chunks = self.entries - p.sequences + self.of_sequences
        places = self.of_sequences if self._may_lap else None
        self.sequences = sequences_of(p, self.entries, places)

    def launch(
        self, plan: Plan, kernel: Any, variant: Variant, programs: int, *shared: Any, **own: Any
    ) -> None:
        """With so many programs at each chunk's place.

        The loop over laps makes such kernels up to 28% slower, so they are also compiled without.
        """
        grid = self.of_chunks * programs, 1
        for laps in (False, True) if self._may_lap else (False,):
            batch = {"sequences": self.sequences if laps else self.sequences._replace(places=None)}
            plan.launch(kernel, variant, grid, *shared, batch, **own, when=laps == self.has_laps)


@triton.jit
def count_visited(sequences: Sequences, ALL: tl.constexpr) -> tl.tensor:
    """The packed sequences that the laps reach. With `ALL`, empty ones have a state to pass on."""
    number = reveal(sequences.number).to(tl.int32)
    if not ALL:
        if reveal(sequences.places) < number:
            last_token = load_offset(sequences, number) - 1
            number = owner_of(sequences, last_token, number * 0, number, 1, 0) + 1
    return number


@triton.jit
def _with_chunks(sequences: Sequences, number: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return (reveal(sequences.tokens).to(tl.int32) // CHUNK + number).to(tl.int32)


@triton.jit
def count_laps(
    sequences: Sequences, place: tl.tensor, CHUNK: tl.constexpr, ALL: tl.constexpr = False
) -> tl.tensor:
    """Of a program that takes chunks."""
    if sequences.places is None:
        laps = 1
    else:
        entries = _with_chunks(sequences, count_visited(sequences, ALL), CHUNK)
        laps = tl.cdiv(entries - place, _with_chunks(sequences, reveal(sequences.places), CHUNK))
    return laps


@triton.jit
def lap_entry(
    sequences: Sequences, place: tl.tensor, lap: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    if sequences.places is not None:
        place += lap * _with_chunks(sequences, reveal(sequences.places), CHUNK)
    return place


@triton.jit
def lap_chunk(sequences: Sequences, place: tl.tensor, lap: tl.tensor, CHUNK: tl.constexpr) -> Span:
    """It has length 0 if the lap's entry is empty."""
    return chunk_span(sequences, lap_entry(sequences, place, lap, CHUNK), CHUNK)
