"""What the pool engine is asked for beside a mixer's tokens, and checks of its index values."""

from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.engines.mixer.problem import Problem
from fastweight.engines.pool.storage import DRAFTED, Storage
from fastweight.engines.step.request import check_distinct, check_parents, check_range, refuse
from fastweight.runtime.checks import check_offsets, may_read


class Request(NamedTuple):
    out: Tensor  # [B, T, Hv, V]
    slots: Tensor  # [N]
    parents: Tensor | None  # [N, tokens]
    draft: bool

    def longest_draft(self, pool: Storage) -> int:
        return (
            pool.max_draft if self.parents is None else min(pool.max_draft, self.parents.shape[1])
        )


def unpacked(fields: tuple[Any, ...]) -> tuple[Storage, Request]:
    """An operator takes the fields of both."""
    count = len(Storage._fields)
    return Storage(*fields[:count]), Request(*fields[count:])


def check_read(pool: Storage, slots: Tensor) -> None:
    if may_read(slots):
        check_range("slots", slots, pool.spare_slot)


def check_written(pool: Storage, slots: Tensor, *_: Any) -> None:
    if may_read(slots):
        check_range("slots", slots, pool.spare_slot)
        check_distinct("slots", slots.tolist(), 0)


def check_commit(pool: Storage, slots: Tensor, accepted: Tensor) -> None:
    check_written(pool, slots)
    if may_read(slots):
        wrong = (accepted < -1) | (accepted >= pool.marks[slots.clamp(min=0), 0, DRAFTED])
        refuse(
            "accepted_token", "-1 or a token of the slot's draft", accepted, wrong & (slots >= 0)
        )


def check_served(p: Problem, *fields: Any) -> None:
    pool, r = unpacked(fields)
    if not may_read(p.qkv):
        return
    check_offsets(p.cu_seqlens, p.qkv.shape[1])
    lengths = [p.qkv.shape[1]] * len(r.slots)
    if p.cu_seqlens is not None:
        given = p.cu_seqlens.diff()
        lengths, longest = given.tolist(), r.longest_draft(pool)
        if r.draft:
            expected = f"drafts of at most {longest} tokens (max_draft, or the width of parents)"
            refuse("cu_seqlens", expected, given, (given > longest) & (r.slots >= 0))
    check_range("slots", r.slots, pool.spare_slot)
    check_distinct("slots", compress(r.slots.tolist(), lengths), 0)
    if r.parents is not None:
        check_parents("parents", r.parents, lengths, r.slots >= 0)
