"""Random schedules of prefill, decode, verify and commit over one pool, against the token loop."""

import random

import pytest
import torch
from support.helpers import ON_GPU, assert_within_bounds
from support.pools import (
    BUFFER,
    PARENTS,
    POOL,
    ROWS,
    SLOTS,
    assert_commit,
    assert_unchanged,
    assert_update,
    assert_verify,
    cloned,
    indices,
    make_update,
    random_tree,
)

from fastweight import fused_recurrent_gated_delta_rule_update
from fastweight.compat import sglang
from fastweight.testing.serving import exact_tree

ROOM = 5


class Server:
    """Each call is checked against the pool as it was. `exact` has the whole history in fp64."""

    def __init__(self, seed, dtype):
        self.random, self.layer = random.Random(seed), {"dtype": dtype, "state_v_first": True}
        self.pool = make_update([1] * (ROOM - 2), **self.layer)[POOL]
        self.exact = self.pool.double()

    def batch(self, least, most):
        choose = self.random
        slots = choose.sample([*range(ROOM), -1, -1], choose.randint(1, 3))
        lengths = [choose.randint(least, most) for _ in slots]
        arguments = make_update(lengths, slots, seed=choose.randrange(2**16), **self.layer)
        return arguments | {POOL: self.pool}, lengths

    def remember(self, arguments, tokens):
        states = exact_tree(arguments | {POOL: self.exact})[1]
        for slot, after, token in zip(arguments[SLOTS].tolist(), states, tokens, strict=True):
            if slot >= 0 and token >= 0:
                self.exact[slot] = after[token]

    def prefill(self):
        arguments, lengths = self.batch(0, 9)

        def call(initial_state_source, state_v_first, **others):
            return sglang.chunk_gated_delta_rule(**others, initial_state=initial_state_source)[0]

        assert_update(arguments, call)
        self.remember(arguments, [length - 1 for length in lengths])

    def decode(self):
        arguments, lengths = self.batch(1, 1)
        assert_update(arguments)
        self.remember(arguments, [0] * len(lengths))

    def drafts(self):
        arguments, lengths = self.batch(1, 5)
        tree = random_tree(len(lengths), 5, self.random.randrange(2**16))
        return arguments | {PARENTS: tree}, [self.random.randrange(-1, n) for n in lengths]

    def speculate(self):
        arguments, accepted = self.drafts()
        assert_verify(arguments)
        assert_commit(arguments, accepted)
        self.remember(arguments, accepted)

    def speculate_with_snapshots(self):
        arguments, accepted = self.drafts()
        buffer = self.pool.new_zeros(len(accepted), 5, *self.pool.shape[1:])
        rows = indices(list(range(len(accepted))))
        assert_update(arguments | {BUFFER: buffer, ROWS: rows, "disable_state_update": True})
        for row, (slot, token) in enumerate(zip(arguments[SLOTS].tolist(), accepted, strict=True)):
            if slot >= 0 and token >= 0:
                self.pool[slot] = buffer[row, token]
        self.remember(arguments, accepted)

    def blunder(self):
        arguments, _ = self.drafts()
        name, place, value = self.random.choice([(SLOTS, -1, ROOM), ("cu_seqlens", -1, 99)])
        arguments[name][place] = value
        before = cloned(arguments)
        with pytest.raises(ValueError, match=name):
            fused_recurrent_gated_delta_rule_update(**arguments)
        assert_unchanged(arguments, before)


@pytest.mark.parametrize("seed", range(6 if ON_GPU else 2))
def test_a_random_schedule(portable_backend, monkeypatch, seed):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    dtype = ("bf16", "fp32")[seed % 2]
    server = Server(seed, dtype)
    steps = ["prefill", "decode", "speculate", "speculate_with_snapshots", "blunder"] * 3
    server.random.shuffle(steps)
    for step in steps:
        getattr(server, step)()
    precision = torch.bfloat16 if dtype == "bf16" else torch.float32
    assert_within_bounds({"final_state": server.pool}, {"final_state": server.exact}, precision)
