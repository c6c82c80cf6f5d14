"""`compat.flashqla` against the token loop and the definitions of its per-chunk tensors."""

from itertools import accumulate, pairwise

import pytest
import torch
from support.helpers import assert_within_bounds, make

from fastweight.compat.flashqla import chunk_gated_delta_rule_bwd, chunk_gated_delta_rule_fwd
from fastweight.reference import gated_delta_rule
from fastweight.testing.accuracy import bound, evaluate_exactly, random_cotangents

TOKENS = ("q", "k", "v", "g", "beta")


def per_chunk_tensors(arguments, lengths, size):
    """g_cumsum, A and h with all batch rows laid end to end, a chunk at a time."""
    q, k, v, g, beta = (arguments[name].flatten(0, 1).double().cpu() for name in TOKENS)
    sums, inverses, states = torch.zeros_like(g), g.new_zeros(*g.shape, size), []
    for n, (first, end) in enumerate(pairwise([0, *accumulate(lengths)])):
        state = arguments["initial_state"][n : n + 1].double().cpu()
        for start in range(first, end, size):
            part = slice(start, min(start + size, end))
            sums[part] = g[part].cumsum(0)
            for head in range(g.shape[1]):
                keys, total = k[part, head // (g.shape[1] // k.shape[1])], sums[part, head]
                lower = (
                    beta[part, head, None] * (keys @ keys.T) * (total[:, None] - total).exp()
                ).tril(-1)
                inverses[part, head, : len(keys)] = (torch.eye(len(keys)) + lower).inverse()
            states.append(state)
            _, state = gated_delta_rule(
                *(x[None, part] for x in (q, k, v, g, beta)), None, state, True
            )
    return sums, inverses, torch.cat(states)


def both_passes(arguments, cotangents, size):
    q, k, v, g, beta = (arguments[name] for name in TOKENS)
    offsets, initial = arguments.get("cu_seqlens"), arguments["initial_state"]
    sums, o, A, h, final = chunk_gated_delta_rule_fwd(
        q, k, v, g, beta, offsets, initial, None, size
    )
    gradients = chunk_gated_delta_rule_bwd(
        q,
        k,
        v,
        sums,
        beta,
        A,
        None,
        initial,
        cotangents["o"],
        cotangents.get("final_state"),
        offsets,
        size,
    )
    names = ("dq", "dk", "dv", "dbeta", "dg", "dinitial_state")
    return {"o": o, "final_state": final, **dict(zip(names, gradients, strict=True))}, (sums, A, h)


def assert_right(lengths, size, **options):
    arguments = make(lengths, **options)
    cotangents, dtype = random_cotangents(arguments), arguments["v"].dtype
    results, extras = both_passes(arguments, cotangents, size)
    assert_within_bounds(results, evaluate_exactly(arguments, cotangents), dtype)
    for actual, expected in zip(extras, per_chunk_tensors(arguments, lengths, size), strict=True):
        assert actual.shape[0] == arguments["v"].shape[0]
        assert actual.dtype == torch.promote_types(dtype, torch.float32)
        assert (actual.flatten(0, 1).cpu() - expected).norm() <= bound("o", dtype) * expected.norm()


@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_packed(backend, dtype, size):
    assert_right([0, 70, 0, 3], size, dtype=dtype)


def test_dense(backend):
    assert_right([40, 40], 32, dims=(64, 64), packed=False)


def test_fp64_with_grouped_heads():
    assert_right([33, 50], 16, heads=(2, 4), dims=(6, 10), dtype="fp64")


@pytest.mark.gpu
def test_a_sequence_that_is_split_in_time(triton_backend):
    assert_right([2100], 64, dims=(64, 64), packed=False)


def test_without_states():
    arguments = make([40], dtype="fp64") | {"initial_state": None}
    cotangents = {"o": random_cotangents(arguments)["o"]}
    results, _ = both_passes(arguments, cotangents, 16)
    assert results.pop("dinitial_state") is None
    assert_within_bounds(results, evaluate_exactly(arguments, cotangents), torch.float64)


@pytest.mark.parametrize("packed", [False, True])
def test_no_tokens(backend, packed):
    arguments = make([0, 0], packed=packed)
    results, (_, A, h) = both_passes(arguments, random_cotangents(arguments), 16)
    assert torch.equal(results["final_state"], arguments["initial_state"])
    assert (A.shape[1:], h.shape[1:]) == ((0, 2, 16), (0, 2, 128, 128))


def test_bad_arguments():
    arguments = make([20], dtype="fp64")
    tokens = [arguments[name] for name in TOKENS]
    with pytest.raises(ValueError, match="chunk_size: expected 16, 32 or 64, got 48"):
        chunk_gated_delta_rule_fwd(*tokens, chunk_size=48)
    _, o, A, _, final = chunk_gated_delta_rule_fwd(*tokens, chunk_size=16)
    with pytest.raises(ValueError, match=r"A: expected shape .*chunk_size=64"):
        chunk_gated_delta_rule_bwd(*tokens, A, None, None, o, None)
    with pytest.raises(ValueError, match="do: expected shape"):
        chunk_gated_delta_rule_bwd(*tokens, A, None, None, o[:, 1:], None, chunk_size=16)
    with pytest.raises(ValueError, match="dht: expected shape"):
        chunk_gated_delta_rule_bwd(*tokens, A, None, None, o, final[0], chunk_size=16)
