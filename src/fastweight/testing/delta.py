"""Cases of the delta rules, and their seeded inputs."""

import functools
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid, normalize

from fastweight import reference
from fastweight.testing.accuracy import DifferentiableCase
from fastweight.testing.inputs import DTYPES, Arguments, Noise, describe_lengths


@dataclass(frozen=True)
class DeltaCase(DifferentiableCase):
    """A call of `chunk_gated_delta_rule` or `chunk_kda`, or of a recurrent form."""

    lengths: tuple[int, ...]
    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128
    dtype: str = "bf16"
    fused: bool = False  # the norm and both gate activations are in the kernel
    packed: bool = True  # else the lengths are equal, and a dense batch
    state_v_first: bool = False
    recurrent: bool = False
    channel_gate: bool = False  # KDA
    lower_bound: float | None = None  # of fused gates
    hard_share: float = 0.0  # of the gates, which then average about -10
    states: bool = True  # an initial and a final one
    reference = staticmethod(reference.gated_delta_rule)

    @property
    def model(self) -> str:
        return "kda" if self.channel_gate else "gdn"

    @property
    def function(self) -> str:
        form = "fused_recurrent" if self.recurrent else "chunk"
        return f"{form}_{'kda' if self.channel_gate else 'gated_delta_rule'}"

    def __str__(self) -> str:
        words = [f"{self.key_heads}/{self.value_heads}", describe_lengths(self.lengths)]
        if (self.key_dim, self.value_dim) != (128, 128):
            words.append(f"dims {self.key_dim}/{self.value_dim}")
        flags = {
            self.dtype: self.dtype != "bf16",
            "kda": self.channel_gate,
            "recurrent": self.recurrent,
            "fused": self.fused,
            "bounded": self.lower_bound is not None,
            f"{self.hard_share:.0%} hard": self.hard_share > 0,
            "dense": not self.packed,
            "v-first": self.state_v_first,
            "stateless": not self.states,
        }
        return " ".join(words + [word for word, shown in flags.items() if shown])

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Unit q and k, mild gates with no decay on every fourth head, and an initial state."""
        dtype = DTYPES[self.dtype]
        randn = functools.partial(
            Noise(seed, device), dtype=torch.promote_types(dtype, torch.float32)
        )
        number, heads = len(self.lengths), self.value_heads
        tokens = (1, sum(self.lengths)) if self.packed else (number, self.lengths[0])
        q, k = (randn(*tokens, self.key_heads, self.key_dim) for _ in "qk")
        v = randn(*tokens, heads, self.value_dim)
        gates = (heads, self.key_dim)[: 1 + self.channel_gate]
        g, beta = randn(*tokens, *gates), randn(*tokens, heads)
        dims = self.key_dim, self.value_dim
        options: Arguments = {}
        if self.states:
            state = randn(number, heads, *(dims[::-1] if self.state_v_first else dims))
            options = {"initial_state": state, "output_final_state": True}
        hard = torch.special.ndtr(randn(*g.shape)) < self.hard_share if self.hard_share else None
        if self.fused:
            g = g if hard is None else g + 200 * hard
            options |= {"A_log": randn(heads) - 3, "dt_bias": randn(*gates).flatten()}
            if self.lower_bound is not None:  # or all gates would be half of it
                options["lower_bound"] = self.lower_bound
                options["A_log"] = (options["A_log"] + 3) / 4
                options["dt_bias"] -= 5
            options |= dict.fromkeys(
                ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"),
                True,
            )
        else:
            q, k = normalize(q, dim=-1), normalize(k, dim=-1)
            g, beta = logsigmoid(g) / 16, beta.sigmoid()
            g[:, :, ::4] = 0
            g = g if hard is None else g.where(~hard, 200 * g - 1)
        if self.packed:
            options["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], device=device)
        if self.state_v_first:
            options["state_v_first"] = True
        q, k, v = (x.to(dtype) for x in (q, k, v))
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta, **options}
