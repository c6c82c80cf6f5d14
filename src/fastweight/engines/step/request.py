"""What the step engine is asked for beside a problem's tokens, and checks of its index values."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.checks import check_gates, check_offsets, fail, may_read
from fastweight.runtime.op import Size

MAX_TREE = 64  # tokens that the kernels can follow parents among: the bits of a mask
PER_SEQUENCE = "slots", "resume", "rows", "parents", "accepted"  # of a request
OF_UPDATES = "updates", "keys", "log_gates"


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
    spare_tokens: bool = False  # unread. Exported programs pass it
    # What each token does to the state, `S ← exp(g) S + k uᵀ`, at the `[N]` rows.
    updates: Tensor | None = None  # [rows, steps, Hv, V]
    keys: Tensor | None = None  # [rows, steps, Hv, K]
    log_gates: Tensor | None = None  # [rows, steps, Hv]

    @property
    def token_states(self) -> Tensor | None:
        """Where `rows` point, as `[rows, steps, ...]`."""
        if not self.rows_are_slots:
            return self.snapshots
        return None if self.pool is None else self.pool[:, None]

    @property
    def rows_are_slots(self) -> bool:
        return self.rows is not None and self.snapshots is None and self.updates is None

    @property
    def first_row(self) -> int:
        return self.first_slot if self.snapshots is None else 0

    @property
    def writes_pool(self) -> bool:
        return self.writes_back or self.rows_are_slots


def refuse(name: str, expected: str, values: Tensor, wrong: Tensor) -> None:
    if wrong.any():
        position = wrong.nonzero()[0].tolist()
        raise fail(name, expected, f"{int(values[tuple(position)])} at {position}")


def check_range(name: str, indices: Tensor, count: int) -> None:
    if (
        max(indices.flatten().tolist() if indices.ndim > 1 else indices.tolist(), default=-1)
        >= count
    ):
        refuse(name, f"indices below {count}", indices, indices >= count)


def check_distinct(name: str, indices: Iterable[int], first: int) -> None:
    """Those below `first` are padding."""
    written = [index for index in indices if index >= first]
    if len(set(written)) < len(written):
        twice = min(index for index, count in Counter(written).items() if count > 1)
        raise fail(name, "distinct indices to write", f"{twice} twice")


def _within(lengths: list[int], table: Tensor) -> Tensor:
    """The columns of a table that stand for a token."""
    return torch.arange(table.shape[1]) < torch.tensor(lengths)[:, None]


def check_parents(name: str, parents: Tensor, lengths: list[int], real: Tensor | None) -> None:
    """Those of the `real` sequences: SGLang leaves the rows of padding unwritten."""
    parents, token = parents.cpu(), torch.arange(parents.shape[1])
    wrong = ((parents < -1) | (parents >= token)) & (token > 0) & _within(lengths, parents)
    wrong = wrong if real is None else wrong & real.cpu()[:, None]
    refuse(name, "-1 or an earlier token", parents, wrong)


def check_indices(p: Problem, r: Request) -> None:
    """Where that costs no synchronisation, or `FASTWEIGHT_CHECK=1` asks for it."""
    if not may_read(p.v):
        return
    tokens = p.v.shape[1]
    check_offsets(p.cu_seqlens, tokens)
    lengths = [tokens] * p.sequences
    if p.cu_seqlens is not None:
        lengths = p.cu_seqlens.diff().tolist()
        if r.longest is not None and max(lengths, default=0) > (longest := int(r.longest)):
            bounds = "cache_steps, max_seqlen, or the width of retrieve_parent_token"
            given = torch.tensor(lengths)
            refuse("cu_seqlens", f"lengths of at most {longest} ({bounds})", given, given > longest)

    active = [length > 0 for length in lengths]
    if r.accepted is not None:
        accepted = r.accepted.cpu()
        wrong = (accepted < -1) | (accepted >= torch.tensor(lengths))
        refuse("accepted_token", "-1 or a token of the sequence", accepted, wrong)
        active = (accepted >= 0).tolist()
    if r.parents is not None:
        real = None if r.slots is None or r.slots.ndim > 1 else r.slots >= r.first_slot
        check_parents("retrieve_parent_token", r.parents, lengths, real)

    if r.pool is not None and r.slots is not None:
        if r.resume is not None:
            resume, columns = r.resume.cpu(), r.slots.shape[1]
            wrong = ((resume < 1) | (resume > columns)) & torch.tensor(active, dtype=torch.bool)
            refuse("num_accepted_tokens", f"1 to {columns}", resume, wrong)
        name = "ssm_state_indices" if r.skips_padding else "initial_state_indices"
        check_range(name, r.slots, r.pool.shape[0])
        if r.writes_back:
            check_distinct(name, compress(r.slots.tolist(), active), r.first_slot)
    tables = [x for x in (r.token_states, r.updates) if x is not None]
    if r.rows is not None and tables:
        rows, name = r.rows.cpu(), "intermediate_state_indices"
        used = torch.tensor(active, dtype=torch.bool)
        if rows.ndim == 2:
            used, name = _within(lengths, rows), "ssm_state_indices"
        check_range(name, rows.where(used, -1), min(map(len, tables)))
        check_distinct(name, rows[used].tolist(), r.first_row)


def check_real_gates(p: Problem, r: Request) -> None:
    """Padding may hold anything."""
    real = None
    if r.slots is not None and may_read(p.v):
        real = (r.slots.cpu() >= r.first_slot).reshape(p.sequences, r.slots[:1].numel()).any(1)
    check_gates(p, real=real)
