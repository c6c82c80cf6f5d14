"""Promises: accurate, for any gate and any shape; deterministic. The engines' tests go further."""

from functools import partial

import pytest
import torch
from support.helpers import ON_GPU, assert_identical, offsets, part_of
from torch.utils._pytree import tree_leaves

from fastweight import batch_invariant
from fastweight.engines.diagonal import torch_token
from fastweight.engines.step import torch_chains
from fastweight.runtime import groups
from fastweight.testing.accuracy import with_paired_states


@pytest.mark.parametrize("lengths", [(0, 33, 0, 6), (0, 0)], ids=str)
def test_ragged_and_empty_sequences(variant, backend, lengths):
    variant.assert_accurate(variant.make(lengths))


def test_a_dense_batch(subject, backend):
    subject.assert_accurate(subject.make((17, 17), packed=False))


def test_any_gate(subject, backend):
    arguments = subject.make((20,))
    gate = arguments[subject.gate(arguments)]
    for token, value in (0, -90), (3, -2), (9, -torch.inf), (16, -200):
        gate[0, token, 0] = value
    subject.assert_accurate(arguments)


def test_deterministic(variant, backend):
    """Only a GPU has races, which show on a large grid."""
    many = 1 if backend == "torch" else 40
    longest = (
        60 if variant.family in ("serving", "recurrent") or "draft" in variant.changes else 300
    )
    arguments = variant.make((longest, 37, 1) * many if ON_GPU else (3,))
    cotangents = variant.cotangents(arguments)
    first = variant.run(arguments, cotangents=cotangents)
    for _ in range(29 if ON_GPU else 1):
        assert_identical(variant.run(arguments, cotangents=cotangents), first)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_batch_invariance(trained, backend, packed):
    """Other batches get other variants of the kernels, which a compiler may round differently."""
    if backend == "torch" or trained.options.get("g", True) is None:
        pytest.skip("it has no kernels, or is ABC")
    lengths = 2500, *(150, 0, 37) * 40
    first, arguments = partial(part_of, lengths=lengths, n=0), trained.packed(lengths)
    cotangents = trained.cotangents(arguments)
    own = arguments | first(arguments) | {"cu_seqlens": offsets(0, 2500) if packed else None}
    with batch_invariant():
        together = trained.run(arguments, cotangents=cotangents)
        assert_identical(first(trained.run(own, cotangents=first(cotangents))), first(together))


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("lengths", [(2, 0, 2, 1, 0, 0, 2, 2, 1, 70), (3,) * 5], ids=str)
def test_short_sequences_in_groups(trained, backend, lengths, states, monkeypatch):
    if backend != "torch":
        pytest.skip("not PyTorch")
    monkeypatch.setattr(groups, "_STATE_ELEMENTS", 2 * 2 * 128 * 128)
    arguments = trained.make(lengths, dtype="fp64")
    dropped = () if states else ("initial_", "output_final_state")
    trained.assert_accurate({n: x for n, x in arguments.items() if not n.startswith(dropped)})


@pytest.mark.parametrize("drop", ["", "initial_"])
@pytest.mark.parametrize("v_first", [False, True])
def test_one_token(trained, backend, drop, v_first, monkeypatch):
    if backend != "torch":
        pytest.skip("the kernels take it as any other length")
    for module in torch_token, torch_chains:
        monkeypatch.setattr(module, "CPU_CACHE_ELEMENTS", 1 << (9 if v_first else 18))
    arguments = trained.make((1,) * 5, packed=False, state_v_first=v_first, dtype="fp64")
    arguments = {n: x for n, x in arguments.items() if not (drop and n.startswith(drop))}
    if (gate := arguments.get("w", arguments.get("g"))) is not None:
        gate[0] -= 5
    trained.assert_accurate(arguments)


def test_results_may_be_changed_in_place(trained, backend):
    arguments = trained.make((1, 1))
    values = arguments[trained.values].requires_grad_()
    o = tree_leaves(trained.case().operator(**with_paired_states(arguments)))[0]
    (once,) = torch.autograd.grad(o.sum(), values, retain_graph=True)
    (twice,) = torch.autograd.grad(o.mul_(2).sum(), values)
    torch.testing.assert_close(twice, 2 * once)
