"""The contenders on a whole mixer that is served from a pool.

Each takes a case, its arguments and a number of slots. The case's own slots get its states.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import fastweight
from fastweight.testing.accuracy import MIXER_STATES
from fastweight.testing.inputs import DTYPES, Arguments
from fastweight.testing.pool import PoolCase, serve_from

SlotCall = Callable[[Tensor], Tensor]

_RING, _WINDOW = 32, 16  # ReplaySSM's steps for each slot, and how many of them may be pending


class Cycle(NamedTuple):
    """The calls on some slots from one write of their states to the next."""

    calls: list[SlotCall]
    finish: Callable[[Tensor], Tensor] = Tensor.detach  # from a call's result to y, and not timed


class Pooled(NamedTuple):
    cycle: Callable[[PoolCase, Arguments, int], Cycle]
    obstacle: Callable[[PoolCase], str | None] = lambda case: None


def _ours(case: PoolCase, arguments: Arguments, slots: int) -> Cycle:
    pool = case.new_pool(arguments, slots)
    pool.write(arguments["slots"], (arguments[MIXER_STATES[0]], arguments[MIXER_STATES[1]]))
    return Cycle([lambda own: serve_from(pool, arguments | {"slots": own})] * case.cycle)


def _pools(case: PoolCase, arguments: Arguments, slots: int) -> tuple[Tensor, Tensor]:
    """The convolution's, and the value-first recurrent one. A spare slot comes first in both."""
    history, states = (arguments[name] for name in MIXER_STATES)
    pools = []
    for first in history, states.mT.to(DTYPES[case.pool_dtype or "fp32"]):
        pools.append(first.new_zeros(1 + slots, *first.shape[1:]))
        pools[-1][1 + arguments["slots"]] = first
    return pools[0], pools[1]


def _sglang(case: PoolCase, arguments: Arguments, slots: int) -> Cycle:
    """The three kernels that its server decodes with."""
    from sglang.kernels.ops.attention.fla import fused_recurrent, layernorm_gated
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    history, states = (pool[1:] for pool in _pools(case, arguments, slots))
    qkv, z, a, b = (arguments[name] for name in ("qkv", "z", "a", "b"))
    weight, out = arguments["conv_weight"], torch.empty_like(z)
    rule = a[:, 0], b[:, 0], arguments["A_log"], arguments["dt_bias"], case.layer.key_dim**-0.5
    norm = {"z": z, "weight": arguments["norm_weight"], "bias": None, "is_rms_norm": True}

    def call(own: Tensor) -> Tensor:
        x = causal_conv1d_update(qkv[:, 0], history, weight, None, "silu", conv_state_indices=own)
        fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode(
            x, *rule, states, out, own, True
        )
        return layernorm_gated.rms_norm_gated(x=out, **norm)

    return Cycle([call])


def _fused_kda(case: PoolCase, arguments: Arguments, slots: int) -> Cycle:
    from flashinfer.kda_decode import fused_kda_decode

    history, states = _pools(case, arguments, slots)
    taps = arguments["conv_weight"].unflatten(0, (3, -1)).mT.contiguous()
    a, b, z = (arguments[name].transpose(0, 1) for name in "abz")
    before = arguments["qkv"][:, 0], taps, history, a, b, arguments["A_log"], arguments["dt_bias"]
    after = states, z, arguments["norm_weight"], case.lower_bound, 1e-6, z.new_empty(z.shape)
    shifted = functools.cache(lambda own: own + 1)  # it takes slot 0 for padding
    return Cycle([lambda own: fused_kda_decode(*before, shifted(own), *after).transpose(0, 1)])


def _rule_inputs(case: PoolCase, arguments: Arguments) -> Arguments:
    """For a peer that has the rule alone: the convolution is done here, once."""
    layer, history = case.layer, arguments[MIXER_STATES[0]]
    x, _ = fastweight.causal_conv1d(
        arguments["qkv"], arguments["conv_weight"], activation="silu", initial_state=history
    )
    heads = x.unflatten(2, (-1, layer.key_dim))
    parts = heads.split([layer.key_heads, layer.key_heads, layer.value_heads], 2)
    given = {name: arguments[name] for name in ("a", "b", "A_log", "dt_bias")}
    given |= {name: part.contiguous() for name, part in zip("qkv", parts, strict=True)}
    return given | {"output": torch.empty_like(given["v"])}


def _replay_ssm(case: PoolCase, given: Arguments, states: Tensor) -> list[SlotCall]:
    """It accepts as many tokens as we do. Its cursors are made here, so its commits are free."""
    from flashinfer.gdn_kernels.gdn_decode_bf16_wy_ucache_flush import (
        gated_delta_rule_mtp_ucache_flush,
    )

    (number, tokens, key_heads, dim), (slots, heads) = given["k"].shape, states.shape[:2]
    kernel = functools.partial(
        gated_delta_rule_mtp_ucache_flush,
        **given,
        initial_state_source=states,
        k_cache=states.new_zeros(slots, key_heads, _RING, dim),
        u_cache=states.new_zeros(slots, heads, _RING, dim),
        g_cache=states.new_zeros(slots, heads, _RING, dtype=torch.float32),
        cache_base=states.new_zeros(number, dtype=torch.int32),
        restart_hist_on_flush=False,
    )

    def call(pending: Tensor, own: Tensor) -> Tensor:
        return kernel(initial_state_indices=own, hist_len=pending)

    # It writes the state when another draft would not fit. A ring of zeros changes nothing.
    counts = range(case.accepted, _WINDOW - tokens + case.accepted + 1, case.accepted)
    cursors = (states.new_full((number,), count, dtype=torch.int32) for count in counts)
    return [functools.partial(call, pending) for pending in cursors]


def _flashinfer(case: PoolCase, arguments: Arguments, slots: int) -> Cycle:
    """For KDA it has a whole mixer. Else it has the rule alone, and ReplaySSM for chains."""
    if case.layer.channel_gate:
        return _fused_kda(case, arguments, slots)
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    given, states = _rule_inputs(case, arguments), _pools(case, arguments, slots)[1][1:]
    arguments.pop("parents", None)

    def decode(own: Tensor) -> Tensor:
        pooled = {"state": None, "initial_state": states, "initial_state_indices": own}
        return gated_delta_rule_decode_pretranspose(**given, **pooled)[0]

    def finish(o: Tensor) -> Tensor:
        return fastweight.rms_norm_gated(o, arguments["z"], arguments["norm_weight"])

    return Cycle(_replay_ssm(case, given, states) if case.draft else [decode], finish)


def _sglang_obstacle(case: PoolCase) -> str | None:
    if case.draft or case.layer.channel_gate:
        return "timed on Gated DeltaNet's decoding only"
    return None


def _flashinfer_obstacle(case: PoolCase) -> str | None:
    fits = case.pool_dtype == "bf16" and max(case.layer.lengths) in (4, 8)
    if case.draft and (case.layer.channel_gate or not fits):
        return "timed on drafts of 4 or 8 tokens, with Gated DeltaNet and a bf16 pool"
    return None


OF_OURS = Pooled(_ours)
OF_SGLANG = Pooled(_sglang, _sglang_obstacle)
OF_FLASHINFER = Pooled(_flashinfer, _flashinfer_obstacle)
