"""The modules on either side of a rule."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastweight.distributed.halo import convolve_across_ranks
from fastweight.distributed.shard import Group
from fastweight.ops.layer import (
    CONV_ACTIVATIONS,
    causal_conv1d,
    check_norm_options,
    rms_norm_gated,
)
from fastweight.runtime.checks import check_choice, check_count, fail

Device = torch.device | str | None


class ShortConvolution(nn.Module):
    """`causal_conv1d` with its weights, which are laid out and drawn as a depthwise `Conv1d`'s."""

    def __init__(
        self,
        channels: int,
        width: int = 4,
        *,
        bias: bool = False,
        activation: str | None = "silu",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("channels", channels)
        check_count("width", width)
        check_choice("activation", activation, CONV_ACTIVATIONS)
        self.channels, self.width, self.activation = channels, width, activation
        self.weight = nn.Parameter(torch.empty(channels, 1, width, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.width**-0.5), self.width**-0.5)

    def extra_repr(self) -> str:
        options = f"bias={self.bias is not None}, activation={self.activation!r}"
        return f"{self.channels}, {self.width}, {options}"

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        group: Group = None,
        lengths: Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """With a `group`, x is this rank's run of tokens, as in `fastweight.distributed`."""
        check_lengths_have_group(lengths, group)
        convolve = causal_conv1d if group is None else convolve_across_ranks
        return convolve(
            x,
            self.weight.squeeze(1),
            self.bias,
            activation=self.activation,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            **({} if group is None else {"group": group, "lengths": lengths}),  # type: ignore[arg-type]
        )


def check_lengths_have_group(lengths: object, group: Group) -> None:
    if lengths is not None and group is None:
        raise fail("lengths", "None unless there is a group", repr(lengths))


class GatedRMSNorm(nn.Module):
    """`rms_norm_gated` with its weight, which starts as ones."""

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-6,
        activation: str = "silu",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("channels", channels)
        check_norm_options(eps, activation)
        self.channels, self.eps, self.activation = channels, eps, activation
        self.weight = nn.Parameter(torch.ones(channels, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.channels}, eps={self.eps}, activation={self.activation!r}"

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(x, gate, self.weight, eps=self.eps, activation=self.activation)
