"""Promise: light. And the package's layers and public surface."""

import ast
import inspect

import pytest
from helpers import ROOT, python

import fastweight

# A folder imports from itself and from those after it.
LAYERS = ["bench", "compat", "integrations", "distributed", "ops", "engines", "tiles", "runtime"]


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
            assert used <= set(LAYERS[rank:]), path
    for path in (package / "reference").glob("*.py"):
        allowed = "torch", "fastweight.reference", "collections.abc"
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


def test_the_signature_is_fixed():
    positional = ["q", "k", "v", "g", "beta", "scale", "initial_state", "output_final_state"]
    for function in fastweight.chunk_gated_delta_rule, fastweight.reference.gated_delta_rule:
        spec = inspect.getfullargspec(function)
        assert spec.args == [*positional, "use_qk_l2norm_in_kernel"]
        assert spec.defaults == (None, None, False, False)
        assert spec.kwonlydefaults == {
            **dict.fromkeys(["cu_seqlens", "cu_seqlens_cpu", "A_log", "dt_bias"]),
            **dict.fromkeys(["state_v_first", "use_gate_in_kernel"], False),
            **dict.fromkeys(["use_beta_sigmoid_in_kernel", "allow_neg_eigval"], False),
        }
    assert fastweight.__all__ == [
        "batch_invariant",
        "chunk_gated_delta_rule",
        "chunk_gla",
        "chunk_gsa",
        "chunk_rwkv6",
        "commit_gated_delta_rule",
        "distributed",
        "fused_recurrent_gated_delta_rule",
        "fused_recurrent_gated_delta_rule_update",
        "fused_recurrent_gla",
        "fused_recurrent_gsa",
        "fused_recurrent_kda",
        "fused_recurrent_rwkv6",
        "patch_fla",
        "patch_transformers",
        "reference",
        "use_backend",
        "verify_gated_delta_rule",
    ]


RECURRENT = "q k v g beta scale initial_state output_final_state cu_seqlens use_qk_l2norm_in_kernel"
POOL = "initial_state_source initial_state_indices"
SERVING = {
    "fused_recurrent_gated_delta_rule": (RECURRENT, 4, ""),
    "fused_recurrent_kda": (RECURRENT, 4, ""),
    "fused_recurrent_gated_delta_rule_update": (
        f"q k v g beta scale {POOL} cu_seqlens use_qk_l2norm_in_kernel disable_state_update "
        "disable_output_calculation intermediate_states_buffer intermediate_state_indices "
        "cache_steps retrieve_parent_token",
        4,
        "out",
    ),
    "verify_gated_delta_rule": (
        f"q k v g beta {POOL} retrieve_parent_token",
        7,
        "scale cu_seqlens max_seqlen use_qk_l2norm_in_kernel",
    ),
    "commit_gated_delta_rule": (
        f"k v g beta {POOL} accepted_token retrieve_parent_token",
        7,
        "cu_seqlens max_seqlen use_qk_l2norm_in_kernel",
    ),
}


@pytest.mark.parametrize("name", SERVING)
def test_the_serving_signatures_are_fixed(name):
    positional, required, keywords = SERVING[name]
    common = "state_v_first use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel"
    spec = inspect.getfullargspec(getattr(fastweight, name))
    assert spec.args == positional.split()
    assert len(spec.args) - len(spec.defaults) == required
    assert set(spec.kwonlyargs) == {*f"{keywords} {common} allow_neg_eigval cu_seqlens_cpu".split()}
    assert not any([*spec.defaults, *spec.kwonlydefaults.values()])
