"""Cases of the convolution, the gated norm and the mixer, and their seeded inputs."""

import functools
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from fastweight.reference import layer as reference
from fastweight.testing.accuracy import MIXER_STATES, DifferentiableCase
from fastweight.testing.inputs import DTYPES, Arguments, Noise, describe_lengths

CONVOLUTION, NORM, MIXER = "causal_conv1d", "rms_norm_gated", "gated_delta_mixer"


@dataclass(frozen=True)
class LayerCase(DifferentiableCase):
    """A call of `function` as a layer of these sizes makes it."""

    function: str
    lengths: tuple[int, ...]
    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128
    dtype: str = "bf16"
    packed: bool = True  # else the lengths are equal, and a dense batch
    state_v_first: bool = False
    width: int = 4
    states: bool = True  # and the convolution's bias, which the published models lack
    fused: bool = True  # as in a `DeltaCase`. The mixer always is
    channel_gate: bool = False  # KDA
    model = "gdn"

    @property
    def reference(self) -> Any:
        return getattr(reference, self.function)

    @property
    def slack(self) -> int:  # type: ignore[override]
        """The mixer rounds between its three operators."""
        return 2 if self.function == MIXER and self.dtype in ("bf16", "fp16") else 1

    def __str__(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads}"
        flags = {
            f"dims {self.key_dim}/{self.value_dim}": (self.key_dim, self.value_dim) != (128, 128),
            f"width {self.width}": self.width != 4,
            self.dtype: self.dtype != "bf16",
            "kda": self.channel_gate,
            "dense": not self.packed,
            "v-first": self.state_v_first,
            "stateless": not self.states and self.function != NORM,
        }
        shown = [word for word, holds in flags.items() if holds]
        return " ".join([self.function, heads, describe_lengths(self.lengths), *shown])

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Activations have the case's dtype, and weights are fp32 at least."""
        dtype, number, heads = DTYPES[self.dtype], len(self.lengths), self.value_heads
        randn = functools.partial(
            Noise(seed, device), dtype=torch.promote_types(dtype, torch.float32)
        )
        tokens = (1, sum(self.lengths)) if self.packed else (number, self.lengths[0])
        norm_weight, values = 1 + randn(self.value_dim) / 4, (*tokens, heads, self.value_dim)
        if self.function == NORM:
            x, gate = (randn(*values).to(dtype) for _ in range(2))
            return {"x": x, "gate": gate, "weight": norm_weight}
        channels = 2 * self.key_heads * self.key_dim + heads * self.value_dim
        x, weight = randn(*tokens, channels).to(dtype), randn(channels, self.width) / 2
        bias, history = randn(channels) / 4, randn(number, channels, self.width - 1).to(dtype)
        options: Arguments = {"output_final_state": self.states}
        if self.packed:
            options["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], device=device)
        if self.function == CONVOLUTION:
            options |= {"bias": bias, "initial_state": history} if self.states else {}
            return {"x": x, "weight": weight, "activation": "silu", **options}
        if self.states:
            dims = (self.key_dim, self.value_dim)[:: -1 if self.state_v_first else 1]
            options |= dict(zip(MIXER_STATES, (history, randn(number, heads, *dims)), strict=True))
            options["conv_bias"] = bias
        gates = (heads, self.key_dim)[: 1 + self.channel_gate]
        return {
            "qkv": x,
            "z": randn(*values).to(dtype),
            "a": randn(*tokens, *gates).to(dtype),
            "b": randn(*tokens, heads).to(dtype),
            "conv_weight": weight,
            "A_log": randn(heads) - 3,
            "dt_bias": randn(*gates).flatten(),
            "norm_weight": norm_weight,
            "key_dim": self.key_dim,
            "state_v_first": self.state_v_first,
            **options,
        }
