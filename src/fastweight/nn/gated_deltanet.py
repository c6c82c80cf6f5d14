"""A whole Gated DeltaNet layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastweight.distributed import chunk_gated_delta_rule
from fastweight.distributed.shard import Group
from fastweight.nn.foreign import read_layer
from fastweight.nn.parts import Device, GatedRMSNorm, ShortConvolution, check_lengths_have_group
from fastweight.ops.mixer import MixerState, gated_delta_mixer, state_pair
from fastweight.runtime.checks import check_count, check_tensor, fail

_RATES, _TIME_STEPS = (0.01, 16.0), (0.001, 0.1)  # the ranges that they are drawn from


class GatedDeltaNet(nn.Module):
    """Projections around `gated_delta_mixer`. Parameters have Qwen3.5's names and layout.

    Args:
        hidden_size: the channels of the input and the output.
        key_heads, value_heads: the second is a multiple of the first.
        key_dim, value_dim: the channels of one head.
        conv_width, conv_bias: those of the short convolution.
        allow_neg_eigval: let beta reach 2.
        activation, eps: those of the gated norm.
    """

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        conv_width: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        activation: str = "silu",
        eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.key_heads, self.value_heads = hidden_size, key_heads, value_heads
        self.key_dim, self.value_dim, self.allow_neg_eigval = key_dim, value_dim, allow_neg_eigval
        for name in "hidden_size", "key_heads", "value_heads", "key_dim", "value_dim":
            check_count(name, getattr(self, name))
        check_count("conv_width", conv_width)
        if value_heads % key_heads:
            raise fail("value_heads", f"a multiple of the {key_heads} key heads", value_heads)
        keys, values = key_heads * key_dim, value_heads * value_dim
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj_qkv = nn.Linear(hidden_size, 2 * keys + values, bias=False, **place)
        self.in_proj_z = nn.Linear(hidden_size, values, bias=False, **place)
        self.in_proj_a = nn.Linear(hidden_size, value_heads, bias=False, **place)
        self.in_proj_b = nn.Linear(hidden_size, value_heads, bias=False, **place)
        self.conv1d = ShortConvolution(2 * keys + values, conv_width, bias=conv_bias, **place)
        self.A_log = nn.Parameter(torch.empty(value_heads, **place))
        self.dt_bias = nn.Parameter(torch.empty(value_heads, **place))
        self.norm = GatedRMSNorm(value_dim, eps=eps, activation=activation, **place)
        self.out_proj = nn.Linear(values, hidden_size, bias=False, **place)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `A_log` and `dt_bias` as Mamba-2 does. Each submodule resets its own parameters."""
        rates = torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*_RATES)
        steps = torch.empty_like(rates).uniform_(*map(math.log, _TIME_STEPS)).exp()
        self.A_log.copy_(rates.log())
        self.dt_bias.copy_(steps.expm1().log())  # whose softplus is the step

    @classmethod
    def from_layer(cls, module: nn.Module) -> "GatedDeltaNet":
        """With the sizes, and copies of the weights, of such a layer of transformers or fla.

        Raises:
            ValueError: if it is no such layer, or has a part that this one lacks.
        """
        options, weights = read_layer(module)
        layer = cls(**options, device="meta")
        layer.load_state_dict(weights, assign=True)
        return layer.train(module.training)

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        initial_state: MixerState | None = None,
        output_final_state: bool = False,
        group: Group = None,
        lengths: Sequence[int] | None = None,
    ) -> tuple[Tensor, MixerState]:
        """From `[B, T, hidden_size]` to the same, with `gated_delta_mixer`'s states and packing.

        With a `group`, x is this rank's run of tokens, as in `fastweight.distributed`.
        """
        check_tensor("x", x, "B, T, hidden_size", (None, None, self.hidden_size))
        check_lengths_have_group(lengths, group)
        qkv, a, b = self.in_proj_qkv(x), self.in_proj_a(x), self.in_proj_b(x)
        z = self.in_proj_z(x).unflatten(2, (self.value_heads, self.value_dim))
        batch: dict[str, Any] = {"cu_seqlens": cu_seqlens, "output_final_state": output_final_state}
        if group is None:
            y, state = gated_delta_mixer(
                *(qkv, z, a, b, self.conv1d.weight.squeeze(1)),
                *(self.A_log, self.dt_bias, self.norm.weight),
                conv_bias=self.conv1d.bias,
                key_dim=self.key_dim,
                allow_neg_eigval=self.allow_neg_eigval,
                activation=self.norm.activation,
                eps=self.norm.eps,
                initial_state=initial_state,
                **batch,
            )
        else:
            batch |= {"group": group, "lengths": lengths}
            o, state = self._across_ranks(qkv, a, b, state_pair(initial_state), batch)
            y = self.norm(o, z)
        return self.out_proj(y.flatten(2)), state

    def _across_ranks(
        self, qkv: Tensor, a: Tensor, b: Tensor, states: MixerState, batch: dict[str, Any]
    ) -> tuple[Tensor, MixerState]:
        convolved, conv_state = self.conv1d(qkv, initial_state=states[0], **batch)
        keys = self.key_heads * self.key_dim
        q, k, v = convolved.split([keys, keys, self.value_heads * self.value_dim], 2)
        o, recurrent_state = chunk_gated_delta_rule(
            q.unflatten(2, (self.key_heads, self.key_dim)),
            k.unflatten(2, (self.key_heads, self.key_dim)),
            v.unflatten(2, (self.value_heads, self.value_dim)),
            a,
            b,
            initial_state=states[1],
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            **batch,
        )
        return o, (conv_state, recurrent_state)
