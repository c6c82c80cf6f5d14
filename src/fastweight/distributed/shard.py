"""What a rank holds of a batch, and which of its sequences cross to other ranks.

One sequence of each row may *enter* from the rank before, and one may *leave* for the next. Masks
on the device say which. Offsets on the host are not needed, and only narrow the work.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fastweight.distributed.agreement import check_agreement
from fastweight.runtime.checks import INDICES, check_offsets, check_tensor, fail, may_read
from fastweight.runtime.groups import without_spare_tokens

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"
_ALL = slice(None)


class Part(NamedTuple):
    """Some of a rank's tokens, and those of its sequences that they belong to."""

    tokens: slice
    sequences: slice
    offsets: Tensor | None

    def of(self, p: Any, tokenwise: int) -> Any:
        """The part of a problem whose first `tokenwise` fields have a row for each token."""
        rows = {name: getattr(p, name)[:, self.tokens] for name in p._fields[:tokenwise]}
        return p._replace(**rows, cu_seqlens=self.offsets)


def process_group(group: Group) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("fastweight.distributed needs torch.distributed.init_process_group()")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise fail("group", 'one dimension of a mesh, as mesh["cp"]', f"{group.ndim} of them")
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise fail("group", "a process group of this rank, or a DeviceMesh", type(group).__name__)
    return dist.group.WORLD if group is None else group


def checked_lengths(lengths: Any, tokens: int, rank: int, size: int) -> Sequence[int]:
    if lengths is None:
        return [tokens] * size
    counts = isinstance(lengths, (list, tuple)) and len(lengths) == size
    if not (counts and all(isinstance(n, (int, torch.SymInt)) and n >= 0 for n in lengths)):
        raise fail("lengths", f"a list of {size} token counts, one for each rank", repr(lengths))
    if lengths[rank] != tokens:
        raise fail("lengths", f"the {tokens} tokens of rank {rank} in its place", lengths[rank])
    return lengths


def offsets_on_host(offsets: Tensor, copy: Tensor | None, total: int) -> list[int] | None:
    """The offsets, checked, if they can be read without waiting for a device or ending a graph."""
    if copy is not None:
        check_tensor("cu_seqlens_cpu", copy, "N+1", offsets.shape, INDICES, torch.device("cpu"))
    if torch.compiler.is_compiling():
        return None
    if (readable := offsets if may_read(offsets) else copy) is None:
        return None
    if (last := int(readable[-1])) > total:
        expected = f"offsets up to {total}, the tokens of all ranks (pass lengths if those differ)"
        raise fail("cu_seqlens", expected, last)
    check_offsets(readable, total)
    return readable.tolist()


class Shard:
    """Masks are `[held sequences, 1, 1, 1]`, or one value for all rows of a dense batch.

    Attributes:
        held: the sequences of the batch that this rank works on. Some may be empty here.
        offsets: theirs, within this rank's tokens.
        enters, leaves, ends: masks. A sequence ends on exactly one rank.
        head, tail: parts that contain whatever enters and leaves. None where nothing can.
    """

    def __init__(
        self,
        p: Any,
        group: Group,
        lengths: Sequence[int] | None,
        offsets_cpu: Tensor | None,
        want_final: bool,
    ) -> None:
        self.group, self.want_final = process_group(group), bool(want_final)
        check_agreement(p, self.group, lengths, want_final)
        rank, size, tokens = dist.get_rank(self.group), self.group.size(), p.v.shape[1]
        lengths = checked_lengths(lengths, tokens, rank, size)
        self.held, self.sequences = _ALL, p.v.shape[0]
        self.offsets: Tensor | None = None
        if p.cu_seqlens is None:
            self.enters, self.leaves, self.ends = (
                torch.full((1, 1, 1, 1), value, device=p.v.device)
                for value in (rank > 0, rank < size - 1, rank == size - 1)
            )
        else:
            start, self.sequences = sum(lengths[:rank]), p.cu_seqlens.shape[0] - 1
            known = offsets_on_host(p.cu_seqlens, offsets_cpu, sum(lengths))
            if known is not None:
                self._narrow(p.cu_seqlens, [x - start for x in known], start, tokens, rank)
                return
            self._locate(p.cu_seqlens - start, tokens, rank)
        # The first and last ranks could skip work, but would only wait for the others. And given
        # graphs that differ, `torch.compile` would put their exchanges in different places.
        self.head = self.tail = Part(_ALL, _ALL, self.offsets) if size > 1 else None

    def _locate(self, offsets: Tensor, tokens: int, rank: int) -> None:
        """`offsets` are counted from this rank's first token."""
        first, beyond = offsets[:-1, None, None, None], offsets[1:, None, None, None]
        self.enters, self.leaves = ((first < cut) & (beyond > cut) for cut in (0, tokens))
        self.ends = (beyond <= tokens) & (beyond > (0 if rank else -1))
        self.offsets = offsets.clamp(0, tokens)

    def _narrow(
        self, offsets: Tensor, known: list[int], start: int, tokens: int, rank: int
    ) -> None:
        """Keep only the sequences that have tokens here, or that end here."""
        first = bisect_right(known, 0) - 1 if rank else 0
        beyond = max(bisect_left(known, tokens), bisect_right(known, tokens) - 1)
        beyond = min(beyond, len(known) - 1)  # spare tokens may follow, or be all that is here
        self.held, self.head, self.tail = slice(first, beyond), None, None
        self._locate(offsets[first : beyond + 1] - start, tokens, rank)
        assert self.offsets is not None
        if first < beyond and known[first] < 0:
            self.head = Part(slice(known[first + 1]), slice(1), self.offsets[:2])
        if known[beyond] > tokens:
            skipped = max(known[beyond - 1], 0)
            self.tail = Part(slice(skipped, None), slice(-1, None), self.offsets[-2:] - skipped)

    def by_row(self, states: Tensor, mask: Tensor) -> Tensor:
        """For each row of the batch, the state of the sequence that `mask` picks, or zeros."""
        picked = states.where(mask, 0)
        return picked if self.offsets is None else picked.sum(0, keepdim=True)

    def of_entering(self, x: Tensor) -> Tensor:
        """The head's part of `[B, T, H, D]`, with zeros after the sequence that enters."""
        assert self.head is not None
        if self.offsets is None or self.held is not _ALL:
            return x[:, self.head.tokens]
        return without_spare_tokens(x, (self.offsets[1:] * self.enters.flatten()).sum(0, True))

    def among_all(self, states: Tensor) -> Tensor:
        """Put held states in their places in the batch, with zeros for other ranks' sequences."""
        if self.held is _ALL:
            return states.contiguous()
        padding = self.held.start, self.sequences - self.held.stop
        return torch.nn.functional.pad(states, (0, 0, 0, 0, 0, 0, *padding)).contiguous()
