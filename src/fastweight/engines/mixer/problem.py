"""One call of the mixer, and the calls of the three operators that it is made of."""

from typing import NamedTuple

from torch import Tensor

from fastweight.engines.conv import problem as conv
from fastweight.engines.delta import problem as delta
from fastweight.engines.norm import problem as norm


class Problem(NamedTuple):
    """Checked arguments. The first eleven are differentiable, in the order of `Gradients`."""

    qkv: Tensor  # [B, T, 2 * Hk * K + Hv * V]
    z: Tensor  # [B, T, Hv, V]
    a: Tensor  # [B, T, Hv] or [B, T, Hv, K], raw if there is an A_log
    b: Tensor  # [B, T, Hv]
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    norm_weight: Tensor | None
    conv_state: Tensor | None
    recurrent_state: Tensor | None
    cu_seqlens: Tensor | None
    ages: Tensor | None  # as the convolution has them
    key_heads: int
    key_dim: int
    scale: float | None
    beta_ceiling: int
    eps: float
    silu: bool  # of the norm's gate
    state_v_first: bool
    batch_invariant: bool | None
    lower_bound: float | None
    keeps_states: bool  # whether the rule keeps some for its gradients

    @property
    def flops(self) -> int:
        return self.convolution().flops + 6 * self.z.numel() * self.key_dim

    def convolution(self) -> conv.Problem:
        """It leaves q and k with unit length."""
        tensors = self.qkv, self.conv_weight, self.conv_bias, self.conv_state, self.cu_seqlens
        heads = 2 * self.key_heads, self.key_dim
        return conv.Problem(*tensors, self.ages, True, *heads, self.batch_invariant)

    def rule(self, convolved: Tensor) -> delta.Problem:
        """It reads views of the convolution's output."""
        keys = self.key_heads * self.key_dim
        shape = *self.z.shape[:2], self.key_heads, self.key_dim
        return delta.Problem(
            q=convolved[:, :, :keys].reshape(shape),
            k=convolved[:, :, keys : 2 * keys].reshape(shape),
            v=convolved[:, :, 2 * keys :].reshape(self.z.shape),
            g=self.a,
            beta=self.b,
            initial_state=self.recurrent_state,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            cu_seqlens=self.cu_seqlens,
            scale=self.scale,
            beta_ceiling=self.beta_ceiling,
            state_v_first=self.state_v_first,
            batch_invariant=self.batch_invariant,
            lower_bound=self.lower_bound,
        )

    def norm(self, o: Tensor) -> norm.Problem:
        options = self.eps, self.silu, self.batch_invariant
        return norm.Problem(o, self.z, self.norm_weight, self.cu_seqlens, *options)

    def empty_results(self, want_final_state: bool) -> tuple[Tensor | None, ...]:
        """The output, both states, and what the backward pass needs of the rule."""
        convolved, conv_state = self.convolution().empty_results(want_final_state)
        rule = self.rule(convolved)
        o, recurrent_state = rule.empty_results(want_final_state)
        kept = rule.empty_kept_states() if self.keeps_states else None
        return o.new_empty(o.shape), conv_state, recurrent_state, o, kept


class Gradients(NamedTuple):
    """Contiguous gradients in their inputs' dtypes. An absent input has none."""

    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    norm_weight: Tensor | None
    conv_state: Tensor | None
    recurrent_state: Tensor | None
