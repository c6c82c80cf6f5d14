"""The rules as both servers need them: from the tensors that they have, into their own buffers.

Pools are value-first. `a` and `b` are raw, and may have any shape that has the right elements.
"""

from typing import Any

from torch import Tensor

from fastweight.compat._servers import gated_problem, split_qkv, step_pool
from fastweight.engines.delta.prefill import Prefill
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step import prefill as chunked
from fastweight.ops.delta_arguments import Options, Raw, checked_problem
from fastweight.ops.pool_arguments import (
    check_checkpoints,
    check_out,
    check_per_sequence,
    check_pool,
)
from fastweight.runtime.plan import planned

# A_log, dt_bias, the lower bound, and whether beta is doubled. Plans take only plain tuples.
Gate = tuple[Tensor, Tensor, float | None, bool]
Tokens = tuple[Tensor, ...]  # q, k, v, a and b. The first three may be one `[T, channels]` tensor


def _problem(tokens: Tokens, gate: Gate | None, pool: Tensor, offsets: Tensor | None) -> Problem:
    """Without `gate`, the last two tokens are the log gate and beta.

    Without offsets, each token of a `[T, channels]` tensor is a sequence.
    """
    if len(tokens) == 3:
        tokens = (*split_qkv(tokens[0], pool, packed=offsets is not None), *tokens[1:])
    options = Options(None, True, offsets, state_v_first=True)
    if gate is None:
        q, k, v, g, beta = tokens
        return checked_problem((q, k, v, g, beta), options)
    A_log, dt_bias, lower_bound, doubles_beta = gate
    raw = Raw(True, A_log, dt_bias, True, doubles_beta, lower_bound)
    return gated_problem(tokens, options, raw, per_channel=dt_bias.numel() > A_log.numel())


@planned
def step(
    tokens: Tokens,
    gate: Gate,
    out: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    offsets: Tensor | None = None,
    resume: Tensor | None = None,
    first_slot: int,
) -> None:
    """A token at a time, as `compat.vllm.fused_recurrent_gated_delta_rule` does in place."""
    p = _problem(tokens, gate, pool, offsets)
    out = out[:, None] if offsets is None else out[None]
    check_out(out, p)
    step_pool(p, out, pool, slots, resume, first_slot=first_slot)


@planned
def prefill(
    tokens: Tokens,
    gate: Gate | None,
    out: Tensor,
    pool: Tensor,
    slots: Tensor,
    offsets: Tensor,
    *,
    unit_keys: bool = False,
    checkpoints: Tensor | None = None,
    checkpoint_tokens: Tensor | None = None,
    **options: Any,
) -> None:
    """By chunks. `options` are the other fields of a `Prefill`."""
    p = _problem(tokens, gate, pool, offsets)._replace(normalize=not unit_keys)
    check_out(out, p)
    check_pool("pool", pool, p, written=True)
    check_per_sequence("slots", slots, p)
    if checkpoints is not None:
        check_checkpoints(("checkpoints", "checkpoint_tokens"), checkpoints, checkpoint_tokens, p)
    r = Prefill(out, pool, slots, checkpoints=checkpoints, **options)
    chunked.prefill(p, r._replace(checkpoint_tokens=checkpoint_tokens))
