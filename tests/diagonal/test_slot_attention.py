"""What only Gated Slot Attention has: query groups, ABC, a pair of states, checkpoint levels."""

import pytest
import torch
from support.diagonal import assert_accurate, make, run
from support.guards import as_on_a_device
from support.helpers import ON_GPU, assert_identical

import fastweight
from fastweight.testing.accuracy import INITIAL_PAIR, differentiable, with_paired_states


def abc(lengths, spread=1, **options):
    arguments = make("gsa", lengths, **options)
    torch.manual_seed(0)
    return arguments | {"g": None, "s": spread * torch.randn_like(arguments["s"])}


@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_head_ratios(backend, group):
    assert_accurate(make("gsa", [20], heads=2, group=group))


def test_offsets_with_an_empty_sequence(backend):
    arguments = make("gsa", [12, 0, 20])
    assert arguments["cu_seqlens"].tolist() == [0, 12, 12, 32]
    assert_accurate(arguments)


@pytest.mark.parametrize("packed", [False, True])
def test_abc(backend, packed):
    assert_accurate(abc([12, 0, 67] if packed else [20, 20], packed=packed))


def test_abc_a_token_at_a_time_in_reverse(backend):
    assert_accurate(abc([3, 0, 5], state_v_first=True) | {"reverse": True})


@pytest.mark.parametrize("spread", [0, 100])
def test_abc_with_equal_and_with_huge_logits(backend, spread):
    assert_accurate(abc([40], spread))


def test_writes_that_do_not_follow_the_gates(backend):
    arguments = make("gsa", [70])
    assert_accurate(arguments | {"s": abc([70], 0.3)["s"]})


@pytest.mark.parametrize("absent", INITIAL_PAIR)
def test_half_of_the_initial_pair(backend, absent):
    assert_accurate(make("gsa", [20]) | {absent: None})


def test_checkpoint_levels_give_the_same_bits(backend):
    arguments = make("gsa", [67, 0, 3])
    expected = assert_accurate(arguments)
    for level in 0, 1:
        assert_identical(run(arguments | {"checkpoint_level": level}), expected)


def test_each_checkpoint_level_keeps_one_state_fewer(backend):
    arguments = make("gsa", [128], packed=False)
    arguments |= {name: x.requires_grad_() for name, x in differentiable(arguments).items()}

    def kept_bytes(level):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            fastweight.chunk_gsa(**with_paired_states(arguments), checkpoint_level=level)
        return sum(sizes)

    least, states = kept_bytes(2), 2 * 64 * 64 * 2  # two chunks in bf16
    assert [kept_bytes(0), kept_bytes(1)] == [least + 2 * states, least + states]


@pytest.mark.parametrize(
    ("given", "reverse"), [((), True), (INITIAL_PAIR[:1], False), (INITIAL_PAIR[1:], True)], ids=str
)
def test_kept_states_without_initial_ones(portable_backend, given, reverse):
    """A pass that has none keeps only the states inside its sequences."""
    arguments = make("gsa", [0, 64, 0, 140, 70, 0], (16, 16), group=1, slots=16)
    arguments = {n: x for n, x in arguments.items() if n in given or n not in INITIAL_PAIR}
    arguments |= {"reverse": reverse, "output_final_state": not given}
    assert_accurate(arguments)
    if portable_backend == "torch" and not ON_GPU:
        with as_on_a_device():
            assert_accurate(arguments)
