"""Promises for the diagonal family: any strides, with no copy; it touches only its own memory."""

import pytest
import torch
from diagonal import (
    assert_accurate,
    each_model,
    exact_results,
    make,
    part_of,
    run,
    tokens_of,
)
from guards import Guarded, WholeCopies
from helpers import DEVICE, assert_identical, assert_within_bounds

from fastweight.bench.accuracy import differentiable, random_cotangents
from fastweight.engines.diagonal import operator


def one_projection(arguments, padding):
    tokens = tokens_of(arguments)
    parts = [x.flatten(2) for x in tokens.values()]
    joined = torch.cat([parts[0][..., :padding], *parts], -1)[..., padding:]
    slices = joined.split([x.shape[-1] for x in parts], -1)
    return {n: x.unflatten(-1, tokens[n].shape[2:]) for n, x in zip(tokens, slices, strict=True)}


def reordered(arguments, first, second):
    tokens = tokens_of(arguments).items()
    return {n: x.transpose(first, second).contiguous().transpose(first, second) for n, x in tokens}


def spread(arguments):
    """States in every other slot of a pool, and u in every other element."""
    axes = {name: 0 for name in arguments if name.startswith("initial")} | {"u": 1}
    pairs = {n: torch.stack([x, x], axes[n] + 1) for n, x in arguments.items() if n in axes}
    return {name: x.select(axes[name] + 1, 1) for name, x in pairs.items()}


LAYOUTS = {
    "one projection": lambda a: one_projection(a, 0),
    "one projection, unaligned": lambda a: one_projection(a, 3),
    "heads before time": lambda a: reordered(a, 1, 2),
    "values expanded in time": lambda a: {"v": a["v"][:, :1].expand_as(a["v"])},
    "states in a pool": spread,
    "time innermost": lambda a: reordered(a, 1, -1),
}


def inside_operators(monkeypatch, mode):
    """A dispatch mode sees an operator as one call, so it is entered below that."""

    class Inside:
        def __init__(self, backend, original=operator._module):
            self.module = original(backend)

        def __getattr__(self, job):
            def call(*arguments):
                with mode:
                    return getattr(self.module, job)(*arguments)

            return call

    monkeypatch.setattr(operator, "_module", Inside)


@pytest.mark.parametrize("model", ["rwkv6", "gsa"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(step_backend, monkeypatch, model, layout):
    arguments = make(model, [5, 5], packed=False)
    arguments |= LAYOUTS[layout](arguments)
    copies = WholeCopies(tokens_of(arguments).values())
    inside_operators(monkeypatch, copies)
    assert_accurate(arguments)
    assert_accurate(arguments | {"reverse": False})
    if step_backend != "torch":
        assert bool(copies.seen) == (layout == "time innermost")


@pytest.mark.parametrize("model", ["rwkv6", "gsa"])
@pytest.mark.parametrize("kept", [slice(1), slice(None)], ids=["a sum", "channels"])
def test_expanded_cotangents(step_backend, model, kept):
    arguments = make(model, [20, 20], packed=False)
    cotangents = random_cotangents(arguments).items()
    assert_accurate(arguments, {n: x[:1, :1, :1, kept].expand_as(x) for n, x in cotangents})


def run_guarded(arguments, monkeypatch):
    """Past the check of offsets, as on a GPU."""
    guarded = Guarded()
    inputs = {name: guarded.guard(x).copy_(x) for name, x in differentiable(arguments).items()}
    cotangents = {n: guarded.guard(x).copy_(x) for n, x in random_cotangents(arguments).items()}
    inside_operators(monkeypatch, guarded)
    monkeypatch.setattr(operator, "check_offsets", lambda *_: None)
    results = run(arguments | inputs, cotangents=cotangents)
    assert len(guarded.blocks) > len(inputs) + len(cotangents)
    guarded.assert_margins_untouched()
    assert_identical(inputs, differentiable(arguments))
    return results


@pytest.mark.parametrize(
    ("model", "sizes"),
    [("rwkv6", {"dims": (100, 100)}), ("gsa", {"dims": (100, 48), "slots": 20, "group": 1})],
)
@pytest.mark.parametrize("lengths", [[0, 5, 67, 0], [0, 2, 0]], ids=str)
def test_nan_around_every_buffer(step_backend, monkeypatch, model, sizes, lengths):
    arguments = make(model, lengths, heads=2, **sizes) | {"reverse": False}
    results = run_guarded(arguments, monkeypatch)
    assert_within_bounds(results, exact_results(arguments), torch.bfloat16)


@pytest.mark.parametrize(("model", "length"), [("rwkv6", 30), ("gsa", 3), ("abc", 30)])
@pytest.mark.parametrize(
    "offsets", [[0, 70, 5000], [-500, -3, 60], [60, 3, 0], [0, 2**40, -(2**40)]], ids=str
)
def test_bad_offsets_stay_in_bounds(step_backend, monkeypatch, model, length, offsets):
    arguments = make("gsa" if model == "abc" else model, [length] * 2) | {"reverse": False}
    arguments["cu_seqlens"] = torch.tensor(offsets, device=DEVICE)
    results = run_guarded(arguments | ({"g": None} if model == "abc" else {}), monkeypatch)
    assert results["o"].shape[1] == 2 * length


@each_model
def test_a_nan_sequence_does_not_reach_its_neighbours(step_backend, model):
    arguments = make(model, [5, 20, 9])
    neighbours = [*range(5), *range(25, 34)], slice(None, None, 2)
    clean = part_of(run(arguments), *neighbours)
    for x in part_of(differentiable(arguments) | {"u": None}, slice(5, 25), 1).values():
        if x is not None:
            x.fill_(torch.nan)
    assert_identical(part_of(run(arguments), *neighbours), clean)
