"""The fp64 token loop over one long sequence. Its whole graph would fill gigabytes, slowly."""

import torch
from support.helpers import TOKENWISE

from fastweight.testing.accuracy import evaluate_exactly


def exact_in_pieces(arguments, cotangents, loop, size=256):
    """As `evaluate_exactly`. States are carried forward, and then their gradients backward."""
    arguments = {name: x for name, x in arguments.items() if name != "cu_seqlens"}
    starts = range(0, arguments["v"].shape[1], size)

    def piece(tensors, start):
        return {n: x[:, start : start + size] if n in TOKENWISE else x for n, x in tensors.items()}

    def renamed(results, old, new):
        return {n.replace(old, new): x for n, x in results.items() if n.startswith(old)}

    pieces, states = [], {}
    for start in starts:
        pieces.append(piece(arguments, start) | states)
        states = renamed(evaluate_exactly(pieces[-1], None, loop), "final", "initial")
    runs, d_states = [], {}
    for start in reversed(starts):
        runs.insert(0, evaluate_exactly(pieces.pop(), piece(cotangents, start) | d_states, loop))
        d_states = renamed(runs[0], "dinitial", "final")

    def joined(name):
        parts = [run[name] for run in runs]
        if name.endswith("state"):
            return parts[-1 if name.startswith("final") else 0]
        return torch.cat(parts, 1) if name in TOKENWISE else sum(parts)

    return {name: joined(name) for name in runs[0]}
