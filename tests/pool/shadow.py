"""A pool beside its *shadow*: each slot's states by the fp64 token loop."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from support.helpers import DEVICE, assert_within_bounds
from support.pools import bits, indices

import fastweight
from fastweight.testing.accuracy import MIXER_STATES
from fastweight.testing.layer import MIXER, LayerCase
from fastweight.testing.pool import TOKENWISE, exact_draft

SLOTS = 5


def wide(x):
    return x.double().cpu() if torch.is_tensor(x) else x


class Shadowed:
    """Each method holds the pool to the shadow, and slots that it does not name to their bits."""

    def __init__(self, max_draft=0, pool_dtype=None, options=None, **layer):
        sizes = {"key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16, "dtype": "fp32"}
        self.case, self.seed = LayerCase(MIXER, (1,), **sizes | layer), 0
        given, c = self.case.arguments(DEVICE), self.case
        names = "conv_weight", "conv_bias", "A_log", "dt_bias", "norm_weight", "key_dim"
        self.layer = {name: given[name] for name in names} | (options or {})
        self.dtype = given["qkv"].dtype
        self.pool = fastweight.StatePool(
            *(SLOTS, c.key_heads, c.value_heads, c.key_dim, c.value_dim),
            conv_width=c.width,
            channel_gate=c.channel_gate,
            max_draft=max_draft,
            dtype=pool_dtype or torch.promote_types(self.dtype, torch.float32),
            conv_dtype=self.dtype,
            device=DEVICE,
        )
        self.zero = tuple(torch.zeros_like(wide(given[name])) for name in MIXER_STATES)
        self.states, self.drafts = [self.zero] * SLOTS, {}

    def make(self, lengths, packed=True):
        """Fresh tokens, and states."""
        self.seed += 1
        return self.case.but(lengths=tuple(lengths), packed=packed).arguments(DEVICE, self.seed)

    def tokens(self, lengths, packed=True):
        given = self.make(lengths, packed)
        return {name: given[name] for name in (*TOKENWISE, "cu_seqlens") if name in given}

    def assert_close(self, actual, exact, slack=1):
        slack *= 2 if self.dtype.itemsize == 2 else 1
        assert_within_bounds({"o": actual}, {"o": exact}, self.dtype, slack)

    @contextmanager
    def only(self, slots):
        others = [slot for slot in range(SLOTS) if slot not in slots]
        before = [bits(x[others]) for x in self.pool._tensors]
        yield
        assert all(map(torch.equal, (bits(x[others]) for x in self.pool._tensors), before))

    def exact(self, tokens, slots, parents):
        """y, and for each sequence that is not padding the states after each token."""
        rows, length = tokens["z"].shape[:2]
        flat = {name: wide(tokens[name]).flatten(0, 1) for name in TOKENWISE}
        offsets = tokens.get("cu_seqlens", torch.arange(rows + 1) * length).tolist()
        y, after = torch.zeros_like(flat["z"]), {}
        layer = {name: wide(x) for name, x in self.layer.items()}
        for n, (first, end) in enumerate(pairwise(offsets)):
            if 0 <= slots[n] < SLOTS and end > first:
                tree = range(-1, end) if parents is None else [-1, *parents[n, 1:].tolist()]
                own = {name: x[None, first:end] for name, x in flat.items()}
                y[first:end], after[slots[n]] = exact_draft(own, layer, self.states[slots[n]], tree)
        return y.view(tokens["z"].shape), after

    def call(self, tokens, slots, **options):
        given = tokens | self.layer | {"pool": self.pool, "slots": indices(slots)}
        return fastweight.serve_gated_delta_mixer(**given, **options)

    def serve(self, tokens, slots, **options):
        exact, after = self.exact(tokens, slots, options.get("parents"))
        with self.only(after):
            y = self.call(tokens, slots, **options)
        self.assert_close(y, exact)
        assert not y[(exact == 0).flatten(2).all(2)].any()
        for slot, states in after.items():
            self.drafts[slot] = states if options.get("draft") else []
            self.states[slot] = self.states[slot] if options.get("draft") else states[-1]
        return y

    def commit(self, slots, accepted):
        with self.only(slots):
            self.pool.commit(indices(slots), indices(accepted))
        for slot, token in zip(slots, accepted, strict=True):
            if token in range(len(draft := self.drafts.pop(slot, []))):
                self.states[slot] = draft[token]

    def write(self, slots, kept=(True, True)):
        given = self.make([1] * len(slots))
        pair = [
            given[name] if keep else None for name, keep in zip(MIXER_STATES, kept, strict=True)
        ]
        with self.only(slots):
            self.pool.write(indices(slots), pair) if any(kept) else self.pool.reset(indices(slots))
        for n, slot in enumerate(slots):
            if 0 <= slot < SLOTS:
                parts = zip(pair, self.zero, strict=True)
                self.states[slot] = tuple(
                    zero if x is None else wide(x[n, None]) for x, zero in parts
                )
                self.drafts.pop(slot, None)

    def read(self, slots=range(SLOTS)):
        with self.only([]):
            conv_states, states = self.pool.read(indices([*slots]))
        exact = [self.states[slot] if 0 <= slot < SLOTS else self.zero for slot in slots]
        assert torch.equal(wide(conv_states), torch.cat([pair[0] for pair in exact]))
        self.assert_close(states, torch.cat([pair[1] for pair in exact]))
