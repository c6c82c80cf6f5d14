"""Checks of what the serving functions take beside a problem: pools, indices and buffers."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.ops.delta_arguments import check_states
from fastweight.runtime.buffer import is_tensor
from fastweight.runtime.checks import INDICES, check_tensor, check_writable, fail


def refuse_gradients_of(tensors: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        for name, x in tensors.items():
            if is_tensor(x) and x.requires_grad:
                expected = "no gradient: serving is inference only, so use torch.no_grad()"
                raise fail(name, expected, "a tensor that requires grad")


def refuse_gradients(p: Problem, **others: Tensor | None) -> None:
    """`others` are more tensors by their names. None hides a field of the problem."""
    refuse_gradients_of({**dict(zip(Gradients._fields, p, strict=False)), **others})


def row_count(x: object, sequences: int, axes: int = 1) -> int | None:
    """What a table's first size must be. Servers pass more rows than the batch has."""
    return None if is_tensor(x) and x.ndim == axes and x.shape[0] >= sequences else sequences


def check_per_sequence(name: str, x: object, p: Problem) -> None:
    check_tensor(name, x, "N", (row_count(x, p.sequences),), INDICES, p.v.device)


def check_per_token(name: str, x: object, p: Problem) -> None:
    check_tensor(name, x, "N, tokens", (row_count(x, p.sequences, 2), None), INDICES, p.v.device)


def check_checkpoints(names: tuple[str, str], states: Any, places: object, p: Problem) -> None:
    check_states(names[0], states, "N", (row_count(states, p.sequences, 4),), p)
    check_writable(names[0], states)
    check_per_sequence(names[1], places, p)


def check_pool(name: str, pool: Tensor | None, p: Problem, written: bool) -> None:
    check_states(name, pool, "slots", (None,), p)
    if written:
        check_writable(name, pool)


def check_out(out: Tensor | None, p: Problem) -> None:
    check_tensor("out", out, "B, T, Hv, V", p.v.shape, (p.v.dtype,), p.v.device)
    check_writable("out", out)


def bounded_length(name: str, bound: int | None, p: Problem, longest: Any) -> int | None:
    """The lower of two bounds on the lengths. A dense batch is held to `bound` at once."""
    if bound is None:
        return longest
    if isinstance(bound, bool) or not isinstance(bound, (int, torch.SymInt)) or bound < 0:
        raise fail(name, "a number of tokens", repr(bound))
    if p.cu_seqlens is None and p.v.shape[1] > bound:
        raise fail(name, f"room for T={p.v.shape[1]} tokens", bound)
    return bound if longest is None else torch.sym_min(bound, longest)


def tree_length(parents: Tensor | None, p: Problem, max_seqlen: int | None = None) -> int | None:
    """Check the parents, and return the bound on the lengths, if there is one."""
    longest = bounded_length("max_seqlen", max_seqlen, p, None)
    if parents is None:
        return longest
    name = "retrieve_parent_token"
    check_per_token(name, parents, p)
    return bounded_length(name, parents.shape[1], p, longest)


def checked_snapshots(buffer: Tensor, rows: Tensor | None, steps: int | None, p: Problem) -> Tensor:
    """The buffer's first `steps` steps."""
    name = "intermediate_states_buffer"
    check_states(name, buffer, "rows, steps", (None, None), p)
    check_writable(name, buffer)
    check_per_sequence("intermediate_state_indices", rows, p)
    if steps is None:
        bounded_length(name, buffer.shape[1], p, None)
        return buffer
    bounded_length("cache_steps", steps, p, None)
    if steps > buffer.shape[1]:
        raise fail("cache_steps", f"at most the buffer's {buffer.shape[1]} steps", steps)
    return buffer if steps == buffer.shape[1] else buffer[:, :steps]
