"""A batch on a CPU, where its lengths can be read, as *groups*: dense batches of one length each.

So short sequences are computed together, an empty one costs a copy of its state, and spare tokens
are never read. A problem here has its tokens' tensors first, then `initial_state`, and then the
parameters that all sequences share.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STATE_ELEMENTS = 1 << 22  # of a group's states, so that the allocator reuses their memory


def _as_index(numbers: Sequence[int]) -> slice | Tensor:
    """A slice where that will do, as it reads a view."""
    run = range(numbers[0], numbers[0] + len(numbers))
    return slice(run.start, run.stop) if list(numbers) == list(run) else torch.tensor(numbers)


def _placed(x: Tensor, p: Any) -> Tensor:
    """In fresh memory under batch invariance, as alignment changes how library calls round."""
    return x.clone(memory_format=torch.contiguous_format) if p.batch_invariant else x


class Group(NamedTuple):
    sequences: list[int]
    starts: list[int]  # among the tokens of all rows
    length: int

    @property
    def members(self) -> slice | Tensor:
        return _as_index(self.sequences)

    def _tokens(self) -> slice | Tensor:
        first, beyond = self.starts[0], self.starts[-1] + self.length
        if beyond - first == len(self.starts) * self.length:
            return slice(first, beyond)
        return (torch.tensor(self.starts)[:, None] + torch.arange(self.length)).flatten()

    def read(self, x: Tensor) -> Tensor:
        """From the batch's `[B, T, ...]` to the group's."""
        return x.flatten(0, 1)[self._tokens()].unflatten(0, (-1, self.length))

    def write(self, x: Tensor, rows: Tensor) -> None:
        """x is contiguous."""
        x.flatten(0, 1)[self._tokens()] = rows.flatten(0, 1)

    def of(self, p: Any) -> Any:
        """Its dense problem."""
        tokenwise = [_placed(self.read(x), p) for x in p[: p._fields.index("initial_state")]]
        initial = None if p.initial_state is None else p.initial_state[self.members]
        fields = dict(zip(p._fields, [*tokenwise, initial], strict=False))
        return p._replace(**fields, cu_seqlens=None)


def sequence_offsets(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Those of x's sequences, among the tokens of all rows. They are in range and never fall."""
    rows, tokens = x.shape[:2]
    if cu_seqlens is None:
        return torch.arange(rows + 1, device=x.device) * tokens
    return cu_seqlens.long().clamp(0, tokens).cummax(0).values


class Groups:
    """Under batch invariance each sequence is alone, as library calls round by their shapes."""

    def __init__(self, p: Any, most: int | None = None) -> None:
        """A group has up to `most` sequences."""
        self._p, (rows, tokens, heads, width) = p, p.v.shape
        offsets = [row * tokens for row in range(rows + 1)]
        if p.cu_seqlens is not None:
            offsets = sequence_offsets(p.v, p.cu_seqlens).tolist()
        by_length = defaultdict(list)
        for sequence, (start, end) in enumerate(pairwise(offsets)):
            by_length[end - start].append(sequence)
        self._empty, self._end = by_length.pop(0, []), offsets[-1]
        most = most or max(_STATE_ELEMENTS // (heads * width * p.k.shape[3]), 1)
        most = 1 if p.batch_invariant else most
        self.all = [
            Group(some, [offsets[n] for n in some], length)
            for length, sequences in by_length.items()
            for first in range(0, len(sequences), most)
            for some in [sequences[first : first + most]]
        ]
        self._is_whole = len(self.all) == 1 and not self._empty and self._end == rows * tokens

    def _fill_rest(self, tokenwise: Sequence[Tensor], states: Tensor | None, given: Any) -> None:
        """Spare tokens get zeros, and empty sequences the states that are `given`.

        Where several query heads have a share in a state's gradient, the first takes it all.
        """
        for x in tokenwise:
            x.flatten(0, 1)[self._end :] = 0
        if states is not None:
            for _, pairs in groupby(enumerate(self._empty), lambda pair: pair[1] - pair[0]):
                run = _as_index([sequence for _, sequence in pairs])
                if given is None or states.shape != given.shape:
                    states[run] = 0
                if given is not None:
                    states[run, :: states.shape[1] // given.shape[1]] = given[run]

    def forward(self, job: Callable[..., Any], want_final_state: bool) -> Any:
        """`job(group, its problem)` gives that problem's output and final state."""
        p = self._p
        if self._is_whole:
            out, final = job(self.all[0], self.all[0].of(p))
            return out.reshape(*p.v.shape[:2], *out.shape[2:]), final
        out, final = p.empty_results(want_final_state)
        self._fill_rest([out], final, p.initial_state)
        for group in self.all:
            rows, states = job(group, group.of(p))
            group.write(out, rows)
            if final is not None:
                final[group.members] = states
        return out, final

    def backward(self, job: Callable[..., Any], d_out: Tensor, d_final: Tensor | None) -> Any:
        """`job(group, its problem, *its cotangents)` gives that problem's gradients."""

        def gradients(group: Group, p: Any) -> Any:
            d_states = None if d_final is None else d_final[group.members]
            return job(group, group.of(p), _placed(group.read(d_out), p), d_states)

        p, count = self._p, self._p._fields.index("initial_state")
        if self._is_whole:
            d = gradients(self.all[0], p)
            return d._make(
                [*(x.reshape(*p.v.shape[:2], *x.shape[2:]) for x in d[:count]), *d[count:]]
            )
        d = p.empty_gradients()
        self._fill_rest(d[:count], d.initial_state, d_final)
        # The parameters' gradients are summed over the groups before they are rounded.
        shared = [name for name in d._fields[count + 1 :] if getattr(p, name) is not None]
        wide = p._replace(**{name: getattr(p, name).to(p.state_dtype) for name in shared})
        sums = {name: torch.zeros_like(getattr(wide, name)) for name in shared}
        for group in self.all:
            own = gradients(group, wide)
            for whole, part in zip(d[:count], own, strict=False):
                group.write(whole, part)
            if d.initial_state is not None:
                d.initial_state[group.members] = own.initial_state
            for name, total in sums.items():
                total += getattr(own, name)
        for name, total in sums.items():
            getattr(d, name).copy_(total)
        return d


def has_groups(p: Any) -> bool:
    return p.v.is_cpu and (p.cu_seqlens is not None or bool(p.batch_invariant))


def without_spare_tokens(x: Tensor, offsets: Tensor | None) -> Tensor:
    """With zeros for them, found on the device."""
    if offsets is None:
        return x
    covered = torch.arange(x.shape[1], device=x.device) < offsets[-1]
    return x.where(covered.view(-1, *[1] * (x.ndim - 2)), 0)
