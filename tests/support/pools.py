"""Inputs for the recurrent and serving functions, and what they must leave in pools and buffers."""

import torch
from support.helpers import DEVICE, assert_within_bounds, make
from torch.nn.functional import logsigmoid

from fastweight import (
    commit_gated_delta_rule,
    fused_recurrent_gated_delta_rule_update,
    verify_gated_delta_rule,
)
from fastweight.testing.inputs import Noise
from fastweight.testing.serving import exact_tree

POOL, SLOTS = "initial_state_source", "initial_state_indices"
BUFFER, ROWS = "intermediate_states_buffer", "intermediate_state_indices"
PARENTS = "retrieve_parent_token"
FUSED = {"fused": True, "state_v_first": True}
SMALL = 32, 16  # head sizes for which the interpreter has few programs to run


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def make_tokens(lengths, channel_gate=False, channel_beta=False, dims=SMALL, **options):
    """Arguments for a recurrent call."""
    arguments, randn = make(lengths, dims=dims, **options), Noise(7, DEVICE)
    raw, (*shape, value_dim) = "A_log" in arguments, arguments["v"].shape
    if channel_gate:
        g = randn(*shape, dims[0], dtype=arguments["g"].dtype)
        arguments["g"] = g if raw else logsigmoid(g) / 4
        if raw:
            arguments["dt_bias"] = randn(shape[2] * dims[0], dtype=g.dtype)
    if channel_beta:
        beta = randn(*shape, value_dim, dtype=arguments["beta"].dtype)
        arguments["beta"] = beta if raw else beta.sigmoid()
    return arguments


def random_tree(sequences, width, seed=0):
    """Any earlier token or -1. Token 0's entry is rubbish, which must be ignored."""
    draws = torch.rand(sequences, width, generator=torch.Generator().manual_seed(seed))
    parents = (draws.sqrt() * (torch.arange(width) + 1)).int() - 1
    parents[:, :1] = 5
    return parents.to(DEVICE)


def make_update(lengths, slots=None, rows=None, tree=False, pool_dtype=torch.float32, **options):
    """Arguments for an update. The pool and the buffer have more room than is used."""
    arguments, number = make_tokens(lengths, **options), len(lengths)
    shape, randn = arguments.pop("initial_state").shape[1:], Noise(9, DEVICE)
    del arguments["output_final_state"]
    arguments[POOL] = randn(number + 2, *shape).to(pool_dtype)
    arguments[SLOTS] = indices(list(range(number))[::-1] if slots is None else slots)
    if rows is not None:
        arguments[BUFFER] = randn(number + 1, max(lengths) + 1, *shape).to(pool_dtype)
        arguments[ROWS] = indices(rows)
    if tree:
        arguments[PARENTS] = random_tree(number, max(lengths))
    return arguments


def cloned(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def bits(x):
    return x.contiguous().flatten().view(torch.uint8)


def assert_unchanged(arguments, before):
    tensors = [name for name, x in before.items() if torch.is_tensor(x) and x.numel()]
    assert not [n for n in tensors if not torch.equal(bits(arguments[n]), bits(before[n]))]


def assert_states(table, before, written, dtype, slack=1):
    """`written` has the exact states by their place. All others are as before, bit for bit."""
    rest = table.clone()
    for place in written:
        rest[place] = before[place]
    assert torch.equal(bits(rest), bits(before))
    if written:
        actual = {"final_state": torch.stack([table[place] for place in written])}
        exact = {"final_state": torch.stack(list(written.values()))}
        assert_within_bounds(actual, exact, table.dtype if table.itemsize == 2 else dtype, slack)


def assert_update(arguments, update=fused_recurrent_gated_delta_rule_update, meant=None, slack=1):
    """Run it, and hold all that it writes to the token loop on the `meant` arguments."""
    before = cloned(arguments)
    meant, dtype = before | (meant or {}), arguments["v"].dtype
    exact, states = exact_tree(meant)
    o = update(**arguments)
    if arguments.get("disable_output_calculation"):
        assert o.numel() == 0
    else:
        assert o.dtype == dtype
        assert_within_bounds({"o": o}, {"o": exact}, dtype, slack)
    if meant.get(POOL) is not None:
        slots = [] if meant.get("disable_state_update") else enumerate(meant[SLOTS].tolist())
        written = {slot: states[n][-1] for n, slot in slots if slot >= 0 and states[n]}
        assert_states(arguments[POOL], before[POOL], written, dtype, slack)
    if BUFFER in meant:
        steps, rows = meant.get("cache_steps"), enumerate(meant[ROWS].tolist())
        written = {(r, t): x for n, r in rows if r >= 0 for t, x in enumerate(states[n][:steps])}
        assert_states(arguments[BUFFER], before[BUFFER], written, dtype, slack)
    assert_unchanged(arguments, {n: x for n, x in before.items() if n not in (POOL, BUFFER, "out")})
    return o


def assert_verify(arguments, verify=verify_gated_delta_rule, meant=None, slack=1):
    return assert_update(arguments, verify, {"disable_state_update": True} | (meant or {}), slack)


def assert_commit(arguments, accepted, commit=commit_gated_delta_rule, meant=None):
    before = cloned(arguments)
    meant = before | {"accepted_token": indices(accepted)} | (meant or {})
    states = exact_tree(meant)[1]
    given = {name: x for name, x in arguments.items() if name not in ("q", "scale")}
    assert commit(**given, accepted_token=indices(accepted, torch.int64)) is None
    moves = enumerate(zip(meant[SLOTS].tolist(), meant["accepted_token"].tolist(), strict=True))
    written = {slot: states[n][t] for n, (slot, t) in moves if slot >= 0 and t >= 0}
    assert_states(arguments[POOL], before[POOL], written, arguments["v"].dtype)
