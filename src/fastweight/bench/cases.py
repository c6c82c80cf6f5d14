"""Shapes to time or check, their seeded inputs, and the least work they take."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

Arguments = dict[str, Any]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


class Noise:
    """Seeded normal numbers. Small tensors are the same on every device; large ones are quick."""

    def __init__(self, seed: int, device: torch.device | str) -> None:
        self._on_host = torch.Generator().manual_seed(seed)
        self._on_device = torch.Generator(device).manual_seed(seed + 2**31)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        source = self._on_host if math.prod(shape) < 2**21 else self._on_device
        numbers = torch.randn(shape, generator=source, device=source.device, dtype=dtype)
        return numbers.to(self._on_device.device)


def describe_lengths(lengths: tuple[int, ...]) -> str:
    return f"{len(lengths)} mixed" if len(set(lengths)) > 1 else f"{len(lengths)}x{lengths[0]}"


@dataclass(frozen=True)
class Case:
    """A call of `chunk_gated_delta_rule`."""

    lengths: tuple[int, ...]
    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128
    dtype: str = "bf16"
    fused: bool = False  # the norm and both gate activations are in the kernel
    packed: bool = True  # else the lengths are equal, and a dense batch
    state_v_first: bool = False

    def __str__(self) -> str:
        words = [f"{self.key_heads}/{self.value_heads}", describe_lengths(self.lengths)]
        if (self.key_dim, self.value_dim) != (128, 128):
            words.append(f"dims {self.key_dim}/{self.value_dim}")
        flags = {
            self.dtype: self.dtype != "bf16",
            "fused": self.fused,
            "dense": not self.packed,
            "v-first": self.state_v_first,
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
        v, g, beta = (
            randn(*tokens, heads, self.value_dim),
            randn(*tokens, heads),
            randn(*tokens, heads),
        )
        dims = self.key_dim, self.value_dim
        state = randn(number, heads, *(dims[::-1] if self.state_v_first else dims))
        options: Arguments = {"output_final_state": True}
        if self.fused:
            options |= {"A_log": randn(heads) - 3, "dt_bias": randn(heads)}
            options |= dict.fromkeys(
                ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"),
                True,
            )
        else:
            q, k, g, beta = (
                normalize(q, dim=-1),
                normalize(k, dim=-1),
                logsigmoid(g) / 16,
                beta.sigmoid(),
            )
            g[:, :, ::4] = 0
        if self.packed:
            options["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], device=device)
        if self.state_v_first:
            options["state_v_first"] = True
        q, k, v = (x.to(dtype) for x in (q, k, v))
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": state, **options}

    def compulsory_bytes(self, backward: bool) -> int:
        """Each pass reads its inputs once and writes its results once."""
        tokens, size = sum(self.lengths), DTYPES[self.dtype].itemsize
        values = tokens * self.value_heads * self.value_dim * size
        state = len(self.lengths) * self.value_heads * self.key_dim * self.value_dim * 4
        keys_and_gates = 2 * tokens * (self.key_heads * self.key_dim * size + self.value_heads * 4)
        inputs, outputs = keys_and_gates + values + state, values + state
        return 3 * inputs + 2 * outputs if backward else inputs + outputs

    def compulsory_flops(self, backward: bool) -> int:
        """Three products with the state per token, and two more for the gradient of each."""
        products = sum(self.lengths) * self.value_heads * (9 if backward else 3)
        return 2 * products * self.key_dim * self.value_dim


GPU_CASES = (
    Case((4096,) * 8),
    Case((32768,)),
    Case((11000, 37, 6000, 1, 2900, 8191, 640, 3999)),
    Case((2048,)),
    Case((32768,), 2, 8),
    Case((4096,) * 8, 16, 64),
    Case((8192,), 16, 16),
    Case((4096,) * 8, fused=True),
)
CPU_CASES = (
    Case((2048,), 16, 16, dtype="fp32"),
    Case((700, 37, 1, 286), 4, 8, dtype="fp32"),
)
