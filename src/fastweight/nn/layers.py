"""Whole layers: projections around `gated_delta_mixer`."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastweight.distributed import chunk_gated_delta_rule, chunk_kda
from fastweight.distributed.shard import Group
from fastweight.engines.mixer.projection import project
from fastweight.nn.foreign import Weights, read_gated_deltanet, read_kda
from fastweight.nn.parts import Device, GatedRMSNorm, ShortConvolution, check_lengths_have_group
from fastweight.ops.delta_arguments import checked_bound
from fastweight.ops.mixer import MixerState, gated_delta_mixer, state_pair
from fastweight.ops.pool import StatePool
from fastweight.ops.pooled_mixer import serve_gated_delta_mixer
from fastweight.runtime.checks import check_count, check_tensor, fail

_TIME_STEPS = 0.001, 0.1  # the range that they are drawn from
_Self = TypeVar("_Self", bound="_Layer")


def _projection(
    inputs: int, outputs: int, place: dict[str, Any], rank: int | None = None, bias: bool = False
) -> nn.Module:
    if rank is None:
        return nn.Linear(inputs, outputs, bias, **place)
    down, up = _projection(inputs, rank, place), _projection(rank, outputs, place, bias=bias)
    return nn.Sequential(OrderedDict(down=down, up=up))


class _Layer(nn.Module):
    _per_channel: bool
    _read: Callable[[Any], tuple[dict[str, Any], Weights]]

    def __init__(
        self,
        sizes: tuple[int, int, int, int, int],
        place: dict[str, Any],
        *,
        conv_width: int,
        conv_bias: bool,
        allow_neg_eigval: bool,
        activation: str,
        eps: float,
        gate_rank: int | None = None,
        gate_bias: bool = False,
        lower_bound: float | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.key_heads, self.value_heads, self.key_dim, self.value_dim = sizes
        for name in "hidden_size", "key_heads", "value_heads", "key_dim", "value_dim":
            check_count(name, getattr(self, name))
        check_count("conv_width", conv_width)
        if gate_rank is not None:
            check_count("gate_rank", gate_rank)
        hidden, key_heads, heads, key_dim, value_dim = sizes
        if heads % key_heads:
            raise fail("value_heads", f"a multiple of the {key_heads} key heads", heads)
        self.allow_neg_eigval, self.lower_bound = allow_neg_eigval, checked_bound(lower_bound)
        keys, values = key_heads * key_dim, heads * value_dim
        gates = heads * key_dim if self._per_channel else heads
        self.in_proj_qkv = _projection(hidden, 2 * keys + values, place)
        self.in_proj_z = _projection(hidden, values, place, gate_rank, gate_bias)
        self.in_proj_a = _projection(hidden, gates, place, gate_rank)
        self.in_proj_b = _projection(hidden, heads, place)
        self.conv1d = ShortConvolution(2 * keys + values, conv_width, bias=conv_bias, **place)
        self.A_log = nn.Parameter(torch.empty(heads, **place))
        self.dt_bias = nn.Parameter(torch.empty(gates, **place))
        self.norm = GatedRMSNorm(value_dim, eps=eps, activation=activation, **place)
        self.out_proj = _projection(values, hidden, place)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `A_log` and `dt_bias` as published. Each submodule resets its own parameters."""
        rates = torch.ones_like(self.A_log, dtype=torch.float32)
        if self.lower_bound is None:
            rates.uniform_(1 if self._per_channel else 0.01, 16)
        steps = torch.empty_like(self.dt_bias, dtype=torch.float32)
        steps.uniform_(*map(math.log, _TIME_STEPS)).exp_()
        self.A_log.copy_(rates.log())
        self.dt_bias.copy_(steps.expm1().log())  # whose softplus is the step

    @classmethod
    def from_layer(cls: type[_Self], module: nn.Module) -> _Self:
        """With the sizes, and copies of the weights, of such a layer of transformers or fla.

        Raises:
            ValueError: if it is no such layer, or has a part that this one lacks.
        """
        options, weights = cls._read(module)
        options["device"] = "meta"
        layer = cls(**options)
        layer.load_state_dict(weights, assign=True)
        return layer.train(module.training)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """qkv, z, a and b."""
        check_tensor("x", x, "B, T, hidden_size", (None, None, self.hidden_size))
        qkv, a, b = self.in_proj_qkv(x), self.in_proj_a(x), self.in_proj_b(x)
        z = self.in_proj_z(x).unflatten(2, (self.value_heads, self.value_dim))
        if self._per_channel:
            a = a.unflatten(2, (self.value_heads, self.key_dim))
        return qkv, z, a, b

    def _of_mixer(self) -> dict[str, Any]:
        return {
            "conv_weight": self.conv1d.weight.squeeze(1),
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "norm_weight": self.norm.weight,
            "conv_bias": self.conv1d.bias,
            "key_dim": self.key_dim,
            "lower_bound": self.lower_bound,
            "allow_neg_eigval": self.allow_neg_eigval,
            "activation": self.norm.activation,
            "eps": self.norm.eps,
        }

    def new_pool(
        self,
        slots: int,
        *,
        max_draft: int = 0,
        dtype: torch.dtype | None = None,
        conv_dtype: torch.dtype | None = None,
    ) -> StatePool:
        """On the layer's device. States are fp32 at least, and inputs like the weights."""
        weight = self.conv1d.weight
        return StatePool(
            *(slots, self.key_heads, self.value_heads, self.key_dim, self.value_dim),
            conv_width=weight.shape[2],
            channel_gate=self._per_channel,
            max_draft=max_draft,
            dtype=dtype or torch.promote_types(weight.dtype, torch.float32),
            conv_dtype=conv_dtype or weight.dtype,
            device=weight.device,
        )

    @torch.no_grad()
    def serve(
        self,
        x: Tensor,
        pool: StatePool,
        slots: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        draft: bool = False,
        parents: Tensor | None = None,
    ) -> Tensor:
        """`forward` from and into a pool, as in `serve_gated_delta_mixer`. It has no gradients."""
        batch: dict[str, Any] = {"cu_seqlens": cu_seqlens, "draft": draft, "parents": parents}
        qkv, z, a, b = self._project(x)
        y = serve_gated_delta_mixer(
            qkv, z, a, b, **self._of_mixer(), pool=pool, slots=slots, **batch
        )
        return self.out_proj(y.flatten(2))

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
        qkv, z, a, b = self._project(x)
        check_lengths_have_group(lengths, group)
        batch: dict[str, Any] = {"cu_seqlens": cu_seqlens, "output_final_state": output_final_state}
        if group is None:
            y, state = gated_delta_mixer(
                qkv, z, a, b, **self._of_mixer(), initial_state=initial_state, **batch
            )
            return project(self.out_proj, y), state
        batch |= {"group": group, "lengths": lengths}
        o, state = self._across_ranks(qkv, a, b, state_pair(initial_state), batch)
        return self.out_proj(self.norm(o, z).flatten(2)), state

    def _across_ranks(
        self, qkv: Tensor, a: Tensor, b: Tensor, states: MixerState, batch: dict[str, Any]
    ) -> tuple[Tensor, MixerState]:
        convolved, conv_state = self.conv1d(qkv, initial_state=states[0], **batch)
        keys = self.key_heads * self.key_dim
        q, k, v = convolved.split([keys, keys, self.value_heads * self.value_dim], 2)
        rule: Any = chunk_kda if self._per_channel else chunk_gated_delta_rule
        o, recurrent_state = rule(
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
            lower_bound=self.lower_bound,
            **batch,
        )
        return o, (conv_state, recurrent_state)


