"""`python -m fastweight bench` and `check`."""

import functools
import json
import re

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, ROOT, python

import fastweight
from fastweight import chunk_gated_delta_rule, cli
from fastweight.bench import measure, report, runner, stack, sweep, timing
from fastweight.bench.measure import Job, Measurement
from fastweight.testing import check
from fastweight.testing.delta import DeltaCase
from fastweight.testing.records import MODELS, RECORDS
from fastweight.testing.serving import TASKS

SHAPE = ["--lengths", "70,3", "--heads", "1/2", "--dims", "128", "--dtype", "bf16"]


def fake_peer(folder, source):
    """A module that takes the place of transformers."""
    package = folder / "transformers" / "models" / "qwen3_next"
    package.mkdir(parents=True)
    for parent in package, package.parent, package.parent.parent:
        (parent / "__init__.py").touch()
    (package / "modeling_qwen3_next.py").write_text(source)


@pytest.mark.slow
def test_bench_reports_figures_and_a_failing_peer(tmp_path, monkeypatch):
    fake_peer(tmp_path, "raise ImportError('no kernels today')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = python(
        "-m", "fastweight", "bench", *SHAPE, "--peers", "flashqla", "transformers", *files
    )
    assert "transformers: failed: ImportError: no kernels today" in done.stdout
    assert (
        "flashqla: not installed" in done.stdout or "flashqla: needs a GPU" in done.stdout or ON_GPU
    )
    assert "[1/" in done.stderr
    ours = [
        row for row in json.loads(files[1].read_text())["rows"] if row["contender"] == "fastweight"
    ]
    assert [row["pass"] for row in ours] == ["forward", "with backward"]
    assert all(
        0 < row["error"] < 6e-3 and row["kernel_ms"] > 0 and row["peak_mib"] > 0 for row in ours
    )
    assert "dq" in ours[1]["errors"]
    assert files[3].read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_survives_a_peer_that_dies(tmp_path, monkeypatch):
    fake_peer(tmp_path, "import os; os._exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = python("-m", "fastweight", "bench", *SHAPE, "--forward-only", "--peers", "transformers")
    assert "transformers: failed: its process ended with code 7" in done.stdout
    assert "| fastweight" in done.stdout


@pytest.mark.slow
def test_bench_times_serving(tmp_path):
    path = tmp_path / "out.json"
    python("-m", "fastweight", "bench", "--only", "serving", "--device", "cpu", "--json", path)
    rows = [row for row in json.loads(path.read_text())["rows"] if row["contender"] == "fastweight"]
    assert sorted(row["shape"]["task"] for row in rows) == sorted([*TASKS, "decode"])
    assert all(0 < row["error"] < 6e-3 and row["kernel_ms"] > 0 for row in rows)


def test_bench_times_whole_cycles_of_a_pool(monkeypatch):
    case = RECORDS["serve_gated_delta_mixer"].case.but(lengths=(4,) * 16, packed=False, draft=True)
    case = case.but(key_dim=8, value_dim=8)
    monkeypatch.setattr(measure.timing, "wall_ms", lambda call, _: call() and 6.0)
    found = measure.measure(measure.Job("fastweight", case, False), torch.device("cpu"))
    assert (case.cycle, found.wall_ms) == (3, 6.0 / (2 * 3))  # paths of 3 tokens, and two batches
    assert 0 < found.errors["o"] < 1.2e-2


@pytest.mark.slow
def test_bench_times_the_rest_of_a_layer(tmp_path):
    pytest.importorskip("transformers")
    flags = "--lengths", "2x9", "--heads", "1/2", "--dims", "16/8", "--peers", "transformers"
    path = tmp_path / "out.json"
    assert (
        cli.main(["bench", "--only", "layer", "--device", "cpu", *flags, "--json", str(path)]) == 0
    )
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 3 * 2 * 2  # operators, passes and contenders
    assert all(0 < row["error"] < 1e-4 and row["kernel_ms"] > 0 for row in rows)


def test_check_fails_on_a_faulty_commit(monkeypatch, capsys):
    idle = functools.wraps(fastweight.commit_gated_delta_rule)(lambda **_: None)
    monkeypatch.setattr(fastweight, "commit_gated_delta_rule", idle)
    assert not check.check([RECORDS["commit_gated_delta_rule"].case], DEVICE)
    assert "in final_state" in capsys.readouterr().out


def test_ratios():
    case = RECORDS["chunk_gated_delta_rule"].on_gpu[0]
    times = {"fastweight": 0.5, "fla": 2.0, "flashqla": 1.0}
    outcomes = {Job(n, case, False): Measurement(t, t, 1, {"o": 0.1}) for n, t in times.items()}
    outcomes[Job("flashinfer", case, False)] = "not installed"
    rows = report.make_rows(outcomes, timing.Ceilings(4.3e12, 790e12))
    assert [row.get("speedup_over_best_peer") for row in rows] == [2, 0.5, 1, None]
    assert rows[0]["floor_ms"] == pytest.approx(808 * 2**20 / 4.3e9)
    assert report.format_table(rows).endswith("flashinfer: not installed (rows missing: 1)")


@pytest.mark.parametrize("seed", range(4))
def test_a_sweep_covers_its_ranges(seed):
    cases = sweep.sweep_cases(seed, torch.device("cuda"))
    assert cases == sweep.sweep_cases(seed, torch.device("cuda"))
    assert not set(cases) & set(sweep.sweep_cases(seed + 1, torch.device("cuda")))
    assert len(set(map(str, cases))) == 30
    assert all(2048 <= sum(case.lengths) <= 65536 for case in cases)
    lengths = [length for case in cases for length in case.lengths]
    assert 1 <= min(lengths) < 8 < 8192 < max(lengths)
    assert {case.value_heads // case.key_heads for case in cases} == {1, 2, 3, 4}
    assert {4, 64} < {case.value_heads for case in cases}


def test_a_sweeps_summary_counts_the_batches_without_a_ratio():
    cases, outcomes = sweep.sweep_cases(0, torch.device("cpu"))[:5], {}
    times = [(1, 8, 9), (2, 3, 1), (1, 2, "failed"), (1, "failed", "failed"), ("failed", 1, 1)]
    for case, row in zip(cases, times, strict=True):
        for name, t in zip(("fastweight", "fla", "flashqla"), row, strict=True):
            outcome = t if t == "failed" else Measurement(t, t, 1, {"o": 0.1})
            outcomes[Job(name, case, False)] = outcome
    outcomes[Job("fastweight", cases[0], True)] = Measurement(1, 1, 1, {"o": 0.1})
    summary = sweep.format_summary(report.make_rows(outcomes, timing.Ceilings(1e12, 1e12)))
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in summary.splitlines()]
    assert cells[2] == ["forward", str(cases[1]), "3 of 5", "0.50x", "2.00x", "2.00x"]
    assert cells[3] == ["with backward", "-", "0 of 1", "-", "-", "-"]


@pytest.mark.slow
def test_bench_sweeps_in_waves(tmp_path, monkeypatch, capfd):
    pytest.importorskip("transformers")
    monkeypatch.setattr(sweep, "_BATCHES", 2)
    monkeypatch.setattr(runner, "_MOST_PROCESSES", 1)
    flags = "--sweep", "3", "--dims", "8", "--device", "cpu", "--peers", "transformers"
    assert cli.main(["bench", *flags, "--plot", str(tmp_path / "out.svg")]) == 0
    printed = capfd.readouterr()
    assert printed.err.count("Warming up 1 processes") == printed.out.count("2 of 2") == 2
    assert "[8/8]" in printed.err
    assert "key/value heads" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize("flag", ["--lengths=9", "--heads=2", "--only=kda", "--model=gla"])
def test_a_sweep_refuses_what_it_would_ignore(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--sweep", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_bench_times_padded_offsets_without_states():
    case = RECORDS["chunk_gated_delta_rule"].on_gpu[-1]
    assert str(case) == "16/32 8x512 padded to 2048 stateless"
    case = case.but(lengths=(9, 9, 0, 0, 0), key_dim=8, value_dim=8, dtype="fp32")
    errors = measure.errors_of(Job("fastweight", case, True), torch.device("cpu"))
    assert errors.keys() == {"o", "dq", "dk", "dv", "dg", "dbeta"}
    assert 0 < max(errors.values()) < 2e-5


def test_peak_memory_counts_what_is_alive_together():
    def call():
        kept = torch.empty(2**20, dtype=torch.uint8, device=DEVICE)
        for _ in range(3):
            torch.empty(2**21, dtype=torch.uint8, device=DEVICE)
        return kept

    assert timing.peak_mib(call, DEVICE) == 3


def test_check_passes(capsys):
    assert cli.main(["check", *(SHAPE if ON_GPU else [])]) == 0
    assert "agree with the fp64 token loop" in capsys.readouterr().out


@pytest.mark.parametrize("model", MODELS)
def test_check_takes_each_model(capsys, model):
    assert cli.main(["check", "--model", model, "--device", "cpu", "--lengths", "9,3"]) == 0
    lines = re.findall(r"^\[.*", capsys.readouterr().out, re.MULTILINE)
    assert len(lines) > 1
    assert all((model in line) == (model != "gdn") for line in lines)


@pytest.mark.slow
def test_check_in_several_processes(monkeypatch, capsys):
    """A case that raises there is run again here, and reported."""
    monkeypatch.setattr(check, "_count_processes", lambda device: 2)
    cases = [DeltaCase((9,), 1, 2), DeltaCase((9,), 2, 3), DeltaCase((5,), 1, 2)]
    assert not check.check(cases, torch.device("cpu"))
    printed = capsys.readouterr().out
    assert "2 layers in 2 processes" in printed
    assert re.findall(r"\] (.*?): (\w+)", printed) == [
        ("1/2 1x9", "ok"),
        ("2/3 1x9", "FAILED"),
        ("1/2 1x5", "ok"),
    ]


def test_the_version_and_the_console_script(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"fastweight {fastweight.__version__}\n"
    assert 'fastweight = "fastweight.cli:main"' in (ROOT / "pyproject.toml").read_text()


FAULTS = {
    "wrong": "worst error",
    "nan": "error inf|changed",
    "unsteady": "changed",
    "crash": "resources",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_check_fails_on_a_faulty_kernel(monkeypatch, capsys, fault):
    @functools.wraps(chunk_gated_delta_rule.__wrapped__)
    def faulty(**arguments):
        o, state = chunk_gated_delta_rule(**arguments)
        if fault == "crash":
            raise RuntimeError("out of resources")
        factors = {"wrong": 1.02, "nan": torch.nan, "unsteady": 1 + 1e-6 * torch.rand_like(state)}
        return o, state * factors[fault]

    monkeypatch.setattr(fastweight, "chunk_gated_delta_rule", faulty)
    assert not check.check([DeltaCase((9,), 1, 2)], DEVICE)
    assert re.search(f"FAILED.*({FAULTS[fault]})", capsys.readouterr().out)


@pytest.mark.parametrize(
    "flags",
    [
        ["--heads", "3/4"],
        ["--heads", "0"],
        ["--lengths", "8*4096"],
        ["--lengths", "0"],
        ["--json", "no/such/folder/out.json"],
        ["--plot", "out.txt"],
    ],
    ids=" ".join,
)
def test_bad_flags(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", *flags])
    assert f"{flags[0]}: expected" in capsys.readouterr().err


@pytest.mark.slow
def test_startup_costs(capfd):
    assert cli.main(["bench", "--startup", "--device", "cpu"]) == 0
    assert re.search(r"import.*: [\d.]+ s\ncold first.*: [\d.]+ s", capfd.readouterr().out)


@pytest.mark.slow
def test_a_stack_of_layers(capsys, monkeypatch):
    pytest.importorskip("transformers")
    small = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 32}
    small["initializer_range"] = 0.2  # or the mixer's share would round away
    monkeypatch.setattr(stack, "_SIZES", stack._SIZES | small)
    monkeypatch.setattr(stack, "_BATCHES", {"cpu": [(2, 3)]})
    assert cli.main(["bench", "--stack", "--device", "cpu"]) == 0
    table = capsys.readouterr().out
    rows = re.findall(r"\| transformers +\|.*\| +(\S+) \|", table)
    assert len(rows) == table.count("no mixer") == 3
    assert all(0 < float(difference) < 1e-4 for difference in rows)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--stack", "--json", "out.json"])
    assert "--json: not allowed with --stack" in capsys.readouterr().err
