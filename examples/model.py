"""A small byte-level language model, with a choice of linear-attention layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastweight

BYTES = 256
CONVOLUTION = 4
SLOTS = 32


class Memory(NamedTuple):
    """All that a layer remembers of the past."""

    recent: Tensor  # [B, CONVOLUTION - 1, channels]: the convolution's last inputs
    state: Any  # as the operator returns it


class Mixer(nn.Module):
    """A projection, a short convolution, an operator, and a gated norm of its output."""

    def __init__(self, width: int, heads: int, *controls: int) -> None:
        """`controls` are the widths of the operator's other inputs."""
        super().__init__()
        self.heads, self.widths = heads, [3 * width, width, *controls]
        self.project = nn.Linear(width, sum(self.widths), bias=False)
        self.taps = nn.Parameter(torch.randn(CONVOLUTION, 3 * width) / CONVOLUTION)
        self.norm = nn.RMSNorm(width // heads, eps=1e-6)
        self.output = nn.Linear(width, width, bias=False)

    def projections(self, x: Tensor) -> tuple[Tensor, ...]:
        """q, k and v before the convolution, the output's gate, and the controls."""
        return self.project(x).split(self.widths, -1)

    def split_heads(self, mixed: Tensor) -> tuple[Tensor, ...]:
        """q, k and v from the convolution's result."""
        return F.silu(mixed).unflatten(-1, (3, self.heads, -1)).unbind(2)

    def operate(self, qkv: tuple[Tensor, ...], controls: list[Tensor], **states: Any) -> Any:
        raise NotImplementedError

    def finish(self, o: Tensor, gate: Tensor) -> Tensor:
        return self.output(self.norm(o.float()).flatten(2) * F.silu(gate))

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        batch, tokens, width = x.shape
        qkv, gate, *controls = self.projections(x)
        recent = memory.recent if memory else qkv.new_zeros(batch, CONVOLUTION - 1, 3 * width)
        history = torch.cat([recent, qkv], dim=1)
        mixed = history[:, :tokens] * self.taps[0]
        for shift in range(1, CONVOLUTION):
            mixed = mixed.addcmul(history[:, shift : shift + tokens], self.taps[shift])
        o, state = self.operate(
            *(self.split_heads(mixed), controls),
            initial_state=memory.state if memory else None,
            output_final_state=True,
        )
        return self.finish(o, gate), Memory(history[:, tokens:], state)


class GatedDeltaNet(Mixer):
    """The token mixer of Qwen3-Next, in small."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, heads, heads)
        self.A_log = nn.Parameter(torch.linspace(-2.0, 1.0, heads))
        self.dt_bias = nn.Parameter(torch.full((heads,), -2.0))

    @property
    def options(self) -> dict[str, Any]:
        """The norms and gate activations are left to the kernels."""
        return {
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_beta_sigmoid_in_kernel": True,
        }

    def operate(self, qkv: tuple[Tensor, ...], controls: list[Tensor], **states: Any) -> Any:
        q, k, v, g, beta = *qkv, *controls
        return fastweight.chunk_gated_delta_rule(q, k, v, g, beta, **states, **self.options)


class DiagonalMixer(Mixer):
    """Each of a head's `channels` has a decay of its own. They start from slow to fast.

    The `fused_recurrent` operators serve training too: they take long sequences by chunks.
    """

    def __init__(self, width: int, heads: int, channels: int) -> None:
        super().__init__(width, heads, heads * channels)
        self.rate = nn.Parameter(torch.linspace(-4.0, 1.0, channels).repeat(heads, 1))

    def log_decay(self, controls: list[Tensor]) -> Tensor:
        return -F.softplus(controls[0].unflatten(-1, self.rate.shape) + self.rate)


class GLA(DiagonalMixer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, width // heads)

    def operate(self, qkv: tuple[Tensor, ...], controls: list[Tensor], **states: Any) -> Any:
        q, k, v = qkv
        return fastweight.fused_recurrent_gla(q, k, v, self.log_decay(controls), **states)


class RWKV6(DiagonalMixer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, width // heads)
        self.bonus = nn.Parameter(torch.ones_like(self.rate))

    def operate(self, qkv: tuple[Tensor, ...], controls: list[Tensor], **states: Any) -> Any:
        r, k, v, w = *qkv, self.log_decay(controls)
        return fastweight.fused_recurrent_rwkv6(r, k, v, w, self.bonus, **states)


class GSA(DiagonalMixer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, SLOTS)

    def operate(self, qkv: tuple[Tensor, ...], controls: list[Tensor], **states: Any) -> Any:
        q, k, v, g = *qkv, self.log_decay(controls)
        return fastweight.fused_recurrent_gsa(q, k, v, -g.expm1(), g, scale=1, **states)


MIXERS = {"gdn": GatedDeltaNet, "gla": GLA, "rwkv6": RWKV6, "gsa": GSA}


class Block(nn.Module):
    def __init__(self, mixer: Mixer, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.mixer = mixer
        self.mlp = nn.Sequential(
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        mixed, remembered = self.mixer(self.norm(x), memory)
        x = x + mixed
        return x + self.mlp(x), remembered


class LanguageModel(nn.Module):
    def __init__(
        self, width: int = 128, heads: int = 2, layers: int = 2, mixer: str = "gdn"
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(
            Block(MIXERS[mixer](width, heads), width) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES))

    def forward(
        self, text: Tensor, past: list[Memory] | None = None
    ) -> tuple[Tensor, list[Memory]]:
        """The logits of each next byte, and what a later call needs in order to continue."""
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
            x, memories = self.embed(text), []
            for layer, block in enumerate(self.blocks):
                x, memory = block(x, past[layer] if past else None)
                memories.append(memory)
            return self.head(x).float(), memories
