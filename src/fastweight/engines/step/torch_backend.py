"""The PyTorch back end: a loop over tokens, with the states in a bank of rows. Any device."""

from typing import Any

import torch
from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.engines.step.request import Request
from fastweight.engines.step.torch_tokens import Tokens, read_state
from fastweight.runtime.rows import read_rows, write_rows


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


def _keep_snapshots(r: Request, tokens: Tokens, live: Tensor, states: Tensor) -> None:
    if r.rows is None or (buffer := r.token_states) is None:
        return
    steps, unused = tokens.positions, torch.zeros_like(tokens.positions)
    if r.rows.ndim == 1:
        rows = _entries(r.rows[:, None], tokens.owners, unused)
    else:
        rows, steps = _entries(r.rows, tokens.owners, steps), unused
    wanted = live & (rows >= r.first_row) & (rows < len(buffer)) & (steps < buffer.shape[1])
    write_rows(buffer, (rows, steps), wanted, tokens.user_layout(states))


def serve(p: Problem, *fields: Any) -> None:
    """The bank has a row for each sequence, one for tokens outside all, and maybe one per token."""
    r, tokens, number = Request(*fields), Tokens(p), p.sequences
    count, sequence = len(tokens.v), torch.arange(number, device=p.v.device)
    remembers = any(x is not None for x in (r.rows, r.parents, r.accepted))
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

    out = torch.empty_like(tokens.v)
    for group in tokens.groups:
        state = bank[targets[group]] = tokens.step(bank[sources[group]], group)
        if r.out is not None:
            out[group] = read_state(state, tokens.q[group])

    live = tokens.covered
    if r.skips_padding:
        live = torch.nn.functional.pad(real, (0, 1))[tokens.owners]
    if r.out is not None:
        r.out.copy_(out.where(live[:, None, None], 0).view(r.out.shape))
    if r.final is not None:
        r.final.copy_(tokens.user_layout(bank[ends]))
    if r.writes_back and r.pool is not None:
        write_rows(r.pool, (slots,), real & moves, tokens.user_layout(bank[ends]))
    _keep_snapshots(r, tokens, live, bank[number + 1 :])


def forward(p: Problem, want_final_state: bool) -> tuple[Tensor, Tensor | None]:
    out, final = p.empty_results(want_final_state)
    serve(p, *Request(out, final, pool=p.initial_state))
    return out, final
