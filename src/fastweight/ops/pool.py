"""A pool of one layer's states, with a slot for each request."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.pool.operator import COMMIT, READ, WRITE
from fastweight.engines.pool.storage import Storage, new_storage
from fastweight.ops.mixer import MixerState, state_pair
from fastweight.ops.pool_arguments import refuse_gradients_of, row_count
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.checks import FLOATS, INDICES, check_count, check_tensor, fail
from fastweight.runtime.plan import Bundle, planned
from fastweight.runtime.rows import first_rows

Slots = Tensor | Sequence[int]


def checked_slots(slots: Any, pool: Storage, count: int | None = None) -> Tensor:
    """The first `count`, or all."""
    size = None if count is None else row_count(slots, count)
    check_tensor("slots", slots, "N", (size,), INDICES, pool.states.device)
    return slots if count is None else first_rows(slots, count)


@planned
def _commit(pool: "StatePool", slots: Tensor, accepted: Tensor) -> None:
    storage = Storage(*pool._tensors)
    check_tensor("accepted_token", accepted, "N", (None,), INDICES, storage.states.device)
    slots = checked_slots(slots, storage, accepted.shape[0])
    COMMIT(storage, slots, accepted, forced_backend(slots))


@planned
def _read(pool: "StatePool", slots: Tensor) -> tuple[Tensor, Tensor]:
    storage = Storage(*pool._tensors)
    return READ(storage, checked_slots(slots, storage), "torch")


@planned
def _write(pool: "StatePool", slots: Tensor, conv_states: Any, states: Any) -> None:
    storage = Storage(*pool._tensors)
    conv_shape, shape = storage.pair_shapes(checked_slots(slots, storage).shape[0])
    given = {}
    if conv_states is not None:
        given["state[0]"] = conv_states
        check_tensor("state[0]", conv_states, "N, D, W-1", conv_shape, device=slots.device)
    if states is not None:
        given["state[1]"] = states
        check_tensor("state[1]", states, "N, Hv, K, V", shape, device=slots.device)
    refuse_gradients_of(given)
    WRITE(storage, slots, conv_states, states, "torch")


class StatePool(Bundle):
    """The states that `serve_gated_delta_mixer` continues, zero at first. Their layout is private.

    Methods take `slots` as `[N]` integers, of which a negative one is padding. A list is copied to
    the device, so pass a tensor in a CUDA graph.

    Args:
        slots: how many requests it holds.
        key_heads, value_heads, key_dim, value_dim, conv_width: the layer's sizes.
        channel_gate: whether the layer is KDA.
        max_draft: the most tokens of one sequence's draft.
        dtype, conv_dtype: those of the recurrent states, and of the convolution's.

    Raises:
        ValueError: if an argument is wrong. A method that raises has written nothing.
    """

    def __init__(
        self,
        slots: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        conv_width: int = 4,
        channel_gate: bool = False,
        max_draft: int = 0,
        dtype: torch.dtype = torch.float32,
        conv_dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
    ) -> None:
        sizes = {"slots": slots, "key_heads": key_heads, "value_heads": value_heads}
        sizes |= {"key_dim": key_dim, "value_dim": value_dim, "conv_width": conv_width}
        for name, size in sizes.items():
            check_count(name, size)
        if value_heads % key_heads:
            raise fail("value_heads", f"a multiple of the {key_heads} key heads", value_heads)
        if type(max_draft) is not int or max_draft < 0:
            raise fail("max_draft", "an integer of at least 0", repr(max_draft))
        for name, kind in ("dtype", dtype), ("conv_dtype", conv_dtype):
            if kind not in FLOATS:
                raise fail(name, " or ".join(map(str, FLOATS)), repr(kind))
        storage = new_storage(
            slots,
            value_heads,
            (key_dim, value_dim),
            gates=key_dim if channel_gate else 1,
            window=(conv_width - 1, 2 * key_heads * key_dim + value_heads * value_dim),
            max_draft=max_draft,
            dtype=dtype,
            conv_dtype=conv_dtype,
            device=device,
        )
        self._tensors = [*storage]

    def _indices(self, name: str, x: Any) -> Any:
        if not isinstance(x, (list, tuple, range)):
            return x
        if not all(type(index) is int for index in x):
            raise fail(name, "a tensor [N], or a list of integers", x)
        return torch.tensor(x, dtype=torch.long, device=self._tensors[0].device)

    def commit(self, slots: Slots, accepted_token: Slots) -> None:
        """Advance each slot along its draft, from the root to that token. -1 drops the draft."""
        _commit(
            self, self._indices("slots", slots), self._indices("accepted_token", accepted_token)
        )

    def read(self, slots: Slots) -> tuple[Tensor, Tensor]:
        """Copies of the mixer's pair: `[N, D, W − 1]`, and `[N, Hv, K, V]` in fp32 at least."""
        return _read(self, self._indices("slots", slots))

    def write(self, slots: Slots, state: MixerState) -> None:
        """The reverse of `read`. Either of the pair may be None, for zeros."""
        _write(self, self._indices("slots", slots), *state_pair(state, "state"))

    def reset(self, slots: Slots) -> None:
        """Make the slots zero, for new requests."""
        self.write(slots, (None, None))
