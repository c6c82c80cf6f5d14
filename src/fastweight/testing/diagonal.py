"""Cases of GLA, RWKV-6 and Gated Slot Attention, and their seeded inputs."""

import functools
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid

import fastweight
from fastweight.testing.accuracy import INITIAL_PAIR, DifferentiableCase, Operator
from fastweight.testing.inputs import DTYPES, Arguments, Noise, describe_lengths


@dataclass(frozen=True)
class DiagonalCase(DifferentiableCase):
    """A call of `chunk_<model>` or `fused_recurrent_<model>`."""

    model: str
    lengths: tuple[int, ...]
    heads: int
    key_dim: int
    value_dim: int
    dtype: str = "bf16"
    group: int = 1  # query heads per head, in GSA
    slots: int = 64  # in GSA
    hard: bool = False  # some gates are far beyond the range of an exponent
    recurrent: bool = False
    packed: bool = False  # else the lengths are equal, and a dense batch
    state_v_first: bool = False
    states: bool = True  # initial and final ones

    @property
    def function(self) -> str:
        return ("fused_recurrent_" if self.recurrent else "chunk_") + self.model

    @property
    def reference(self) -> Operator:
        return getattr(fastweight.reference, self.model)

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.heads * self.group}" if self.group > 1 else str(self.heads)
        words = [self.function, heads, describe_lengths(self.lengths)]
        flags = {
            f"dims {self.key_dim}/{self.value_dim}": True,
            f"slots {self.slots}": self.model == "gsa" and self.slots != 64,
            self.dtype: self.dtype != "bf16",
            "hard": self.hard,
            "v-first": self.state_v_first,
            "stateless": not self.states,
        }
        return " ".join(words + [word for word, shown in flags.items() if shown])

    @property
    def _states(self) -> dict[str, tuple[int, int]]:
        if self.model != "gsa":
            return {"initial_state": (self.key_dim, self.value_dim)}
        shapes = (self.key_dim, self.slots), (self.slots, self.value_dim)
        return dict(zip(INITIAL_PAIR, shapes, strict=True))

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Normal q, k, v and initial states, and gates in the dtype of q, as the models have."""
        dtype = DTYPES[self.dtype]
        randn = functools.partial(
            Noise(seed, device), dtype=torch.promote_types(dtype, torch.float32)
        )
        number = len(self.lengths)
        tokens = (1, sum(self.lengths)) if self.packed else (number, self.lengths[0])
        q = randn(*tokens, self.heads * self.group, self.key_dim)
        k, v = (randn(*tokens, self.heads, dim) for dim in (self.key_dim, self.value_dim))
        noise = randn(*tokens, self.heads, self.slots if self.model == "gsa" else self.key_dim)
        if self.hard:
            g = -(2 * noise - 1).exp()
        elif self.model == "rwkv6":
            g = -(noise - 2).exp()
        else:
            g = logsigmoid(noise) / (8 if self.model == "gsa" else 16)
        tensors = {"q": q, "k": k, "v": v, "g": g}
        if self.model == "rwkv6":
            tensors = {"r": q, "k": k, "v": v, "w": g, "u": randn(self.heads, self.key_dim)}
        elif self.model == "gsa":
            tensors["s"] = -g.expm1()

        arguments: Arguments = {name: x.to(dtype) for name, x in tensors.items()}
        for name, dims in self._states.items() if self.states else ():
            arguments[name] = randn(
                number, self.heads, *(dims[::-1] if self.state_v_first else dims)
            )
        if self.packed:
            arguments["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], device=device)
        if self.state_v_first:
            arguments["state_v_first"] = True
        return arguments | {"output_final_state": self.states}
