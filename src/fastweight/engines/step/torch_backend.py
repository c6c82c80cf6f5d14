"""The PyTorch back end: a loop over tokens, with the states in a bank of rows. Any device.

On a CPU, it hands plain decoding to `torch_chains`.
"""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.delta.torch_activations import Activations
from fastweight.engines.step import torch_chains
from fastweight.engines.step.request import PER_SEQUENCE, Request
from fastweight.engines.step.torch_tokens import Tokens, read_state
from fastweight.runtime.groups import Groups, has_groups
from fastweight.runtime.rows import overwrite, read_rows, write_rows


def _entries(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Those of a table of indices, or -1 outside it."""
    padded = torch.nn.functional.pad(table.long(), (0, 1, 0, 1), value=-1)
    return padded[rows, columns.where((columns >= 0) & (columns < table.shape[1]), -1)]


def _start_slots(r: Request, sequence: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's slot, and whether that is not padding."""
    slots = sequence if r.slots is None else r.slots.long()
    if r.resume is not None:
        slots = _entries(slots, sequence, r.resume.long() - 1)
    return slots, (slots >= r.first_slot) & (slots < (0 if r.pool is None else len(r.pool)))


def _keep(r: Request, tokens: Tokens, live: Tensor, buffer: Tensor | None, kept: Tensor) -> None:
    """Write something of each token to its row and step."""
    if r.rows is None or buffer is None:
        return
    steps, unused = tokens.positions, torch.zeros_like(tokens.positions)
    if r.rows.ndim == 1:
        rows = _entries(r.rows[:, None], tokens.owners, unused)
    else:
        rows, steps = _entries(r.rows, tokens.owners, steps), unused
    wanted = live & (rows >= r.first_row) & (rows < len(buffer)) & (steps < buffer.shape[1])
    write_rows(buffer, (rows, steps), wanted, kept)


def _serve_from_bank(p: Problem, r: Request) -> None:
    """The bank has a row for each sequence, one for spare tokens, and maybe one per token."""
    tokens, number = Tokens(p), p.sequences
    count, sequence = len(tokens.v), torch.arange(number, device=p.v.device)
    remembers = any(x is not None for x in (r.token_states, r.parents, r.accepted))
    bank = tokens.new_states(number + 1 + (count if remembers else 0))
    slots, real = _start_slots(r, sequence)
    if r.pool is not None:
        bank[:number] = tokens.user_layout(read_rows(r.pool, slots, real))

    last = tokens.lengths - 1 if r.accepted is None else r.accepted.long()
    moves = (last >= 0) & (last < tokens.lengths)
    sources = targets = tokens.owners
    ends = sequence
    if remembers:
        targets = torch.arange(count, device=bank.device) + number + 1
        parents = tokens.positions - 1
        if r.parents is not None:
            parents = _entries(r.parents, tokens.owners, tokens.positions)
        follows = (parents >= 0) & (parents < tokens.positions)
        sources = torch.where(follows, targets - tokens.positions + parents, tokens.owners)
        ends = torch.where(moves, number + 1 + tokens.starts + last, sequence)

    out, errors = torch.empty_like(tokens.v), torch.empty_like(tokens.v)
    for step in tokens.steps:
        decayed = tokens.decayed(bank[sources[step]], step)
        error = errors[step] = tokens.errors(decayed, step)
        state = bank[targets[step]] = tokens.written(decayed, error, step)
        if r.out is not None:
            out[step] = read_state(state, tokens.q[step])

    live = tokens.covered
    if r.skips_padding:
        live = torch.nn.functional.pad(real, (0, 1))[tokens.owners]
    if r.out is not None:
        r.out.copy_(out.where(live[:, None, None], 0).view(r.out.shape))
    if r.final is not None:
        r.final.copy_(tokens.user_layout(bank[ends]))
    if r.writes_back and r.pool is not None:
        write_rows(r.pool, (slots,), real & moves, tokens.user_layout(bank[ends]))
    _keep(r, tokens, live, r.token_states, tokens.user_layout(bank[number + 1 :]))
    if r.updates is not None:
        _keep(r, tokens, live, r.updates, errors * tokens.beta)
        _keep(r, tokens, live, r.keys, tokens.k)
        _keep(r, tokens, live, r.log_gates, Activations(p).gate.flatten(0, 1))


def _serve(p: Problem, r: Request) -> None:
    plain = r.parents is None and r.rows is None and r.accepted is None and r.resume is None
    with torch.inference_mode():  # in which the pool may have been made
        (torch_chains.serve if plain and torch_chains.takes(p) else _serve_from_bank)(p, r)


def serve(p: Problem, *fields: Any) -> None:
    r = Request(*fields)
    if not has_groups(p):
        return _serve(p, r)
    if r.pool is not None and r.slots is None:
        r = r._replace(slots=torch.arange(p.sequences))
    tables = {name: x for name in PER_SEQUENCE if (x := getattr(r, name)) is not None}
    out = None if r.out is None else p.v.new_zeros(p.v.shape)  # the request's may be an input
    for group in Groups(p, most=p.sequences).all:
        dense, own = group.of(p), {name: x[group.members] for name, x in tables.items()}
        rows = None if out is None else dense.v.new_empty(dense.v.shape)
        _serve(dense, r._replace(out=rows, **own))
        if out is not None and rows is not None:
            group.write(out, rows)
    if r.out is not None and out is not None:
        overwrite(r.out, out)


def _forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    if torch_chains.takes(p):
        return torch_chains.forward(p, want_final_state)
    out, final = p.empty_results(want_final_state)
    _serve_from_bank(p, Request(out, final, pool=p.initial_state))
    return out, final


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    if has_groups(p):
        return Groups(p).forward(lambda _, x: _forward(x, want_final_state), want_final_state)
    return _forward(p, want_final_state)
