"""Promise: any strides, with no copy where the last stride is 1."""

import pytest
import torch
from support.guards import WholeCopies, inside_plans
from support.helpers import assert_accurate, make, run, small_dims

from fastweight.testing.accuracy import random_cotangents


def sliced_from_one_projection(arguments, padding):
    q, k, v = (arguments[name] for name in "qkv")
    parts = [q.new_zeros(*q.shape[:2], padding), q.flatten(2), k.flatten(2), v.flatten(2)]
    _, *slices = torch.cat(parts, -1).split([part.shape[-1] for part in parts], -1)
    gates = torch.stack([arguments["g"], arguments["beta"]], -1)
    views = {n: x.unflatten(-1, arguments[n].shape[2:]) for n, x in zip("qkv", slices, strict=True)}
    return views | {"g": gates[..., 0], "beta": gates[..., 1]}


def reordered(arguments, first, second):
    names = ("q", "k", "v", "g", "beta")
    return {
        n: arguments[n].transpose(first, second).contiguous().transpose(first, second)
        for n in names
    }


def state_in_a_pool(arguments):
    state = arguments["initial_state"]
    pool = state.new_zeros(2 * len(state), 3, *state.shape[2:])
    return {"initial_state": pool[::2, 1:].copy_(state)}


IN_PLACE = {
    "one projection": lambda a: sliced_from_one_projection(a, 0),
    "one projection, unaligned": lambda a: sliced_from_one_projection(a, 3),
    "heads before time": lambda a: reordered(a, 1, 2),
    "time before batch": lambda a: reordered(a, 0, 1),
    "state in a pool": state_in_a_pool,
    "expanded state": lambda a: {"initial_state": a["initial_state"][:1, :1].expand(2, 2, -1, -1)},
    "values expanded in time": lambda a: {"v": a["v"][:, :1].expand_as(a["v"])},
}
COPIED = {
    "time innermost": lambda a: reordered(a, 1, -1),
    "transposed state": lambda a: {"initial_state": a["initial_state"].mT},
}


@pytest.mark.parametrize("layout", IN_PLACE | COPIED)
@pytest.mark.slow
def test_layouts(backend, layout):
    arguments = make([70, 70], dims=small_dims(backend), packed=False)
    assert_accurate(arguments | (IN_PLACE | COPIED)[layout](arguments))


def test_strided_offsets_and_gate_parameters(backend):
    arguments = make(fused=True, state_v_first=True)
    names = ("cu_seqlens", "A_log", "dt_bias")
    assert_accurate(arguments | {name: arguments[name].repeat_interleave(2)[::2] for name in names})


@pytest.mark.parametrize("kept", [(), (-1,), (1,)], ids=["a sum", "channels", "time"])
def test_expanded_cotangents(backend, kept):
    arguments = make([70, 70], dims=small_dims(backend), packed=False)

    def expanded(x):
        index = [slice(None) if a in kept or a - 4 in kept else slice(1) for a in range(4)]
        return x[tuple(index)].expand_as(x)

    assert_accurate(arguments, {n: expanded(x) for n, x in random_cotangents(arguments).items()})


@pytest.mark.parametrize("layout", [*IN_PLACE, "time innermost"])
def test_tokens_are_copied_only_for_their_last_stride(backend, layout):
    arguments = make([70, 70], dims=small_dims(backend), packed=False)
    arguments |= (IN_PLACE | COPIED)[layout](arguments)
    with inside_plans(WholeCopies([arguments[name] for name in "qkv"])) as copies:
        run(arguments)
    assert bool(copies.seen) == (backend != "torch" and layout in COPIED)
