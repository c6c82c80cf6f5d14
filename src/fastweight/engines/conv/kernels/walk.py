"""A thread walks a chunk with its channels' last inputs in registers, so each is read once."""

import triton
import triton.language as tl

from fastweight.engines.conv.kernels.work import (
    Work,
    column_address,
    find_work,
    is_idle,
    load_age,
    load_column,
    load_inputs_before,
    token_address,
)
from fastweight.tiles.activations import sigmoid
from fastweight.tiles.laps import count_laps
from fastweight.tiles.norms import norm_backward, norm_factor
from fastweight.tiles.scalars import Scalars
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided


@triton.jit
def _load_taps(weight: Scalars, work: Work, C: tl.constexpr) -> tl.tuple:
    taps = ()
    for n in tl.static_range(C.width):
        taps += (load_column(weight, work, 0, n),)
    return taps


@triton.jit
def _if_seen(x: tl.tensor, age: tl.tensor, TAP: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.where(age >= C.width - 1 - TAP, x, 0.0)


@triton.jit
def _summed(
    total: tl.tensor, inputs: tl.tuple, taps: tl.tuple, age: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    for n in tl.static_range(C.width):
        total += _if_seen(inputs[n], age, n, C) * taps[n]
    return total


@triton.jit
def _activated(total: tl.tensor, work: Work, C: tl.constexpr) -> tl.tensor:
    y = total * sigmoid(total) if C.silu else total
    if C.first < C.unit_channels:
        if work.channel < C.unit_channels:
            y *= tl.where(work.heads < C.unit_channels, norm_factor(y, True)[:, None], 1.0)
    return y


@triton.jit
def _total_gradient(total: tl.tensor, gradient: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Back through `_activated`. A launch has only unit heads, or none."""
    y, slope = total, 1.0
    if C.silu:
        gate = sigmoid(total)
        y = total * gate
        slope = gate + y * (1 - gate)
    if C.first < C.unit_channels:
        factor = norm_factor(y, True)
        gradient = norm_backward(y, factor, gradient * factor[:, None])
    return gradient * slope


@triton.jit
def convolve(
    x: Strided,
    weight: Scalars,
    bias: Scalars | None,
    initial: Scalars | None,
    ages: Scalars | None,
    sequences: Sequences,
    out: Strided,
    final: Scalars | None,
    C: tl.constexpr,
) -> None:
    clear_spare_tokens(out, sequences, 1, C.channels)
    laps = count_laps(sequences, tl.program_id(0) // C.blocks, C.chunk, final is not None)
    for lap in tl.range(laps, disable_licm=True):
        work = find_work(sequences, lap, C)
        if not is_idle(work):
            taps, offset = _load_taps(weight, work, C), load_column(bias, work, 0, 0)
            history = load_inputs_before(x, initial, work, work.start, C)
            for first in range(work.start, work.end, C.unroll):
                ahead, known_ages = (), ()
                for j in tl.static_range(C.unroll):  # no load is moved past a store
                    present = work.inside & (first + j < work.end)
                    ahead += (tl.load(token_address(x, work, first + j), present, 0.0),)
                    known_ages += (load_age(ages, work, first + j, C),)
                for j in tl.static_range(C.unroll):
                    inputs = history + (ahead[j].to(tl.float32),)
                    y = _activated(_summed(offset, inputs, taps, known_ages[j], C), work, C)
                    present = work.inside & (first + j < work.end)
                    tl.store(token_address(out, work, first + j), y, present)
                    history = inputs[1:]
            if final is not None:
                if work.end == work.span.length:
                    last = load_inputs_before(x, initial, work, work.end, C)
                    for n in tl.static_range(C.width - 1):
                        address = column_address(final, work, work.sequence, n)
                        tl.store(address, last[n], work.inside)


@triton.jit
def _emit(
    gradient: tl.tensor,
    token: tl.tensor,
    work: Work,
    d_final: Scalars | None,
    dx: Strided,
    d_initial: Scalars | None,
    C: tl.constexpr,
) -> None:
    """Store an input's finished gradient, if it is this program's. Below 0 lies the state."""
    if d_final is not None:
        column = token - work.span.length + (C.width - 1)
        if (column >= 0) & (token < work.end):
            gradient += load_column(d_final, work, work.sequence, column)
    own = work.inside & (token >= work.start) & (token < work.end)
    tl.store(token_address(dx, work, token), gradient, own)
    if d_initial is not None:
        if token < 0:
            address = column_address(d_initial, work, work.sequence, token + (C.width - 1))
            tl.store(address, gradient, work.inside)


@triton.jit
def convolve_backward(
    x: Strided,
    weight: Scalars,
    bias: Scalars | None,
    initial: Scalars | None,
    ages: Scalars | None,
    sequences: Sequences,
    d_out: Strided,
    d_final: Scalars | None,
    dx: Strided,
    d_initial: Scalars | None,
    shares,
    C: tl.constexpr,
) -> None:
    """`d_out` has the launch's channels only.

    `shares` is `[places, W + 1, D]`: each one's part of the gradients of the taps and the bias.
    """
    if C.first == 0:
        clear_spare_tokens(dx, sequences, 1, C.channels)
    place, zero = tl.program_id(0) // C.blocks, tl.zeros([C.rows, C.columns], tl.float32)
    d_taps, d_offset = (zero,) * C.width, zero
    laps = count_laps(sequences, place, C.chunk, d_initial is not None)
    for lap in tl.range(laps, disable_licm=True):
        work = find_work(sequences, lap, C)
        if not is_idle(work):
            taps, offset = _load_taps(weight, work, C), load_column(bias, work, 0, 0)
            history = load_inputs_before(x, initial, work, work.start, C)
            pending = (zero,) * (C.width - 1)  # the unfinished gradients of `history`
            beyond = work.end + (C.width - 1)  # the next chunk's first tokens reach into this one
            for first in range(work.start, beyond, C.unroll):
                ahead, cotangents, known_ages = (), (), ()
                for j in tl.static_range(C.unroll):
                    present = work.inside & (first + j < tl.minimum(beyond, work.span.length))
                    ahead += (tl.load(token_address(x, work, first + j), present, 0.0),)
                    address = token_address(d_out, work, first + j) - C.first
                    cotangents += (tl.load(address, present, 0.0),)
                    known_ages += (load_age(ages, work, first + j, C),)
                for j in tl.static_range(C.unroll):
                    inputs, age = history + (ahead[j].to(tl.float32),), known_ages[j]
                    total = _summed(offset, inputs, taps, age, C)
                    gradient = _total_gradient(total, cotangents[j].to(tl.float32), C)
                    own = tl.where(first + j < work.end, gradient, 0.0)
                    d_inputs, sums = (), ()
                    for n in tl.static_range(C.width):
                        earlier = pending[n] if n < C.width - 1 else zero
                        d_inputs += (earlier + _if_seen(gradient, age, n, C) * taps[n],)
                        sums += (d_taps[n] + own * _if_seen(inputs[n], age, n, C),)
                    if bias is not None:
                        d_offset += own
                    _emit(d_inputs[0], first + j - (C.width - 1), work, d_final, dx, d_initial, C)
                    history, pending, d_taps = inputs[1:], d_inputs[1:], sums
    work = find_work(sequences, 0, C)
    row = shares + place.to(tl.int64) * ((C.width + 1) * C.channels) + work.channels
    for n in tl.static_range(C.width):
        tl.store(row + n * C.channels, d_taps[n], work.inside)
    tl.store(row + C.width * C.channels, d_offset, work.inside)
