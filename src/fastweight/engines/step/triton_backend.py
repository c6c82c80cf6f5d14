"""The Triton back end: one launch for a request."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.config import MAX_KEY_DIM
from fastweight.engines.delta.problem import Problem
from fastweight.engines.step import config
from fastweight.engines.step.config import FEW, MANY, SEVERAL, TREE_SIZES
from fastweight.engines.step.kernels.verify import verify_tree
from fastweight.engines.step.kernels.walk import walk_tokens
from fastweight.engines.step.request import MAX_TREE, OF_UPDATES, Request
from fastweight.runtime.backends import Declined, require_width
from fastweight.runtime.device import Target, multiprocessors_of, target_of
from fastweight.runtime.plan import Plan
from fastweight.runtime.rows import overwrite
from fastweight.tiles.gates import gates_of
from fastweight.tiles.pools import indices_of, pool_of
from fastweight.tiles.sequences import sequences_of
from fastweight.tiles.strided import is_readable, strided

_OF_THE_REQUEST = "writes_back", "first_slot", "first_row", "skips_padding"


def _config(p: Problem, r: Request, target: Target) -> config.Config:
    (_, _, key_heads, key_dim), (_, _, heads, value_dim) = p.k.shape, p.v.shape
    return config.Config(
        value_heads=heads,
        group=heads // key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        key_block=config.tile_width(key_dim),
        normalize=p.normalize,
        beta_ceiling=p.beta_ceiling,
        channel_gate=p.g.ndim == 4,
        channel_beta=p.beta.ndim == 4,
        split_gate=p.v.dtype == torch.float32,
        starts_early=config.starts_early(target),
        row_per_token=r.rows is not None and r.rows.ndim == 2,
        **{name: getattr(r, name) for name in _OF_THE_REQUEST},
    )


def _launch(plan: Plan, p: Problem, r: Request, longest: int) -> None:
    target, v_first, programs = target_of(p.v.device), p.state_v_first, p.sequences * p.v.shape[2]
    c = _config(p, r, target)
    shared: dict[str, Any] = {name: strided(getattr(p, name)) for name in "qkv"}
    shared |= {
        "gates": gates_of(p),
        "sequences": sequences_of(p),
        "scale": p.query_scale,
    }
    shared |= {"out": strided(r.out), "pool": pool_of(r.pool, v_first)}
    shared |= {"slots": indices_of(r.slots), "parents": indices_of(r.parents)}
    written = {"final": pool_of(r.final, v_first), "snapshots": pool_of(r.token_states, v_first)}

    if r.updates is not None and r.keys is not None and r.log_gates is not None:
        tables = r.updates[:, :, :, None], r.keys[..., None], r.log_gates[..., None, None]
        written |= {name: pool_of(x, False) for name, x in zip(OF_UPDATES, tables, strict=True)}

    more = any(written.values()) or c.writes_back or c.skips_padding
    only_reads, verifies = shared["pool"] and shared["slots"] and shared["out"] and not more, False
    if only_reads and config.can_verify(c, target):
        verifies = longest <= TREE_SIZES[-1] and not p.batch_invariant
        chosen = sum(longest > size for size in TREE_SIZES) if verifies else None
        for index, variant in enumerate(config.verify_variants(c)):
            plan.launch(verify_tree, variant, (programs, 1), shared, when=index == chosen)

    chosen = FEW if programs <= 2 * multiprocessors_of(p.v.device) else MANY
    if p.batch_invariant or p.v.shape[0] * p.v.shape[1] > p.sequences:
        chosen = SEVERAL
    states = written["final"] or shared["pool"] or written["snapshots"]
    indices = {name: indices_of(getattr(r, name)) for name in ("resume", "rows", "accepted")}
    for index, variant in enumerate(config.walk_variants(c, not states or states.key.value == 1)):
        grid = programs * -(-c.value_dim // variant.config.value_block), 1
        walks = index == chosen and not verifies
        plan.launch(walk_tokens, variant, grid, shared, written, indices, when=walks)


def serve(plan: Plan, p: Problem, *fields: Any) -> None:
    require_width(p.k, MAX_KEY_DIM)
    r, longest = Request(*fields), p.v.shape[1]
    if r.longest is not None and p.cu_seqlens is not None:
        longest = min(int(r.longest), longest)
    if r.parents is not None and longest > MAX_TREE:
        expected = f"a tree of at most {MAX_TREE} tokens, got a bound of {longest}"
        raise Declined(f"retrieve_parent_token: on the {{}} back end, expected {expected}")
    # A kernel may read a token after it has written another program's or leaf's output.
    tokens = p.q, p.k, p.v, p.g, p.beta
    if r.out is None or (is_readable(r.out) and not plan.may_overlap(r.out, tokens)):
        return _launch(plan, p, r, longest)
    out = p.v.new_empty(p.v.shape)
    _launch(plan, p, r._replace(out=out), longest)
    plan.compute(overwrite, r.out, out)


def forward(plan: Plan, p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    out, final = p.empty_results(want_final_state)
    serve(plan, p, *Request(out, final, pool=p.initial_state))
    return out, final
