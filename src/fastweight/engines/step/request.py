"""What the step engine is asked for, beside a problem's tokens."""

from typing import NamedTuple

from torch import Tensor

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
