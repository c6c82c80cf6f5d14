"""A whole Qwen3.5 model from transformers, with each contender between its layers' projections."""

import contextlib
import functools
import importlib.util
import inspect
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fastweight import patch_transformers
from fastweight.bench import layer_peers
from fastweight.bench.contenders import CONTENDERS, OURS
from fastweight.bench.report import markdown_table
from fastweight.bench.runner import progress
from fastweight.bench.timing import peak_mib, timed_ms
from fastweight.testing.delta import DeltaCase
from fastweight.testing.layer import CONVOLUTION, NORM

_FUNCTIONS = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("causal_conv1d_fn", "causal_conv1d_update"),
)
_OF_THE_RULE = "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"
_FLOOR = "no mixer"
_GENERATED = 16  # tokens
_ROUNDS = 5
# Those of Qwen3.5-0.8B. Every fourth layer is full attention.
_SIZES = {
    **{"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
_BATCHES = {"cuda": [(4, 4096)], "cpu": [(1, 256), (8, 32)]}

Switch = Callable[[], contextlib.AbstractContextManager[Any]]
Task = Callable[[], Tensor]


@contextlib.contextmanager
def _with_fla(qwen: Any) -> Iterator[None]:
    """Its rule, convolution and norm."""
    from fla.modules.causal_conv1d import causal_conv1d_update

    operators, load = layer_peers.of_fla(), CONTENDERS["fla"].load
    assert load is not None

    def convolve(x: Tensor, weight: Tensor, bias: Any, activation: str, **_: Any) -> Tensor:
        return operators[CONVOLUTION](x.mT, weight, bias, activation=activation)[0].mT

    def update(x: Tensor, state: Tensor, weight: Tensor, bias: Any, activation: str) -> Tensor:
        return causal_conv1d_update(x.mT, state, None, weight, bias, activation)[0].mT

    def norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
        return operators[NORM](x, gate, module.weight, module.variance_epsilon)

    def rule(operator: Any, *tokens: Tensor, **options: Any) -> Any:
        """The model also passes on its own keywords."""
        return operator(*tokens, **{name: options[name] for name in _OF_THE_RULE})

    rules = (functools.partial(rule, load(DeltaCase((), recurrent=x))) for x in (False, True))
    functions: Any = dict(zip(_FUNCTIONS, (*rules, convolve, update), strict=True))
    with (
        mock.patch.multiple(qwen, **functions),
        mock.patch.object(qwen.Qwen3_5RMSNormGated, "forward", norm),
    ):
        yield


def _projections_alone(layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    """One sum keeps the two wide ones in the backward pass."""
    qkv, z = layer.in_proj_qkv(hidden_states), layer.in_proj_z(hidden_states)
    return layer.out_proj(z + qkv[..., -z.shape[2] :])


def _switches(qwen: Any, peers: Sequence[str], device: torch.device) -> dict[str, Switch]:
    """What puts each contender in the model. Left alone, it would choose between the peers."""
    switches: dict[str, Switch] = {OURS: patch_transformers}
    if "fla" in peers and device.type == "cuda" and importlib.util.find_spec("fla"):
        switches["fla"] = lambda: _with_fla(qwen)
    if "transformers" in peers:
        plain = {name: inspect.unwrap(getattr(qwen, name)) for name in _FUNCTIONS}
        switches["transformers"] = lambda: mock.patch.multiple(qwen, **plain)
    layer = qwen.Qwen3_5GatedDeltaNet
    return switches | {_FLOOR: lambda: mock.patch.object(layer, "forward", _projections_alone)}


def _tasks(model: Any, x: Tensor) -> dict[str, tuple[Task, int]]:
    """Each returns a result to compare, and comes with the number of its tokens."""
    cotangent, steps = torch.randn_like(x), x[:, :_GENERATED].split(1, 1)

    @torch.no_grad()
    def prefill() -> Tensor:
        return model(inputs_embeds=x, use_cache=True).last_hidden_state

    def train() -> Tensor:
        inputs = x.detach().requires_grad_()
        model(inputs_embeds=inputs, use_cache=False).last_hidden_state.backward(cotangent)
        model.zero_grad()
        assert inputs.grad is not None
        return inputs.grad

    @torch.no_grad()
    def generate() -> Tensor:
        """The same tokens go to every contender, one at a time."""
        cache = None
        for token in steps:
            output = model(inputs_embeds=token, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
        return output.last_hidden_state

    rows, tokens = x.shape[:2]
    return {
        "prefill": (prefill, rows * tokens),
        "with backward": (train, rows * tokens),
        "generation": (generate, rows * len(steps)),
    }


def _rows(
    task: Task, tokens: int, switches: dict[str, Switch], device: torch.device
) -> Iterator[list[str]]:
    """Contenders take turns, so that a device that warms up slows them alike."""
    results, peaks = {}, {}
    for name, switch in switches.items():
        try:
            with switch():
                results[name], peaks[name] = task().float(), peak_mib(task, device)
        except torch.OutOfMemoryError:
            if name == OURS:
                raise
            yield [name, "out of memory", *"----"]
    times: dict[str, list[float]] = {name: [] for name in peaks}
    for _ in range(_ROUNDS):
        for name, own in times.items():
            with switches[name]():
                own.append(timed_ms(task, device))
    for name, own in times.items():
        median, difference = statistics.median(own), torch.dist(results[name], results[OURS])
        yield [
            name,
            f"{median:.1f} ({min(own):.1f}-{max(own):.1f})",
            f"{1e3 * tokens / median:.1f}",
            f"{median / statistics.median(times[OURS]):.2f}x",
            f"{peaks[name]:.0f}",
            "-" if name == _FLOOR else f"{difference / results[OURS].norm():.1e}",
        ]


def report_stack(device: torch.device, peers: Sequence[str]) -> None:
    """Measure a prefill, forward with backward, and generation, and print the table."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    config = qwen.Qwen3_5TextConfig(vocab_size=1, **_SIZES)
    torch.manual_seed(0)
    with device:
        model = qwen.Qwen3_5TextModel(config)
    model.to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    switches = _switches(qwen, peers, device)
    figures = ["wall ms", "tokens/s", "over ours", "peak MiB", "from ours"]
    lines = [["case", "pass", "contender", *figures]]
    for batch, tokens in _BATCHES[device.type]:
        x = torch.randn(batch, tokens, config.hidden_size, dtype=model.dtype, device=device)
        for name, task in _tasks(model, x).items():
            progress(f"{batch}x{tokens}, {name}")
            lines += [[f"{batch}x{tokens}", name, *row] for row in _rows(*task, switches, device)]
    print(markdown_table(lines, labels=3))
