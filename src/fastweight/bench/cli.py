"""The command line: `python -m fastweight bench` and `check`."""

import argparse
import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from fastweight.bench import check, report
from fastweight.bench.cases import CPU_CASES, DTYPES, GPU_CASES, Case
from fastweight.bench.contenders import OURS, PEERS
from fastweight.bench.measure import Job
from fastweight.bench.runner import run_jobs
from fastweight.bench.serving import CPU_SERVING_CASES, SERVING_CASES
from fastweight.bench.startup import report_startup
from fastweight.bench.timing import measure_ceilings

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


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
    parser = argparse.ArgumentParser(prog="python -m fastweight")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time fastweight beside every installed peer")
    verify = commands.add_parser("check", help="hold this machine's kernels to the fp64 token loop")
    for command, devices in (bench, ["cuda", "cpu"]), (verify, ["cuda", "cpu", "mps"]):
        command.add_argument("--device", choices=devices, help="default: cuda if there is one")
        shape = command.add_argument_group("one shape, in place of the standard cases")
        shape.add_argument("--lengths", type=_lengths, help="packed lengths, as 8x4096 or 700,37,1")
        shape.add_argument("--heads", type=_pair, metavar="HK/HV", help="key and value heads")
        shape.add_argument("--dims", type=_pair, metavar="K/V", help="default: 128/128")
        shape.add_argument("--dtype", choices=["bf16", "fp16", "fp32"])
        shape.add_argument("--fused", action="store_true", help="norm and gates in the kernel")
    bench.add_argument("--peers", nargs="*", choices=PEERS, help="default: all")
    bench.add_argument("--forward-only", action="store_true")
    bench.add_argument("--only", choices=["chunked", "serving"], help="of the standard cases")
    bench.add_argument(
        "--startup", action="store_true", help="time the import, a cold call and the host instead"
    )
    bench.add_argument(
        "--timeout", type=float, default=1200, help="seconds to compile, and for each row (1200)"
    )
    bench.add_argument("--json", type=_output_path, metavar="FILE", help="write all figures")
    bench.add_argument("--plot", type=_plot_path, metavar="FILE", help="write a .png, .svg or .pdf")
    return parser


def _cases(flags: argparse.Namespace, standard: Sequence[Case]) -> Sequence[Case]:
    """The standard cases, or the first of them as the shape flags change it."""
    if not (flags.lengths or flags.heads or flags.dims or flags.dtype or flags.fused):
        return standard
    base = standard[0]
    heads = flags.heads or (base.key_heads, base.value_heads)
    dims = flags.dims or (base.key_dim, base.value_dim)
    lengths, dtype = flags.lengths or base.lengths, flags.dtype or base.dtype
    return [Case(lengths, heads[0], heads[1], dims[0], dims[1], dtype, flags.fused)]


def _bench(flags: argparse.Namespace, device: torch.device, machine: dict[str, str]) -> bool:
    standard = GPU_CASES if device.type == "cuda" else CPU_CASES
    cases = _cases(flags, standard)
    if flags.only == "serving" and cases is not standard:
        _parser().error("--only: expected no shape flags with serving")
    names = dict.fromkeys([OURS, *(PEERS if flags.peers is None else flags.peers)])
    passes = [False] if flags.forward_only else [False, True]
    jobs = [Job(name, case, backward) for case in cases for backward in passes for name in names]
    if cases is standard and flags.only != "chunked":
        serving = SERVING_CASES if device.type == "cuda" else CPU_SERVING_CASES
        jobs = [] if flags.only else jobs
        jobs += [Job(name, case, False) for case in serving for name in names]
    ceilings = measure_ceilings(device, DTYPES[cases[0].dtype])
    torch.cuda.empty_cache()
    rows = report.make_rows(run_jobs(jobs, device, flags.timeout), ceilings)
    bandwidth, rate = ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e12
    print(f"Floors are at the measured {bandwidth:.0f} GB/s and {rate:.3g} TFLOP/s.\n")
    print(report.format_table(rows))
    if flags.json:
        document = {"machine": machine, "ceilings": ceilings._asdict(), "rows": rows}
        flags.json.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    if flags.plot and any(row["status"] == "ok" for row in rows):
        report.write_plot(rows, machine["device"], flags.plot)
    return all(row["status"] == "ok" for row in rows if row["contender"] == OURS)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if fastweight itself failed a case."""
    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.heads and flags.heads[1] % flags.heads[0]:
        parser.error("--heads: expected HV to be a multiple of HK, got {}/{}".format(*flags.heads))
    device = torch.device(flags.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not torch.get_device_module(device).is_available():
        parser.error(f"--device: this machine has no {device} device")
    machine = report.describe_machine(device)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    if flags.command == "bench" and flags.startup:
        report_startup(device)
        return 0
    if flags.command == "bench":
        return 0 if _bench(flags, device, machine) else 1
    cases = _cases(flags, check.default_cases(device))
    return 0 if check.check([*cases, *check.serving_cases(cases[0], device)], device) else 1
