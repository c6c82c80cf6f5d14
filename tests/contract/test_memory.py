"""Promises: any strides, with no copy where the last is 1; it touches only its own memory."""

import pytest
import torch
from support.guards import WholeCopies, inside_plans, run_guarded
from support.helpers import DEVICE, TOKENWISE, assert_identical

from fastweight.testing.accuracy import differentiable, evaluate_exactly


def rows_of(arguments):
    """The tensors with channels for each token."""
    tokenwise = {n: x for n, x in differentiable(arguments).items() if n in TOKENWISE}
    return {n: x for n, x in tokenwise.items() if x.ndim == 4 or n in ("x", "qkv")}


def values_of(arguments):
    return next((n, arguments[n]) for n in ("v", "x", "qkv") if n in arguments)


def expanded_in_time(arguments):
    name, x = values_of(arguments)
    return {name: x[:, :1].expand_as(x)}


def one_projection(arguments, padding):
    dtype = values_of(arguments)[1].dtype
    rows = {n: x for n, x in rows_of(arguments).items() if x.dtype == dtype}
    parts = [x.flatten(2) for x in rows.values()]
    joined = torch.cat([parts[0][..., :padding], *parts], -1)[..., padding:]
    slices = joined.split([x.shape[-1] for x in parts], -1)
    return {n: x.unflatten(-1, rows[n].shape[2:]) for n, x in zip(rows, slices, strict=True)}


def reordered(arguments, first, second):
    rows = rows_of(arguments).items()
    return {n: x.transpose(first, second).contiguous().transpose(first, second) for n, x in rows}


def spread(arguments):
    """States in every other slot of a pool, and u in every other element."""
    states = [name for name in differentiable(arguments) if name.startswith("initial")]
    axes = dict.fromkeys(states, 0) | {"u": 1}
    pairs = {n: torch.stack([x, x], axes[n] + 1) for n, x in arguments.items() if n in axes}
    return {name: x.select(axes[name] + 1, 1) for name, x in pairs.items()}


LAYOUTS = {
    "one projection": lambda a: one_projection(a, 0),
    "one projection, unaligned": lambda a: one_projection(a, 3),
    "heads before time": lambda a: reordered(a, 1, 2),
    "values expanded in time": expanded_in_time,
    "states in a pool": spread,
    "time innermost": lambda a: reordered(a, 1, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layouts(subject, backend, layout):
    arguments = subject.make((3, 3), packed=False)
    arguments |= LAYOUTS[layout](arguments)
    with inside_plans(WholeCopies(rows_of(arguments).values())) as copies:
        results = subject.run(arguments)
    subject.assert_accurate(arguments, results)
    if backend != "torch" and "kda" not in subject.name:  # whose gradients are PyTorch's
        assert bool(copies.seen) == any(x.stride(-1) != 1 for x in rows_of(arguments).values())


@pytest.mark.parametrize("kept", [slice(1), slice(None)], ids=["a sum", "channels"])
@pytest.mark.slow
def test_expanded_cotangents(trained, backend, kept):
    arguments = trained.make((3, 3), packed=False)
    expanded = {
        name: x[(slice(1),) * (x.ndim - 1)][..., kept].expand_as(x)
        for name, x in trained.cotangents(arguments).items()
    }
    results = trained.run(arguments, cotangents=expanded)
    plain = {name: x for name, x in arguments.items() if name != "checkpoint_level"}
    exact = evaluate_exactly(plain, expanded, trained.case().reference)
    trained.assert_close(arguments, results, exact)


@pytest.mark.emulated
@pytest.mark.slow
def test_nan_around_every_buffer(variant, backend):
    arguments = variant.make((0, 5, 67 if variant.name.startswith("chunk") else 9, 0))
    results = run_guarded(variant.run, arguments, variant.cotangents(arguments))
    variant.assert_accurate(arguments, results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 70, 140, 5000],
        [-500, -3, 20, 130],
        [130, 70, 3, 0],
        [0, 120, 10, 130],
        [0, 2**40, -(2**40), 7],
    ],
    ids=str,
)
def test_bad_offsets_stay_in_bounds(variant, backend, offsets):
    arguments = variant.packed((60, 60, 10) if variant.name.startswith("chunk") else (3, 3, 1))
    arguments["cu_seqlens"] = torch.tensor(offsets, device=DEVICE)
    results = run_guarded(variant.run, arguments, variant.cotangents(arguments))
    assert results["o"].shape[1] == arguments[variant.values].shape[1]


@pytest.mark.emulated
@pytest.mark.slow
def test_a_nan_sequence_does_not_reach_its_neighbours(subject, backend):
    length = 70 if subject.name.startswith("chunk") else 3
    arguments = subject.packed((5, length, 9))
    tokens = [*range(5), *range(5 + length, 14 + length)]

    def neighbours(results):
        own = {n: x for n, x in results.items() if n in TOKENWISE or n.endswith("state")}
        return {n: x[:, tokens] if n in TOKENWISE else x[::2] for n, x in own.items()}

    clean = subject.assert_accurate(arguments)
    for name, x in differentiable(arguments).items():
        if name in TOKENWISE:
            x[:, 5 : 5 + length] = torch.nan
        elif name.startswith("initial"):
            x[arguments["initial_state_indices"][1] if subject.family == "serving" else 1] = (
                torch.nan
            )
    assert_identical(neighbours(subject.run(arguments)), neighbours(clean))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_strides_past_32_bits(subject, backend):
    arguments = subject.make((70, 70) if subject.family == "chunked" else (8, 8), packed=False)
    expected = subject.run(arguments)
    axes = [(subject.values, axis) for axis in range(3)]
    axes += [(name, 2) for name in ("k", "z") if name in arguments]
    axes += [(n, 1) for n in arguments if n in ("g", "w", "a", "gate") or n.startswith("initial")]
    for name, axis in axes:
        x, strides = arguments[name], list(arguments[name].stride())
        if name != "initial_state_indices" and x.shape[axis] > 1:
            strides[axis] = 2**31 // (x.shape[axis] - 1) // 16 * 16 + 2**16
            far = x.new_empty_strided(x.shape, strides).copy_(x)
            assert_identical(subject.run(arguments | {name: far}), expected)
            del far
            torch.cuda.empty_cache()
