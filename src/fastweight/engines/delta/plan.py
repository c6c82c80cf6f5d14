"""What a call of the kernels needs that follows from its arguments' metadata alone.

Plans are cached, so the layers of a model work theirs out once per shape. Compiled kernels are
cached apart from them, by less: no length or batch size.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from fastweight.engines.delta.config import Layer
from fastweight.runtime.metadata import Metadata
from fastweight.runtime.steps import count_slots
from fastweight.tiles.scalars import scalar_strides
from fastweight.tiles.sequences import sequence_numbers
from fastweight.tiles.strided import STATE_ROWS, is_readable, layout_of

# Each program writes its tensor descriptors to up to 2 KiB of a buffer that Triton addresses in 32
# bits. A sequence, head and 128 value channels take up to four programs.
_MOST_DESCRIBED = 2**18 - 1


class Batch(NamedTuple):
    sequences: int
    tokens: int  # in a row
    packed: bool
    invariant: bool  # whether a sequence's result may not depend on the others

    @property
    def mean_tokens(self) -> int:
        return self.tokens // (max(self.sequences, 1) if self.packed else 1)


class Plan:
    """Strides as the kernels take them. A back end adds its kernels, grids and workspaces.

    `key` covers a problem's tensors and the two cotangents. `job` names what is asked for, which
    decides the optional arguments. `copies` lists the tensors that must be made contiguous first,
    and the rest of the plan holds only if there are none.
    """

    def __init__(
        self,
        device: torch.device,
        job: str,
        settings: tuple[bool, int | None, bool],
        invariant: bool,
        key: tuple[Any, ...],
    ) -> None:
        tensors = [fields and Metadata(*fields) for fields in key]
        q, k, v, g, beta, initial, _, _, offsets, d_out, d_final = tensors
        self.copies = [
            index
            for index, x in enumerate(tensors)
            if x and not is_readable(x, STATE_ROWS if x is initial or x is d_final else 1)
        ]
        if self.copies:
            return
        (rows, tokens, key_heads, key_dim), (_, _, heads, value_dim) = q.shape, v.shape
        number = offsets.shape[0] - 1 if offsets else rows
        self.batch = Batch(number, tokens, offsets is not None, invariant)
        dims = (value_dim, key_dim) if settings[2] else (key_dim, value_dim)
        self.state_shape = (number, heads, *dims)
        state = Metadata(self.state_shape, (), torch.float32, True).fresh()

        tokenwise = [layout_of(x) for x in (q, k, v, d_out or v)]
        states = [layout_of(x or state, STATE_ROWS) for x in (initial, d_final)]
        self.q, self.k, self.v, self.d_out = (layout.strides for layout in tokenwise)
        self.initial, self.d_final = (layout.strides for layout in states)
        self.new_keys, self.new_values = layout_of(q.fresh()).strides, layout_of(v.fresh()).strides
        self.final = layout_of(state, STATE_ROWS).strides
        self.d_initial = layout_of((initial or state).fresh(), STATE_ROWS).strides
        self.g, self.beta, self.new_gates = map(scalar_strides, (g, beta, g.fresh()))

        aligned = all(layout.fits_copy_engine for layout in tokenwise)
        aligned &= number * heads * -(-value_dim // 128) <= _MOST_DESCRIBED
        self.layer = Layer(key_heads, heads, key_dim, value_dim, q.dtype, *settings, aligned)
        pointers = tuple(x and (x.dtype, x.aligned) for x in tensors)
        units = tuple(layout.unit for layout in tokenwise + states)
        self._plan_kernels(device, job, (job, pointers, units))

    def _plan_kernels(self, device: torch.device, job: str, specialisation: Hashable) -> None:
        """`specialisation` covers all that Triton specialises a kernel on, beside the layer."""
        raise NotImplementedError

    def _plan_chunks(self, chunk: int) -> None:
        number, tokens, packed, _ = self.batch
        self.chunk, self.slots = chunk, count_slots(number, tokens, packed, chunk)
        self.sequences = sequence_numbers(number, tokens, self.slots)
