"""Promise: light. And the package's layers and public surface."""

import ast
import re

from support.helpers import ROOT, python

import fastweight
from fastweight.testing.records import RECORDS

# A folder imports from itself and from those after it.
LAYERS = [
    "bench",
    "testing",
    "plugins",
    "compat",
    "integrations",
    "nn",
    "distributed",
    "ops",
    "engines",
    "tiles",
    "runtime",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    package = ROOT / "src" / "fastweight"
    assert {p.parent.name for p in package.glob("*/__init__.py")} == {*LAYERS, "reference"}
    for rank, layer in enumerate(LAYERS[1:], 1):
        for path in (package / layer).rglob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("fastweight.")}
            assert used <= {
                *LAYERS[rank:],
                *(["reference", *fastweight.__all__] * (layer == "testing")),
            }, path
    for path in (package / "reference").glob("*.py"):
        allowed = "torch", "typing", "fastweight.reference", "collections.abc"
        assert all(name.startswith(allowed) for name in imports(path)), path


def test_importing_loads_nothing_but_its_own_modules():
    script = """
import sys, torch
before = set(sys.modules)
import fastweight, fastweight.compat.flashqla, fastweight.compat.sglang, fastweight.compat.vllm
added = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert added == {"fastweight"}, added
assert not torch.cuda.is_initialized()
x = torch.ones(1, 3, 1, 2)
fastweight.chunk_gated_delta_rule(x, x, x, -x[..., 0], x[..., 0])
fastweight.fused_recurrent_gated_delta_rule_update(x, x, x, -x[..., 0])
print("triton" in set(sys.modules) - before)
"""
    assert python("-c", script).stdout.strip() == "False"


def test_private_names_stand_in_one_file():
    """Gluon, which is experimental as a whole, has a file of its own for its names."""
    private = re.compile(
        r"\b(torch|triton|tl|forward_ad)(\.\w+)*\._(?!_)"
        r"|\btriton\.(runtime|compiler|knobs)|import knobs"
    )
    package = ROOT / "src" / "fastweight"
    found = {x.name for x in package.rglob("*.py") if private.search(x.read_text(encoding="utf-8"))}
    assert found <= {"unstable.py"}


def test_every_operator_has_a_record():
    functions = {
        name for name in fastweight.__all__ if hasattr(getattr(fastweight, name), "__signature__")
    }
    assert functions == set(RECORDS)
    assert set(fastweight.__all__) - functions == {
        *("batch_invariant", "use_backend", "patch_fla", "patch_transformers"),
        *("distributed", "nn", "reference", "StatePool"),
    }
