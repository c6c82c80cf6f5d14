"""What a prefill from a pool is asked for beside a problem's tokens."""

from typing import NamedTuple

from torch import Tensor

from fastweight.runtime.rows import read_rows


class Prefill(NamedTuple):
    """Where states come from, and where results go. States have the problem's layout."""

    out: Tensor  # [B, T, Hv, V]
    pool: Tensor | None = None  # [slots, Hv, K, V]
    slots: Tensor | None = None  # [N]
    continues: Tensor | None = None  # [N] bool: others start from zero, whatever their slots hold
    checkpoints: Tensor | None = None  # [N, Hv, K, V], not rounded to the inputs' dtype
    # [N]: the tokens before each. It is kept if they are a multiple of `CHECKPOINT_SPACING`, at
    # least `least_tokens`, and fewer than the sequence has.
    checkpoint_tokens: Tensor | None = None
    least_tokens: int = 0
    first_slot: int = 0  # lower slots are padding, which starts from zero
    writes_back: bool = True

    def real_slots(self) -> Tensor:
        assert self.pool is not None
        assert self.slots is not None
        return (self.slots >= self.first_slot) & (self.slots < len(self.pool))

    def first_states(self) -> Tensor | None:
        if self.pool is None or self.slots is None:
            return None
        wanted = self.real_slots() if self.continues is None else self.real_slots() & self.continues
        return read_rows(self.pool, self.slots, wanted)
