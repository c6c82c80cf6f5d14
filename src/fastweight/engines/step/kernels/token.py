"""One token's step, on a block of the state in registers.

The block is `[K / line, values, line]`. Where keys are innermost, lines of 32 put a row into 8
threads rather than 32, so its sums take few shuffles. Otherwise a line is a whole row. Loads and
stores have the first two axes as one, since Triton releases spread three over threads differently.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastweight.engines.step.kernels.work import StepWork
from fastweight.runtime.constants import NORM_EPSILON
from fastweight.tiles.decay import decayed
from fastweight.tiles.gates import Gates, activate_beta, activate_gate
from fastweight.tiles.integers import reveal
from fastweight.tiles.pools import Pool, state_addresses
from fastweight.tiles.scalars import load_scalars, per_channel
from fastweight.tiles.strided import Strided, row_address

_EPSILON = tl.constexpr(NORM_EPSILON)
_NO_POLICY = tl.constexpr("")  # Triton 3.6 cannot take a plain string as a default


class Step(NamedTuple):
    """`S ← exp(gate) S + key updateᵀ`."""

    update: tl.tensor
    key: tl.tensor
    gate: tl.tensor


@triton.jit
def _channels(work: StepWork, C: tl.constexpr) -> tl.tensor:
    """The program's value channels."""
    return work.column + tl.arange(0, C.value_block)


@triton.jit
def _by_key(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return x.reshape(C.key_block // C.line, C.line)[:, None, :]


@triton.jit
def _by_value(x: tl.tensor) -> tl.tensor:
    return x[None, :, None]


@triton.jit
def _locate_state(pool: Pool, row: tl.tensor, step: tl.tensor, work: StepWork, C: tl.constexpr):
    """The block's addresses in one state, and which of them exist."""
    lines = tl.arange(0, C.key_block // C.line * C.value_block)[:, None]
    keys = lines // C.value_block * C.line + tl.arange(0, C.line)[None, :]
    values = work.column + lines % C.value_block
    inside = (keys < C.key_dim) & _exists(values, C)
    return state_addresses(pool, row, step, work.head, keys, values), inside


@triton.jit
def load_block(pool: Pool | None, work: StepWork, C: tl.constexpr) -> tl.tensor:
    """Of the work's slot. Padding, and no pool, give zeros."""
    if pool is None:
        state = tl.zeros([C.key_block // C.line, C.value_block, C.line], tl.float32)
    else:
        address, inside = _locate_state(pool, work.slot, 0, work, C)
        lines = tl.load(address, inside & work.is_real, 0.0).to(tl.float32)
        state = lines.reshape(C.key_block // C.line, C.value_block, C.line)
    return state


@triton.jit
def store_block(
    pool: Pool,
    row: tl.tensor,
    step: tl.tensor,
    state: tl.tensor,
    wanted: tl.tensor,
    work: StepWork,
    C: tl.constexpr,
    EVICTION: tl.constexpr = _NO_POLICY,
) -> None:
    address, inside = _locate_state(pool, row, step, work, C)
    lines = state.reshape(C.key_block // C.line * C.value_block, C.line)
    tl.store(address, lines, inside & wanted, eviction_policy=EVICTION)


@triton.jit
def _exists(values: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (values < C.value_dim) | (C.value_dim % C.value_block == 0)


@triton.jit
def locate_values(x: Strided, work: StepWork, token: tl.tensor, C: tl.constexpr):
    first = row_address(x, work.span.batch, work.span.start + token, work.head)
    channels = _channels(work, C)
    return first + channels, _exists(channels, C)


@triton.jit
def _load_row(x: Strided, work: StepWork, token: tl.tensor, C: tl.constexpr):
    """A query or key, and its norm factor."""
    first = row_address(x, work.span.batch, work.span.start + token, work.head // C.group)
    channels = tl.arange(0, C.key_block)
    row, factor = tl.load(first + channels, channels < C.key_dim, 0.0).to(tl.float32), 1.0
    if C.normalize:
        factor = tl.rsqrt(tl.sum(row * row) + _EPSILON)
    return _by_key(row, C), factor


@triton.jit
def _gate(gates: Gates, work: StepWork, token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.channel_gate:
        channels = tl.minimum(tl.arange(0, C.key_block), C.key_dim - 1)
        stored = load_scalars(per_channel(gates.g, channels), work.span, work.head, token, True)
        if gates.dt_bias is not None:
            bias = tl.load(gates.dt_bias + work.head * C.key_dim + channels)
            stored = stored.to(tl.float32) + bias.to(tl.float32)
        unbiased = Gates(gates.g, gates.beta, gates.A_log, None, gates.lower_bound)
        gate = _by_key(activate_gate(unbiased, stored, work.head, True)[0], C)
    else:
        stored = load_scalars(gates.g, work.span, work.head, token, True)
        gate = activate_gate(gates, stored, work.head, True)[0]
    return gate


@triton.jit
def _beta(gates: Gates, work: StepWork, token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.channel_beta:
        source = per_channel(gates.beta, tl.minimum(_channels(work, C), C.value_dim - 1))
    else:
        source = gates.beta
    stored = load_scalars(source, work.span, work.head, token, True)
    return activate_beta(stored, C.beta_ceiling)[0]


@triton.jit
def _read(state: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(state * row, 0), 1)


@triton.jit
def take_step(
    state: tl.tensor,
    k: Strided,
    v: Strided,
    gates: Gates,
    work: StepWork,
    token: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, Step]:
    address, inside = locate_values(v, work, token, C)
    value = tl.load(address, inside, 0.0).to(tl.float32)
    gate, beta = _gate(gates, work, token, C), _beta(gates, work, token, C)
    key, norm = _load_row(k, work, token, C)
    state = decayed(state, gate, C.split_gate)
    error = value - _read(state, key) * norm
    update = error * (beta * norm)
    return state + _by_value(update) * key, Step(error * beta, key * norm, gate)


@triton.jit
def keep_step(
    step: Step,
    updates: Pool,
    keys: Pool,
    log_gates: Pool,
    row: tl.tensor,
    work: StepWork,
    token: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The tables hold states of one row, of one column, and of one number."""
    wanted = (row >= 0) & (row < reveal(updates.rows)) & (token < reveal(updates.steps))
    values, none = _channels(work, C), work.head * 0
    cells = state_addresses(updates, row, token, work.head, none, values)
    tl.store(cells, step.update, wanted & _exists(values, C))
    if wanted & (work.column == 0):
        channels = _by_key(tl.arange(0, C.key_block), C)
        places = state_addresses(keys, row, token, work.head, channels, none)
        tl.store(places, step.key, channels < C.key_dim)
        tl.store(state_addresses(log_gates, row, token, work.head, none, none), step.gate)


@triton.jit
def output_of(
    state: tl.tensor, q: Strided, work: StepWork, token: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """What the token's query reads from the state, before the scale."""
    query, norm = _load_row(q, work, token, C)
    return _read(state, query) * norm
