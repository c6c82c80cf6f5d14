"""Cases of a whole mixer that is served from a `StatePool`, and their exact results."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import fastweight
from fastweight.engines.pool.storage import DEFERRED
from fastweight.reference.layer import gated_delta_mixer
from fastweight.testing.accuracy import MIXER_FINALS, MIXER_STATES, Results, Wrapper
from fastweight.testing.inputs import DTYPES, Arguments
from fastweight.testing.layer import MIXER, LayerCase

TOKENWISE = "qkv", "z", "a", "b"
_OF_THE_CASE = *MIXER_STATES, "accepted_token"


@dataclass(frozen=True)
class PoolCase:
    """`calls` of the same tokens. Drafts are binary trees, whose last token is then committed."""

    layer: LayerCase
    draft: bool = False
    calls: int = 1
    pool_dtype: str = ""  # fp32 at least, by default
    max_draft: int = 16  # or the longest draft, if that is longer
    lower_bound: float | None = None
    published: bool = False  # as those models have it: no bias, and a sigmoid in KDA's norm
    function = "serve_gated_delta_mixer"
    model = "gdn"

    @property
    def slack(self) -> int:
        return self.layer.slack

    def but(self, **changes: Any) -> "PoolCase":
        own = {name: changes.pop(name) for name in vars(self) if name in changes}
        changes.pop("state_v_first", None)  # the pool's layout is private
        return replace(self, layer=self.layer.but(**changes), **own)

    def __str__(self) -> str:
        task = "draft and commit" if self.draft else "mixer"
        flags = {f"{self.pool_dtype} pool": self.pool_dtype, "bounded": self.lower_bound}
        shape = str(self.layer).removeprefix(MIXER).replace(" dense", "")
        return " ".join([f"pool: {task}{shape}", *(word for word, holds in flags.items() if holds)])

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Those of its function, with the first states in place of the pool."""
        arguments, lengths = self.layer.arguments(device, seed), self.layer.lengths
        del arguments["output_final_state"], arguments["state_v_first"]
        arguments["slots"] = torch.arange(len(lengths), 0, -1, dtype=torch.int32, device=device)
        if self.published:
            del arguments["conv_bias"]
            arguments["activation"] = "sigmoid" if self.layer.channel_gate else "silu"
        if self.draft:
            parents = (torch.arange(max(*lengths, 1), dtype=torch.int32, device=device) - 1) // 2
            arguments |= {"draft": True, "parents": parents.repeat(len(lengths), 1)}
            arguments["accepted_token"] = torch.tensor(lengths, device=device) - 1
        return arguments | ({"lower_bound": self.lower_bound} if self.lower_bound else {})

    def new_pool(self, arguments: Arguments, slots: int) -> fastweight.StatePool:
        (_, channels, reach), first = arguments[MIXER_STATES[0]].shape, arguments[MIXER_STATES[1]]
        _, heads, key_dim, value_dim = first.shape
        longest = arguments["parents"].shape[1] if "parents" in arguments else 0
        return fastweight.StatePool(
            *(slots, (channels - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim),
            conv_width=reach + 1,
            channel_gate=self.layer.channel_gate,
            max_draft=longest and max(self.max_draft, longest),
            dtype=DTYPES.get(self.pool_dtype, first.dtype),
            conv_dtype=arguments[MIXER_STATES[0]].dtype,
            device=first.device,
        )

    def run(
        self, arguments: Arguments, wrap: Wrapper = lambda f: f, cotangents: Any = None
    ) -> Results:
        """The last call's outputs, and the states after it."""
        slots = arguments["slots"]
        pool = self.new_pool(arguments, len(slots) + 1)
        pool.write(slots, (arguments[MIXER_STATES[0]], arguments[MIXER_STATES[1]]))
        for _ in range(self.calls):
            y = serve_from(pool, arguments, wrap)
        return {"o": y, **dict(zip(MIXER_FINALS, pool.read(slots), strict=True))}

    def exact(self, arguments: Arguments) -> Results:
        wide = {n: _on_host(x) for n, x in arguments.items() if n not in ("slots", "draft")}
        states = [wide.pop(name) for name in MIXER_STATES]
        offsets, trees = wide.pop("cu_seqlens", None), wide.pop("parents", None)
        wide.pop("accepted_token", None)
        rows, length, *head = wide["z"].shape
        tokens = {n: wide.pop(n).flatten(0, 1) for n in TOKENWISE}
        y = torch.zeros(rows * length, *head, dtype=torch.float64)
        bounds = [n * length for n in range(rows + 1)] if offsets is None else offsets.tolist()
        for _ in range(self.calls):
            for n, (first, end) in enumerate(pairwise(bounds)):
                own = {name: x[None, first:end] for name, x in tokens.items()}
                parents = range(-1, end - first) if trees is None else [-1, *trees[n, 1:].tolist()]
                state = states[0][n, None], states[1][n, None]
                y[first:end], after = exact_draft(own, wide, state, parents)
                states[0][n], states[1][n] = (
                    (x[0] for x in after[-1]) if after else (x[0] for x in state)
                )
        return {"o": y.view(rows, length, *head), **dict(zip(MIXER_FINALS, states, strict=True))}

    @property
    def accepted(self) -> int:
        """The tokens by which a call advances a slot."""
        tokens = max(self.layer.lengths)
        return tokens.bit_length() if self.draft else tokens

    @property
    def cycle(self) -> int:
        """The calls on a slot from one write of its state to the next."""
        return -(-DEFERRED // self.accepted)

    def compulsory_bytes(self, arguments: Arguments, backward: bool) -> int:
        """One read of each state and its share of a write, with the tokens and y."""
        first = arguments[MIXER_STATES[1]]
        size = first.numel() * DTYPES.get(self.pool_dtype, first.dtype).itemsize
        return size + size // self.cycle + sum(arguments[name].nbytes for name in (*TOKENWISE, "z"))


def _on_host(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def serve_from(
    pool: fastweight.StatePool, arguments: Arguments, wrap: Wrapper = lambda f: f
) -> Tensor:
    """One call of a case, with its commit."""
    given = {name: x for name, x in arguments.items() if name not in _OF_THE_CASE}
    y = wrap(fastweight.serve_gated_delta_mixer)(**given, pool=pool)
    if "accepted_token" in arguments:
        pool.commit(arguments["slots"], arguments["accepted_token"])
    return y


def exact_draft(
    tokens: Arguments, layer: Arguments, state: Any, parents: Any
) -> tuple[Tensor, list[Any]]:
    """One sequence by the fp64 token loop: y, and the pair of states after each token."""
    y, after = torch.zeros_like(tokens["z"][0]), list[Any]()
    for t, parent in zip(range(len(y)), parents, strict=False):
        token = {n: x[:, t, None] for n, x in tokens.items()}
        start = after[parent] if parent >= 0 else state
        y[t], end = gated_delta_mixer(
            **token, **layer, initial_state=start, output_final_state=True
        )
        after.append(end)
    return y, after
