"""What the step engine is asked for beside a problem's tokens, and checks of its index values."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.checks import check_offsets, fail, may_read
from fastweight.runtime.op import Size

MAX_TREE = 64  # tokens that the kernels can follow parents among: the bits of a mask


class Request(NamedTuple):
    """Where states come from, and where results go. States have the problem's layout."""

    out: Tensor | None = None  # [B, T, Hv, V]
    final: Tensor | None = None  # [N, Hv, K, V]
    pool: Tensor | None = None  # [slots, Hv, K, V]
    snapshots: Tensor | None = None  # [rows, steps, Hv, K, V]
    # Without these, sequence n starts from slot n.
    slots: Tensor | None = None  # [N], or [N, columns] with `resume`
    resume: Tensor | None = None  # [N]: the column of `slots`, counted from 1
    # [N] rows of the snapshots. Or [N, tokens] indices, one for each token's state: rows of
    # snapshots with one step, or without those, slots.
    rows: Tensor | None = None
    parents: Tensor | None = None  # [N, at least `longest`]
    accepted: Tensor | None = None  # [N]: the token that counts as a sequence's last
    longest: Size | None = None  # a bound on the lengths of packed sequences
    writes_back: bool = False  # whether the last state replaces the one in the pool
    first_slot: int = 0  # lower slots are padding
    skips_padding: bool = False  # padding then gives zeros, and no snapshots
    spare_tokens: bool = False  # tokens may follow the last sequence. They give zeros

    @property
    def token_states(self) -> Tensor | None:
        """Where `rows` point, as `[rows, steps, ...]`."""
        if self.rows is None or self.snapshots is not None:
            return self.snapshots
        return None if self.pool is None else self.pool[:, None]

    @property
    def first_row(self) -> int:
        return self.first_slot if self.snapshots is None else 0

    @property
    def writes_pool(self) -> bool:
        return self.writes_back or (self.rows is not None and self.snapshots is None)


def _refuse(name: str, expected: str, values: Tensor, wrong: Tensor) -> None:
    if wrong.any():
        position = wrong.nonzero()[0].tolist()
        raise fail(name, expected, f"{int(values[tuple(position)])} at {position}")


def check_range(name: str, indices: Tensor, first: int, count: int, written: bool) -> None:
    _refuse(name, f"indices below {count}", indices, indices >= count)
    if written:
        values, counts = indices[indices >= first].unique(return_counts=True)
        if (counts > 1).any():
            raise fail(name, "distinct indices to write", f"{int(values[counts > 1][0])} twice")


def check_indices(p: Problem, r: Request) -> None:
    """Where that costs no synchronisation, or `FASTWEIGHT_CHECK=1` asks for it."""
    if not may_read(p.v):
        return
    tokens = p.v.shape[1]
    check_offsets(p.cu_seqlens, tokens, r.spare_tokens)
    lengths = torch.full((p.sequences,), tokens)
    if p.cu_seqlens is not None:
        lengths = p.cu_seqlens.cpu().diff()
        if r.longest is not None:
            expected = (
                f"lengths of at most {r.longest} (cache_steps, max_seqlen, or the width of "
                "retrieve_parent_token)"
            )
            _refuse("cu_seqlens", expected, lengths, lengths > int(r.longest))

    active = lengths > 0
    if r.accepted is not None:
        accepted = r.accepted.cpu()
        wrong = (accepted < -1) | (accepted >= lengths)
        _refuse("accepted_token", "-1 or a token of the sequence", accepted, wrong)
        active = accepted >= 0
    if r.parents is not None:
        parents, token = r.parents.cpu(), torch.arange(r.parents.shape[1])
        wrong = ((parents < -1) | (parents >= token)) & (token > 0) & (token < lengths[:, None])
        _refuse("retrieve_parent_token", "-1 or an earlier token", parents, wrong)

    if r.pool is not None and r.slots is not None:
        slots = r.slots.cpu()
        if r.resume is not None:
            resume, columns = r.resume.cpu(), slots.shape[1]
            wrong = ((resume < 1) | (resume > columns)) & active
            _refuse("num_accepted_tokens", f"1 to {columns}", resume, wrong)
        name = "ssm_state_indices" if r.skips_padding else "initial_state_indices"
        check_range(name, slots, r.first_slot, len(r.pool), False)
        if r.writes_back:
            check_range(name, slots.where(active, -1), r.first_slot, len(r.pool), True)
    if r.rows is not None and (states := r.token_states) is not None:
        rows, name = r.rows.cpu(), "intermediate_state_indices"
        if rows.ndim == 2:
            active, name = torch.arange(rows.shape[1]) < lengths[:, None], "ssm_state_indices"
        check_range(name, rows.where(active, -1), r.first_row, len(states), True)
