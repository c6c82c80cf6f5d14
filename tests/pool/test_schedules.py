"""Seeded schedules of everything that a server does to a pool."""

import random
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pool.shadow import SLOTS, Shadowed
from support.guards import as_on_a_device, unchecked_values
from support.helpers import HAS_TRITON, ON_GPU, with_spare_tokens
from support.pools import random_tree
from support.strategies import SEEDS, quick

from fastweight import use_backend

LAYERS = st.fixed_dictionaries(
    {
        "channel_gate": st.booleans(),
        "width": st.integers(1, 5),
        "max_draft": st.sampled_from([0, 1, 6, 13]),
        "options": st.sampled_from(
            [
                {},
                {"lower_bound": -5.0, "activation": "sigmoid"},
                {"allow_neg_eigval": True, "scale": 2.0},
            ]
        ),
    }
)


def take_a_turn(s, max_draft, dice):
    slots = dice.sample([*range(SLOTS), -1, -7], dice.randint(1, 3))
    kind = dice.choice(
        ["decode"] * 3 + ["draft"] * 3 * bool(max_draft) + ["mixed", "piece", "write"]
    )
    if kind == "decode":
        for _ in range(dice.randint(1, 4)):
            s.serve(s.tokens([1] * len(slots), packed=False), slots)
    elif kind == "mixed":
        lengths = [dice.choice([0, 1, 1, 2, 3, 19]) for _ in slots]
        s.serve(with_spare_tokens(s.tokens(lengths), dice.randint(0, 2)), slots)
    elif kind == "piece":
        s.serve(s.tokens([dice.choice([0, 2, 7])] * len(slots), packed=False), slots)
    elif kind == "write":
        s.write(slots, (dice.random() < 0.6, dice.random() < 0.6))
    else:
        lengths, packed = [dice.randint(0, max_draft) for _ in slots], dice.random() < 0.5
        tokens = s.tokens(lengths if packed else [max(lengths)] * len(slots), packed)
        tree = (
            random_tree(len(slots), max_draft, dice.randrange(99)) if dice.random() < 0.6 else None
        )
        s.serve(tokens, slots, draft=True, parents=tree)
    if dice.random() < 0.3:
        s.read(slots)
    if drafted := [slot for slot, draft in s.drafts.items() if draft and dice.random() < 0.8]:
        s.commit([*drafted, -1], [*(dice.randrange(-1, len(s.drafts[x])) for x in drafted), 3])


def run_schedule(layer, seed, turns, backends=("torch",), **more):
    s, dice = Shadowed(**layer, **more), random.Random(seed)
    for _ in range(turns):
        with use_backend(dice.choice(backends)):
            take_a_turn(s, layer["max_draft"], dice)
    s.read()


@quick(12)
@given(LAYERS, SEEDS, st.booleans())
def test_pytorch_equals_the_token_loop_in_fp64(layer, seed, on_a_device):
    with as_on_a_device() if on_a_device and not ON_GPU else nullcontext(), unchecked_values():
        run_schedule(
            layer, seed, 25, dtype="fp64", key_heads=2, value_heads=4, key_dim=5, value_dim=3
        )


@quick(3)
@given(LAYERS, SEEDS)
def test_large_states_that_a_cpu_reads_where_they_lie(layer, seed):
    run_schedule(layer, seed, 12, key_dim=128, value_dim=128)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@quick(12 if ON_GPU else 4)
@given(LAYERS, SEEDS)
def test_the_kernels_and_pytorch_take_turns(dtype, layer, seed):
    layer |= {"width": min(max(layer["width"], 2), 4)}
    run_schedule(layer, seed, 14, ("triton", "triton", "torch"), dtype=dtype)