class GatedDeltaNet(_Layer):
    """A layer with one gate for each head. Parameters have Qwen3.5's names and layout.

    Args:
        hidden_size: the channels of the input and the output.
        key_heads, value_heads: the second is a multiple of the first.
        key_dim, value_dim: the channels of one head.
        conv_width, conv_bias: those of the short convolution.
        allow_neg_eigval: let beta reach 2.
        activation, eps: those of the gated norm.
    """

    _per_channel, _read = False, staticmethod(read_gated_deltanet)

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
        super().__init__(
            (hidden_size, key_heads, value_heads, key_dim, value_dim),
            {"device": device, "dtype": dtype},
            conv_width=conv_width,
            conv_bias=conv_bias,
            allow_neg_eigval=allow_neg_eigval,
            activation=activation,
            eps=eps,
        )


class KimiDeltaAttention(_Layer):
    """A layer with a gate for each key channel. It has the arguments of `GatedDeltaNet`, and:

    Args:
        gate_rank: the rank of the projections to the decay and to the norm's gate. None is full.
        gate_bias: whether the second of those has a bias.
        lower_bound: that of the log decay, as in `gated_delta_mixer`.
    """

    _per_channel, _read = True, staticmethod(read_kda)

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        gate_rank: int | None = 128,
        gate_bias: bool = False,
        lower_bound: float | None = None,
        conv_width: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        activation: str = "sigmoid",
        eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            (hidden_size, key_heads, value_heads, key_dim, value_dim),
            {"device": device, "dtype": dtype},
            conv_width=conv_width,
            conv_bias=conv_bias,
            allow_neg_eigval=allow_neg_eigval,
            activation=activation,
            eps=eps,
            gate_rank=gate_rank,
            gate_bias=gate_bias,
            lower_bound=lower_bound,
        )
