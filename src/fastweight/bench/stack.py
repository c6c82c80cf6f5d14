"""A stack of Qwen3.5 layers from transformers, end to end, on each gated delta rule."""

import importlib.util
import inspect
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fastweight import patch_transformers
from fastweight.bench.contenders import CONTENDERS, OURS
from fastweight.bench.report import markdown_table
from fastweight.bench.runner import progress
from fastweight.bench.timing import peak_mib, wall_ms
from fastweight.testing.delta import DeltaCase

_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
_GENERATED = 16  # tokens
_ROUNDS = 5
# Qwen3.5-9B's layers: three of Gated DeltaNet, then one of full attention.
_QWEN = {
    **{"hidden_size": 4096, "intermediate_size": 12288},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
# Those of Qwen3.5-0.8B, for a CPU.
_SMALL = _QWEN | {
    **{"hidden_size": 1024, "intermediate_size": 3584},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
}
_BATCHES = {"cuda": [(4, 4096), (1, 32768)], "cpu": [(1, 128), (16, 16)]}

Switch = Callable[[], AbstractContextManager[Any]]


def _switches(module: Any, peers: Sequence[str], device: torch.device) -> dict[str, Switch]:
    """What puts each contender in the model. Left alone, it would choose between the peers."""
    rules = {}
    if "fla" in peers and device.type == "cuda" and importlib.util.find_spec("fla"):
        load = CONTENDERS["fla"].load
        assert load is not None
        rules["fla"] = [load(DeltaCase((), recurrent=form)) for form in (False, True)]
    if "transformers" in peers:
        rules["transformers"] = [inspect.unwrap(getattr(module, name)) for name in _RULES]

    def switch(pair: Any) -> Switch:
        return lambda: mock.patch.multiple(module, **dict(zip(_RULES, pair, strict=True)))

    return {OURS: patch_transformers} | {name: switch(pair) for name, pair in rules.items()}


def _tasks(model: Any, x: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each returns a result to compare. The weights stay as they are, so that results can agree."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    cotangent = torch.randn_like(x)

    @torch.no_grad()
    def prefill() -> Tensor:
        return model(inputs_embeds=x, use_cache=True).last_hidden_state

    def training_step() -> Tensor:
        inputs = x.detach().requires_grad_()
        model(inputs_embeds=inputs, use_cache=False).last_hidden_state.backward(cotangent)
        optimizer.step()
        optimizer.zero_grad()
        assert inputs.grad is not None
        return inputs.grad

    @torch.no_grad()
    def generate() -> Tensor:
        """The same tokens go to every contender, one at a time."""
        cache = None
        for token in x[:, :_GENERATED].split(1, 1):
            output = model(inputs_embeds=token, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
        return output.last_hidden_state

    return {"prefill": prefill, "training step": training_step, f"{_GENERATED} steps": generate}


def _rows(
    task: Callable[[], Tensor], switches: dict[str, Switch], device: torch.device
) -> list[list[str]]:
    """Contenders take turns, so that a device that warms up slows them alike."""
    results, peaks = {}, {}
    times: dict[str, list[float]] = {name: [] for name in switches}
    for name, switch in switches.items():
        with switch():
            results[name], peaks[name] = task().float(), peak_mib(task, device)
    for _ in range(_ROUNDS):
        for name, switch in switches.items():
            with switch():
                times[name].append(wall_ms(task, device, loops=1))
    return [
        [
            name,
            f"{statistics.median(ms):.1f} ({min(ms):.1f}-{max(ms):.1f})",
            f"{statistics.median(ms) / statistics.median(times[OURS]):.2f}x",
            f"{peaks[name]:.0f}",
            f"{torch.dist(results[name], results[OURS]) / results[OURS].norm():.1e}",
        ]
        for name, ms in times.items()
    ]


def report_stack(device: torch.device, peers: Sequence[str]) -> None:
    """Measure a prefill, a training step and generation, and print the table."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    on_gpu = device.type == "cuda"
    config = qwen.Qwen3_5TextConfig(
        vocab_size=1, num_hidden_layers=4, **_QWEN if on_gpu else _SMALL
    )
    torch.manual_seed(0)
    with device:
        model = qwen.Qwen3_5TextModel(config).to(torch.bfloat16 if on_gpu else torch.float32)
    switches = _switches(qwen, peers, device)
    lines = [["case", "pass", "contender", "wall ms", "over ours", "peak MiB", "from ours"]]
    for batch, tokens in _BATCHES[device.type]:
        x = torch.randn(batch, tokens, config.hidden_size, dtype=model.dtype, device=device)
        for name, task in _tasks(model, x).items():
            progress(f"{batch}x{tokens}, {name}")
            lines += [[f"{batch}x{tokens}", name, *row] for row in _rows(task, switches, device)]
    print(markdown_table(lines, labels=3))
