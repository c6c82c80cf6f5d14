"""A small byte-level language model, with a choice of linear-attention layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastweight
from fastweight.nn import GatedDeltaNet, GatedRMSNorm, KimiDeltaAttention, ShortConvolution

BYTES = 256
SLOTS = 32

State = tuple[Any, Any]  # all that a layer remembers: its convolution's state, and its rule's


class DiagonalLayer(nn.Module):
    """A layer built from the parts. Each of a head's `channels` decays at a rate of its own.

    The `fused_recurrent` operators serve training too: they take long sequences by chunks.
    """

    def __init__(self, width: int, heads: int, channels: int | None = None) -> None:
        super().__init__()
        self.heads, channels = heads, channels or width // heads
        self.widths = [3 * width, width, heads * channels]
        self.project = nn.Linear(width, sum(self.widths), bias=False)
        self.convolve = ShortConvolution(3 * width)
        self.rate = nn.Parameter(torch.linspace(-4.0, 1.0, channels).repeat(heads, 1))
        self.norm = GatedRMSNorm(width // heads)
        self.output = nn.Linear(width, width, bias=False)

    def rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Any:
        return fastweight.fused_recurrent_gla(q, k, v, g, **options)

    def forward(self, x: Tensor, initial_state: State | None, **batch: Any) -> tuple[Tensor, State]:
        conv_state, state = initial_state or (None, None)
        qkv, gate, raw = self.project(x).split(self.widths, -1)
        qkv, conv_state = self.convolve(qkv, initial_state=conv_state, **batch)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        g = -F.softplus(raw.unflatten(-1, self.rate.shape) + self.rate)
        o, state = self.rule(q, k, v, g, initial_state=state, **batch)
        return self.output(self.norm(o, gate.view_as(o)).flatten(2)), (conv_state, state)


class RWKV6(DiagonalLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.bonus = nn.Parameter(torch.ones_like(self.rate))

    def rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Any:
        return fastweight.fused_recurrent_rwkv6(q, k, v, g, self.bonus, **options)


class GSA(DiagonalLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, SLOTS)

    def rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Any:
        return fastweight.fused_recurrent_gsa(q, k, v, -g.expm1(), g, scale=1, **options)


LAYERS: dict[str, Callable[[int, int], nn.Module]] = {
    "gdn": lambda width, heads: GatedDeltaNet(width, heads, heads, width // heads, width // heads),
    "kda": lambda width, heads: KimiDeltaAttention(
        width, heads, heads, width // heads, width // heads, gate_rank=32
    ),
    "gla": DiagonalLayer,
    "rwkv6": RWKV6,
    "gsa": GSA,
}


class Block(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.layer = layer
        self.mlp = nn.Sequential(
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor, **options: Any) -> tuple[Tensor, State]:
        y, state = self.layer(self.norm(x), **options)
        x = x + y
        return x + self.mlp(x), state


class LanguageModel(nn.Module):
    def __init__(self, width: int = 128, heads: int = 2, depth: int = 2, kind: str = "gdn") -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(LAYERS[kind](width, heads), width) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES))

    def forward(
        self, text: Tensor, past: list[State] | None = None, **options: Any
    ) -> tuple[Tensor, list[State]]:
        """The logits of each next byte, and the states. `options` go to every layer."""
        x, states = self.embed(text), []
        for index, block in enumerate(self.blocks):
            x, state = block(x, initial_state=past[index] if past else None, **options)
            states.append(state)
        return self.head(x).float(), states
