"""From the arguments of GLA, RWKV-6 and Gated Slot Attention to a checked problem.

Each function raises ValueError for anything wrong that shapes, dtypes and devices can show.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweight.engines.diagonal.problem import Problem
from fastweight.engines.diagonal.slots import SlotProblem
from fastweight.runtime.buffer import is_tensor, wanted_invariance
from fastweight.runtime.checks import (
    autocast_operands,
    check_packing,
    check_scale,
    check_tensor,
    fail,
)
from fastweight.runtime.constants import MAX_ROW_STRIDE, MAX_TOKENS

StatePair = tuple[Tensor | None, Tensor | None]


class Options(NamedTuple):
    """As the user gave them."""

    cu_seqlens: Tensor | None
    scale: float | None
    state_v_first: bool
    reverse: bool = False
    recurrent: bool = False


def _check_extent(name: str, x: Tensor, heads: int) -> None:
    """Results have `heads` heads of the tensor's width."""
    if x.shape[2] == 0 or x.shape[3] == 0:
        raise fail(name, "at least one head and one channel", f"shape {list(x.shape)}")
    if heads * x.shape[3] > MAX_ROW_STRIDE:
        raise fail(name, f"heads times channels of at most {MAX_ROW_STRIDE}", heads * x.shape[3])


def _operands(name: str, q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, ...]:
    """q, which the caller knows as `name`, k and v, after autocast."""
    check_tensor(name, q, "B, T, HQ, K" if grouped else "B, T, H, K", (None, None, None, None))
    q, k, v = autocast_operands(q, k, v)
    batch, tokens, heads, key_dim = q.shape
    _check_extent(name, q, heads)
    sizes = batch, tokens, None if grouped else heads, key_dim
    check_tensor("k", k, "B, T, H, K", sizes, (q.dtype,), q.device)
    _check_extent("k", k, heads)
    if heads % k.shape[2] != 0:
        raise fail(name, f"a multiple of the {k.shape[2]} heads of k", f"{heads} heads")
    check_tensor("v", v, "B, T, H, V", (*k.shape[:3], None), (q.dtype,), q.device)
    _check_extent("v", v, heads)
    if batch * tokens > MAX_TOKENS:
        raise fail(name, f"at most {MAX_TOKENS} tokens in all", batch * tokens)
    return q, k, v


def _check_state(
    name: str, state: object, axes: str, rows: Tensor, columns: Tensor, options: Options
) -> None:
    """`axes` has a letter for the channels of `rows` and one for those of `columns`."""
    number = check_packing(options.cu_seqlens, rows.shape[0], rows.device)
    if state is not None:
        if options.state_v_first:
            axes, rows, columns = axes[::-1], columns, rows
        sizes = number, rows.shape[2], rows.shape[3], columns.shape[3]
        check_tensor(name, state, f"N, H, {axes[0]}, {axes[1]}", sizes, device=rows.device)


def _settings(q: Tensor, options: Options) -> tuple[Any, ...]:
    check_scale(options.scale)
    flags = bool(options.reverse), bool(options.state_v_first), options.recurrent
    return options.cu_seqlens, options.scale, *flags, wanted_invariance(q)


def checked_problem(tensors: dict[str, Any], state: Tensor | None, options: Options) -> Problem:
    """From q, k, v, g and any bonus, in that order and by the names that the caller knows."""
    names, given = list(tensors), list(tensors.values())
    q, k, v = _operands(names[0], given[0], given[1], given[2], grouped=False)
    check_tensor(names[3], given[3], "B, T, H, K", k.shape, device=q.device)
    _check_state("initial_state", state, "KV", k, v, options)
    if "u" in tensors:
        check_tensor("u", tensors["u"], "H, K", k.shape[2:], device=q.device)
    return Problem(q, k, v, given[3], state, tensors.get("u"), *_settings(q, options))


def checked_slots(
    tokens: Any, initial_state: StatePair | None, options: Options, checkpoint_level: int = 2
) -> SlotProblem:
    q, k, v, s, g = tokens
    q, k, v = _operands("q", q, k, v, grouped=True)
    check_tensor("s", s, "B, T, H, M", (*k.shape[:3], None), device=q.device)
    _check_extent("s", s, q.shape[2])
    if g is not None:
        check_tensor("g", g, "B, T, H, M", s.shape, device=q.device)
    states = (None, None) if initial_state is None else initial_state
    if not isinstance(states, (tuple, list)):
        raise fail("initial_state", "a pair (Sk, Sv) or None", type(states).__name__)
    if len(states) != 2:
        raise fail("initial_state", "a pair (Sk, Sv) or None", f"{len(states)} items")
    _check_state("initial_state[0]", states[0], "KM", k, s, options)
    _check_state("initial_state[1]", states[1], "MV", s, v, options)
    if is_tensor(checkpoint_level) or checkpoint_level not in (0, 1, 2):
        raise fail("checkpoint_level", "0, 1 or 2", repr(checkpoint_level))

    tensors: tuple[Any, ...] = q, k, v, s, g, *states
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    fields: list[Any] = [*tensors, *_settings(q, options), int(checkpoint_level) if trains else 2]
    return SlotProblem(*fields)
