"""Benchmark results as rows, a Markdown table and a plot."""

import contextlib
import importlib.metadata
import os
import platform
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import fastweight
from fastweight.bench.contenders import CONTENDERS, OURS, PEERS
from fastweight.bench.measure import Job, Measurement
from fastweight.bench.runner import Outcome
from fastweight.bench.timing import Ceilings
from fastweight.testing.records import Case, Served

Row = dict[str, Any]

_PASSES = ("forward", "with backward")
_SERVING = "serving"
_COLUMNS = {
    "kernel ms": ("kernel_ms", "{:.4f}"),
    "wall ms": ("wall_ms", "{:.3f}"),
    "host us": ("host_us", "{:.0f}"),
    "new length us": ("new_length_us", "{:.0f}"),
    "vs best peer": ("speedup_over_best_peer", "{:.2f}x"),
    "over floor": ("ratio_to_floor", "{:.1f}x"),
    "peak MiB": ("peak_mib", "{:.0f}"),
    "error": ("error", "{:.1e}"),
}


def describe_machine(device: torch.device) -> dict[str, str]:
    name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type != "cpu":
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    machine = {"device": name, OURS: fastweight.__version__, "torch": str(torch.__version__)}
    if forced := os.environ.get("FASTWEIGHT_BACKEND"):
        machine["backend"] = forced
    peers = [CONTENDERS[name].distribution for name in PEERS]
    for distribution in ("triton", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[distribution] = importlib.metadata.version(distribution)
    return machine


def least_work(case: Case, backward: bool) -> tuple[int, int]:
    """The bytes that a call must move, and the arithmetic that its operators count."""
    arguments = case.arguments("meta")
    with FlopCounterMode(display=False) as counter:
        case.run(arguments, cotangents=None if backward else {})
    return case.compulsory_bytes(arguments, backward), counter.get_total_flops()


def make_rows(outcomes: dict[Job, Outcome], ceilings: Ceilings) -> list[Row]:
    """One row per job. Its `status` is "ok" or says why it has no figures."""
    rows = []
    for job, outcome in outcomes.items():
        row: Row = {
            "case": str(job.case),
            "pass": _SERVING if isinstance(job.case, Served) else _PASSES[job.backward],
            "contender": job.contender,
        }
        row |= {"shape": asdict(job.case), "status": outcome if isinstance(outcome, str) else "ok"}
        if isinstance(outcome, Measurement):
            moved, flops = least_work(job.case, job.backward)
            floor = max(moved / ceilings.bytes_per_second, flops / ceilings.flops_per_second)
            peers = (outcomes.get(replace(job, contender=name)) for name in PEERS)
            best = min((m.kernel_ms for m in peers if isinstance(m, Measurement)), default=None)
            row |= asdict(outcome) | {"error": max(outcome.errors.values())}
            row |= {"bytes": moved, "flops": flops, "floor_ms": 1e3 * floor}
            row["ratio_to_floor"] = outcome.kernel_ms / row["floor_ms"]
            row["speedup_over_best_peer"] = None if best is None else best / outcome.kernel_ms
        rows.append(row)
    return rows


def markdown_table(lines: list[list[str]], labels: int) -> str:
    """The first line is the heading. Columns after the first `labels` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{{:{'<' if n < labels else '>'}{width}}}" for n, width in enumerate(widths)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(forms)} |".format(*x) for x in (lines[0], rule, *lines[1:]))


def format_table(rows: list[Row]) -> str:
    """The measured rows, then a line for each reason that a contender has none."""
    labels = ["case", "pass", "contender"]
    lines = [[*labels, *_COLUMNS]]
    for row in rows:
        if row["status"] == "ok":
            figures = [
                "-" if row[key] is None else form.format(row[key])
                for key, form in _COLUMNS.values()
            ]
            lines.append([row[label] for label in labels] + figures)
    missing = Counter((row["contender"], row["status"]) for row in rows if row["status"] != "ok")
    notes = [f"{name}: {why} (rows missing: {count})" for (name, why), count in missing.items()]
    return "\n".join([markdown_table(lines, len(labels)), "", *notes]).rstrip()


def write_plot(rows: list[Row], title: str, path: Path) -> None:
    """Bars of kernel time by case, one panel per pass. Serving is drawn only if it is alone."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["status"] == "ok"]
    rows = [row for row in rows if row["pass"] != _SERVING] or rows
    cases, passes, names = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("case", "pass", "contender")
    )
    figure = Figure(
        (5.5 * len(passes), 1.5 + len(cases) * (0.2 + 0.17 * len(names))), layout="constrained"
    )
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    height = 0.8 / len(names)
    for panel, label in zip(panels, passes, strict=True):
        for index, name in enumerate(names):
            own = [row for row in rows if (row["pass"], row["contender"]) == (label, name)]
            positions = [cases.index(row["case"]) - 0.4 + (index + 0.5) * height for row in own]
            times = [row["kernel_ms"] for row in own]
            bars = panel.barh(positions, times, height, label=name, color=f"C{index}")
            panel.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        panel.set(title=label, xlabel="kernel time, ms (less is better)", xmargin=0.1)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names)
    )
    figure.suptitle(title)
    figure.savefig(path)
