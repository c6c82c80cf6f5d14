"""The Triton back end: one launch for single tokens or for commits, and two for drafts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastweight.engines.mixer.operator import MIXER
from fastweight.engines.mixer.problem import Problem
from fastweight.engines.pool import torch_backend
from fastweight.engines.pool.config import MAX_DIM, Config, variant_of
from fastweight.engines.pool.kernels.commit import commit_drafts
from fastweight.engines.pool.kernels.decode import decode_mixer
from fastweight.engines.pool.kernels.draft_inputs import CHANNELS, TOKENS, convolve_drafts
from fastweight.engines.pool.kernels.drafts import draft_mixer
from fastweight.engines.pool.kernels.layer import Weights
from fastweight.engines.pool.request import Request, unpacked
from fastweight.engines.pool.storage import Storage
from fastweight.engines.step.config import starts_early, tile_width
from fastweight.engines.step.request import MAX_TREE
from fastweight.runtime.backends import Declined, in_pytorch
from fastweight.runtime.compile import Variant
from fastweight.runtime.device import Target, interpreting, target_of
from fastweight.runtime.plan import Plan
from fastweight.tiles.gates import gates_of
from fastweight.tiles.integers import hide
from fastweight.tiles.pools import indices_of
from fastweight.tiles.sequences import sequences_of
from fastweight.tiles.strided import strided

_MOST_STEPPED = 4  # tokens in an average sequence. Beyond it, the longer ones go by chunks
_DRAFT_BYTES = 24  # of shared memory, for each token and channel of a draft's tile


def _config(pool: Storage) -> Config:
    (_, heads, value_dim, key_dim), (_, _, reach, channels) = pool.states.shape, pool.windows.shape
    if max(key_dim, value_dim) > MAX_DIM or pool.max_draft > MAX_TREE:
        expected = f"K and V of at most {MAX_DIM}, and a max_draft of at most {MAX_TREE}"
        got = f"{key_dim}, {value_dim} and {pool.max_draft}"
        raise Declined(f"pool: on the {{}} back end, expected {expected}, got {got}")
    if torch.float64 in (pool.states.dtype, pool.windows.dtype):
        raise Declined("pool: on the {} back end, expected no float64, got it")
    target = target_of(pool.states.device)
    return Config(
        value_heads=heads,
        group=heads // pool.key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        key_block=tile_width(key_dim),
        value_width=tile_width(value_dim),
        channels=channels,
        reach=reach,
        window_rows=1 << max(reach - 1, 0).bit_length(),
        taps=1 << reach.bit_length(),
        channel_gate=pool.channel_gate,
        steps=pool.keys.shape[2],
        max_draft=pool.max_draft,
        tokens=max(4, 1 << max(pool.max_draft - 1, 0).bit_length()),
        starts_early=starts_early(target),
        prefetches=target.arch == 90 and not interpreting(),
    )


def _of_slots(pool: Storage, slots: Tensor) -> dict[str, Any]:
    return {"pool": pool, "slots": indices_of(slots), "slot_count": hide(pool.spare_slot)}


def _prefill(plan: Plan, p: Problem, pool: Storage, r: Request, when: bool) -> None:
    """Its kernels are compiled either way."""
    if when:
        in_pytorch(torch_backend.prefill, p, pool, r, like=None)
    conv_states, states = pool.empty_pair(r.slots)
    states = states.new_empty((*states.shape[:2], *pool.states.shape[2:]))
    p = p._replace(conv_state=conv_states, recurrent_state=states, state_v_first=True)
    plan.record(MIXER.forward_op.serve, p, True, plan.settings.forced, when=False)


def _draft_variant(c: Config, target: Target) -> Variant:
    """Warps repeat the work on small tiles, so a short draft takes only two."""
    width = max(c.key_block, c.value_width)
    if _DRAFT_BYTES * c.tokens * width > target.shared_memory:
        expected = f"drafts that fit in shared memory, got a max_draft of {c.max_draft}"
        raise Declined(f"pool: on the {{}} back end, expected {expected}")
    if not c.coarse or c.tokens > 16 or width > 128:
        return variant_of(c, 4)
    if c.tokens == 16:
        return variant_of(replace(c, draft_block=min(64, c.value_width)), 4)
    return variant_of(c, 2, 128 if c.tokens == 4 and not c.channel_gate else None)


def serve(plan: Plan, p: Problem, *fields: Any) -> None:
    (pool, r), is_wide = unpacked(fields), p.qkv.dtype == torch.float32
    on_nvidia = (target := target_of(p.qkv.device)).vendor == "cuda"
    c = replace(_config(pool), beta_ceiling=p.beta_ceiling, silu=p.silu)
    c = replace(c, split_gate=is_wide, coarse=on_nvidia and not is_wide)
    c = replace(c, narrow=c.coarse and pool.states.dtype.itemsize == 2)
    number, convolved = r.slots.shape[0], p.qkv.new_empty(p.qkv.shape)
    qkv, rule = strided(p.qkv[:, :, None]), p.rule(convolved)
    bias, norm = (None if x is None else x.contiguous() for x in (p.conv_bias, p.norm_weight))
    shared = _of_slots(pool, r.slots) | {"sequences": sequences_of(rule)}
    shared["weights"] = Weights(p.conv_weight.contiguous(), bias, norm)
    of_rule = {"gates": gates_of(rule), "scale": rule.query_scale, "eps": p.eps}
    of_rule |= {"z": strided(p.z), "out": strided(r.out)}
    grid, (rows, tokens, _) = (number * c.value_heads, 1), p.qkv.shape
    if r.draft:
        variant, shared["parents"] = _draft_variant(c, target), indices_of(r.parents)
        blocks = number * -(-c.channels // CHANNELS.value), -(-c.max_draft // TOKENS.value)
        of_convolution = {"qkv": qkv, "convolved": strided(convolved[:, :, None])}
        plan.launch(convolve_drafts, variant_of(c, 2), blocks, shared, of_convolution)
        of_rule |= {"q": strided(rule.q), "k": strided(rule.k), "v": strided(rule.v)}
        return plan.launch(draft_mixer, variant, grid, shared, of_rule)
    steps_all = tokens > 1 and rows * tokens <= _MOST_STEPPED * number and not p.batch_invariant
    _prefill(plan, p, pool, r, when=tokens > 1 and not steps_all)
    steps_ones = not steps_all and (tokens <= 1 or p.cu_seqlens is not None)
    # With 168 registers, three programs fit at once, and hide each other's dependent loads.
    registers = 168 if on_nvidia and c.key_block <= 128 else None
    for one_token, is_needed in (True, steps_ones), (False, steps_all):
        variant = variant_of(replace(c, one_token=one_token), 4, registers)
        plan.launch(decode_mixer, variant, grid, shared, of_rule, qkv=qkv, when=is_needed)


def commit(plan: Plan, pool: Storage, slots: Tensor, accepted: Tensor) -> None:
    c = _config(pool)
    tables = {"parents": indices_of(pool.draft_parents), "accepted": indices_of(accepted)}
    grid = slots.shape[0] * c.value_heads * bool(pool.max_draft), 1
    plan.launch(commit_drafts, variant_of(c, 1), grid, _of_slots(pool, slots), tables)
