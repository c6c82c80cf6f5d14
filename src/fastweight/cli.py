"""The command line: `fastweight bench` and `fastweight check`."""

import argparse
import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastweight import __version__
from fastweight.bench import report, sweep
from fastweight.bench.contenders import OURS, PEERS
from fastweight.bench.measure import Job
from fastweight.bench.runner import run_jobs
from fastweight.bench.stack import report_stack
from fastweight.bench.startup import report_startup
from fastweight.bench.timing import measure_ceilings
from fastweight.runtime.device import multiprocessors_of
from fastweight.testing.check import check
from fastweight.testing.delta import DeltaCase
from fastweight.testing.inputs import DTYPES
from fastweight.testing.records import MODELS, RECORDS, Case, Record, Served, records_of

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_FAMILIES = list(dict.fromkeys(record.family for record in RECORDS.values()))


def _pair(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:/([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(
            f"expected a positive number or two, as 16/32, got {text!r}"
        )
    return int(match[1]), int(match[2] or match[1])


def _lengths(text: str) -> tuple[int, ...]:
    lengths = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(?:(\d+)[x×])?(\d+)\s*", part)):
            raise argparse.ArgumentTypeError(
                f"expected lengths such as 8x4096 or 700,37, got {text!r}"
            )
        lengths += [int(match[2])] * int(match[1] or 1)
    if sum(lengths) == 0:
        raise argparse.ArgumentTypeError(f"expected at least one token, got {text!r}")
    return tuple(lengths)


def _output_path(text: str) -> Path:
    """Checked now, so that minutes of measuring are not lost to a typo."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in an existing folder, got {text!r}")
    return path


def _plot_path(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"expected a {', '.join(_PLOT_SUFFIXES)} file, got {text!r}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plotting needs matplotlib: pip install matplotlib")
    return _output_path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastweight")
    parser.add_argument("--version", action="version", version=f"fastweight {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time fastweight beside every installed peer")
    verify = commands.add_parser("check", help="hold this machine's kernels to the fp64 token loop")
    for command, devices in (bench, ["cuda", "cpu"]), (verify, ["cuda", "cpu", "mps"]):
        command.add_argument("--device", choices=devices, help="default: cuda if there is one")
        shape = command.add_argument_group("one shape, in place of the standard cases")
        shape.add_argument("--model", choices=MODELS, help="default: gdn, Gated DeltaNet")
        shape.add_argument("--lengths", type=_lengths, help="packed lengths, as 8x4096 or 700,37,1")
        shape.add_argument(
            "--heads", type=_pair, metavar="HK/HV", help="key and value heads; gsa: key and query"
        )
        shape.add_argument("--dims", type=_pair, metavar="K/V", help="key and value channels")
        shape.add_argument("--dtype", choices=["bf16", "fp16", "fp32"])
        shape.add_argument("--fused", action="store_true", help="norm and gates in the kernel")
    bench.add_argument("--peers", nargs="*", choices=PEERS, help="default: all")
    bench.add_argument("--forward-only", action="store_true")
    bench.add_argument("--only", choices=_FAMILIES, help="of the standard cases")
    instead = bench.add_mutually_exclusive_group()
    instead.add_argument(
        "--startup", action="store_true", help="time the import, a cold call and the host instead"
    )
    instead.add_argument("--stack", action="store_true", help="time a whole Qwen3.5 model instead")
    instead.add_argument(
        "--sweep",
        nargs="?",
        const=0,
        type=int,
        metavar="SEED",
        help="time 30 random batches instead (seed 0)",
    )
    bench.add_argument(
        "--timeout", type=float, default=1200, help="seconds to compile, and for each row (1200)"
    )
    bench.add_argument("--json", type=_output_path, metavar="FILE", help="write all figures")
    bench.add_argument("--plot", type=_plot_path, metavar="FILE", help="write a .png, .svg or .pdf")
    return parser


def _shape(flags: argparse.Namespace) -> dict[str, Any] | None:
    """The fields of a case that the shape flags change, if any flag is given."""
    shape: dict[str, Any] = {}
    if flags.lengths:
        shape |= {"lengths": flags.lengths, "packed": True}
    if flags.dims:
        shape["key_dim"], shape["value_dim"] = flags.dims
    if flags.dtype:
        shape["dtype"] = flags.dtype
    if isinstance(records_of(flags.model or "gdn")[0].case, DeltaCase):
        if flags.heads:
            shape["key_heads"], shape["value_heads"] = flags.heads
        if shape or flags.model or flags.fused:
            shape["fused"] = flags.fused
    elif flags.heads:
        shape |= {"heads": flags.heads[0], "group": flags.heads[1] // flags.heads[0]}
    return shape if shape or flags.model else None


def _bench_cases(flags: argparse.Namespace, device: torch.device) -> list[Case]:
    def timed(record: Record) -> Sequence[Any]:
        return record.on_gpu if device.type == "cuda" else record.on_cpu

    if flags.sweep is not None:
        changes = (_shape(flags) or {}) | {"channel_gate": flags.model == "kda"}
        return [case.but(**changes) for case in sweep.sweep_cases(flags.sweep, device)]
    if (shape := _shape(flags)) is None:
        return [x for r in RECORDS.values() if flags.only in (None, r.family) for x in timed(r)]
    own = records_of(flags.model or "gdn")
    record = next((x for x in own if x.family == flags.only and timed(x)), own[0])
    if flags.only in ("serving", "pool"):
        _parser().error(f"--only: expected no shape flags with {flags.only}")
    if flags.only == "diagonal" and record.family != "diagonal":
        _parser().error("--only: expected --model with diagonal and shape flags")
    if flags.only == "layer":
        if flags.model not in (None, "gdn"):
            _parser().error(f"--only: expected --model gdn with layer, got {flags.model}")
        layer = [timed(x)[0] for x in RECORDS.values() if x.family == "layer"]
        return [
            case.but(**shape | {"packed": len(set(flags.lengths or [0])) > 1}) for case in layer
        ]
    return [timed(record)[0].but(**shape)]


def _check_cases(flags: argparse.Namespace, device: torch.device) -> list[Case]:
    processors, shape = multiprocessors_of(device) if device.type == "cuda" else 0, _shape(flags)
    records = RECORDS.values() if shape is None else records_of(flags.model or "gdn")
    return [case for record in records for case in record.checks(shape, processors)]


def _trains(case: Case) -> bool:
    """Serving and decoding are timed without a backward pass."""
    if isinstance(case, Served):
        return False
    return case.function.startswith("chunk") or max(case.lengths) > 1


def _bench(flags: argparse.Namespace, device: torch.device, machine: dict[str, str]) -> bool:
    cases = _bench_cases(flags, device)
    names = dict.fromkeys([OURS, *(PEERS if flags.peers is None else flags.peers)])
    jobs = [
        Job(name, case, backward)
        for case in cases
        for backward in ([False, True] if _trains(case) and not flags.forward_only else [False])
        for name in names
    ]
    dtype = flags.dtype or ("bf16" if device.type == "cuda" else "fp32")
    ceilings = measure_ceilings(device, DTYPES[dtype])
    torch.cuda.empty_cache()
    rows = report.make_rows(run_jobs(jobs, device, flags.timeout), ceilings)
    bandwidth, rate = ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e12
    print(f"Floors are at the measured {bandwidth:.0f} GB/s and {rate:.3g} TFLOP/s.\n")
    print(report.format_table(rows))
    if flags.sweep is not None:
        print(f"\n{sweep.format_summary(rows)}")
    if flags.json:
        document = {"machine": machine, "ceilings": ceilings._asdict(), "rows": rows}
        flags.json.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    if flags.plot and any(row["status"] == "ok" for row in rows):
        (report if flags.sweep is None else sweep).write_plot(rows, machine["device"], flags.plot)
    return all(row["status"] == "ok" for row in rows if row["contender"] == OURS)


def _check_stack_flags(flags: argparse.Namespace) -> None:
    if importlib.util.find_spec("transformers") is None:
        _parser().error("--stack: it needs transformers: pip install transformers")
    plain = vars(_parser().parse_args(["bench", "--stack"]))
    for name, value in vars(flags).items():
        if name not in ("device", "peers") and value != plain[name]:
            _parser().error(f"--{name.replace('_', '-')}: not allowed with --stack")


def _check_sweep_flags(flags: argparse.Namespace) -> None:
    for name in "lengths", "heads", "only":
        if getattr(flags, name):
            _parser().error(f"--{name}: not allowed with --sweep")
    if flags.model not in (None, "gdn", "kda"):
        _parser().error(f"--sweep: expected a delta rule, got --model {flags.model}")


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if fastweight itself failed a case."""
    parser = _parser()
    flags = parser.parse_args(argv)
    heads = "/".join(map(str, flags.heads or ()))
    if flags.heads and flags.heads[1] % flags.heads[0]:
        parser.error(f"--heads: expected HV to be a multiple of HK, got {heads}")
    if flags.heads and flags.heads[0] != flags.heads[1] and flags.model in ("gla", "rwkv6"):
        parser.error(f"--heads: expected one number for {flags.model}, got {heads}")
    if flags.fused and flags.model not in (None, "gdn", "kda"):
        parser.error(f"--fused: expected a delta rule, got --model {flags.model}")
    if flags.command == "bench" and flags.sweep is not None:
        _check_sweep_flags(flags)
    device = torch.device(flags.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not torch.get_device_module(device).is_available():
        parser.error(f"--device: this machine has no {device} device")
    machine = report.describe_machine(device)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    if flags.command == "bench" and flags.startup:
        report_startup(device, flags.model or "gdn")
        return 0
    if flags.command == "bench" and flags.stack:
        _check_stack_flags(flags)
        report_stack(device, PEERS if flags.peers is None else flags.peers)
        return 0
    if flags.command == "bench":
        return 0 if _bench(flags, device, machine) else 1
    return 0 if check(_check_cases(flags, device), device) else 1
