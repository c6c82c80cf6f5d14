"""Seeded random batches, and how fastweight stands against the best peer over all of them."""

import math
import operator
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

from fastweight.bench.contenders import OURS
from fastweight.bench.report import Row, markdown_table
from fastweight.testing.delta import DeltaCase

_BATCHES = 30
# Peers compile for minutes for each pair of key and value heads, so there are few.
_HEADS = (4, 4), (2, 8), (16, 16), (16, 32), (16, 48), (16, 64)
_TOKENS = {"cuda": (2048, 65536), "cpu": (64, 2048)}  # in a batch
_LEAST_MEDIAN, _MOST_MEDIANS = 32, 256  # a median's tokens, and how many of them fill a batch
_SPREADS = 0.5, 2.0  # standard deviations of the lengths' logarithms
_heads = operator.itemgetter("key_heads", "value_heads")


@dataclass(frozen=True)
class _Batch(DeltaCase):
    def __str__(self) -> str:
        return f"{super().__str__()}, {sum(self.lengths)} tokens, longest {max(self.lengths)}"


def _log_uniform(source: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** source.random()


def _lengths(source: random.Random, tokens: int) -> tuple[int, ...]:
    """Log-normal ones. The last is cut to fit, as a trainer's packing or a server's budget does."""
    median = _log_uniform(source, max(tokens / _MOST_MEDIANS, _LEAST_MEDIAN), tokens)
    spread, lengths = source.uniform(*_SPREADS), list[int]()
    while room := tokens - sum(lengths):
        lengths.append(min(math.ceil(source.lognormvariate(math.log(median), spread)), room))
    return tuple(lengths)


def sweep_cases(seed: int, device: torch.device) -> list[DeltaCase]:
    source, dtype = random.Random(seed), "bf16" if device.type == "cuda" else "fp32"
    sizes = [round(_log_uniform(source, *_TOKENS[device.type])) for _ in range(_BATCHES)]
    return [
        _Batch(_lengths(source, tokens), *_HEADS[n % len(_HEADS)], dtype=dtype)
        for n, tokens in enumerate(sizes)
    ]


def _by_pass(rows: list[Row]) -> dict[str, list[Row]]:
    ours = [row for row in rows if row["contender"] == OURS]
    return {row["pass"]: [x for x in ours if x["pass"] == row["pass"]] for row in ours}


def _speedup(row: Row) -> float:
    """Zero where fastweight or every peer has no time."""
    return row.get("speedup_over_best_peer") or 0.0


def format_summary(rows: list[Row]) -> str:
    """For each pass, the speed-up over whichever peer is the fastest on each batch."""
    lines = [["pass", "worst batch", "compared", "worst", "median", "geometric mean"]]
    for name, own in _by_pass(rows).items():
        if not (compared := sorted(filter(_speedup, own), key=_speedup)):
            lines.append([name, "-", f"0 of {len(own)}", "-", "-", "-"])
            continue
        ratios = [*map(_speedup, compared)]
        figures = ratios[0], statistics.median(ratios), statistics.geometric_mean(ratios)
        count = f"{len(compared)} of {len(own)}"
        lines.append([name, compared[0]["case"], count, *(f"{x:.2f}x" for x in figures)])
    return markdown_table(lines, 2)


def write_plot(rows: list[Row], title: str, path: Path) -> None:
    """A point for each batch's speed-up by its tokens, coloured by heads. A panel to a pass."""
    from matplotlib.figure import Figure

    passes = _by_pass(rows)
    figure = Figure((5.5 * len(passes), 4.5), layout="constrained")
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    for panel, (name, own) in zip(panels, passes.items(), strict=True):
        for heads in _HEADS:
            points = [row for row in own if _speedup(row) and _heads(row["shape"]) == heads]
            tokens = [sum(row["shape"]["lengths"]) for row in points]
            panel.scatter(tokens, [*map(_speedup, points)], label="{}/{}".format(*heads))
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(title=name, xlabel="tokens in the batch")
        panel.set_xscale("log", base=2)
    panels[0].set(ylabel="speed-up over the best peer (more is better)", ylim=(0, None))
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, title="key/value heads", loc="outside lower center", ncols=3)
    figure.suptitle(title)
    figure.savefig(path)
