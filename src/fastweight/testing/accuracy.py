"""How far an operator's results and gradients are from those of the fp64 token loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fastweight
from fastweight import reference
from fastweight.testing.inputs import Arguments, Noise

Operator = Callable[..., tuple[Tensor, Any]]
Results = dict[str, Tensor]
Wrapper = Callable[[Any], Any]  # from a public function to what is called in its place

# Here, the two states of GSA, and of the mixer, are arguments and results of their own.
INITIAL_PAIR = "initial_key_state", "initial_value_state"
FINAL_PAIR = "final_key_state", "final_value_state"
MIXER_STATES = "initial_conv_state", "initial_recurrent_state"
MIXER_FINALS = "final_conv_state", "final_recurrent_state"
OUTPUTS = ("o", "final_state", *FINAL_PAIR, *MIXER_FINALS)
# Relative L2 error allowed for (an output, a gradient), by the dtype of q, k and v.
_BOUNDS = {
    torch.bfloat16: (6e-3, 1.5e-2),
    torch.float16: (6e-3, 1.5e-2),
    torch.float32: (2e-5, 1e-4),
    torch.float64: (1e-11, 1e-10),
}
# A gradient with a smaller root mean square has vanished, and is judged against this instead.
_VANISHED = 1e-4


def bound(name: str, dtype: torch.dtype) -> float:
    return _BOUNDS[dtype][name not in OUTPUTS]


def differentiable(arguments: Arguments) -> dict[str, Tensor]:
    return {n: x for n, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}


def _layer_cotangents(arguments: Arguments) -> Results:
    """Only final states that have an initial one get any."""
    first = next(iter(differentiable(arguments).values()))
    randn = Noise(2**30, "meta" if first.is_meta else first.device)
    cotangents = {"o": randn(*arguments.get("z", first).shape).to(first.dtype)}
    for name, x in differentiable(arguments).items():
        if name.startswith("initial"):
            cotangents[name.replace("initial", "final")] = randn(*x.shape).to(x.dtype)
    return cotangents


def random_cotangents(arguments: Arguments) -> Results:
    """Seeded weights for a loss on the output and the final state."""
    if "v" not in arguments:
        return _layer_cotangents(arguments)
    v, offsets = arguments["v"], arguments.get("cu_seqlens")
    number = v.shape[0] if offsets is None else len(offsets) - 1
    heads = arguments["q" if "s" in arguments else "v"].shape[2]
    randn = Noise(2**30, "meta" if v.is_meta else v.device)
    cotangents = {"o": randn(*v.shape[:2], heads, v.shape[3]).to(v.dtype)}
    states = (
        zip(FINAL_PAIR, ("ks", "sv"), strict=True) if "s" in arguments else [("final_state", "kv")]
    )
    for name, axes in states:
        dims = [arguments[axis].shape[3] for axis in axes]
        dims = dims[::-1] if arguments.get("state_v_first") else dims
        cotangents[name] = randn(number, v.shape[2], *dims)
    return cotangents


def with_paired_states(arguments: Arguments) -> Arguments:
    """As an operator takes them."""
    names = MIXER_STATES if "qkv" in arguments else INITIAL_PAIR
    others = {name: x for name, x in arguments.items() if name not in names}
    pair = tuple(map(arguments.get, names))
    return others if len(others) == len(arguments) else others | {"initial_state": pair}


def _call(operator: Operator, arguments: Arguments) -> Results:
    results: Any = operator(**with_paired_states(arguments))
    o, state = (results, None) if isinstance(results, Tensor) else results
    states = {"final_state": state}
    if isinstance(state, (tuple, list)):
        states = dict(zip(MIXER_FINALS if "qkv" in arguments else FINAL_PAIR, state, strict=True))
    return {name: x for name, x in {"o": o, **states}.items() if x is not None}


def evaluate(operator: Operator, arguments: Arguments, cotangents: Results | None) -> Results:
    """The outputs and, given cotangents, the gradient of every float argument as "d" + its name."""
    wanted = cotangents is not None
    leaves = {n: x.detach().requires_grad_(wanted) for n, x in differentiable(arguments).items()}
    results = _call(operator, arguments | leaves)
    if cotangents is not None:
        used = [name for name, x in results.items() if name in cotangents and x.requires_grad]
        gradients = torch.autograd.grad(
            [results[name] for name in used],
            list(leaves.values()),
            [cotangents[name].to(results[name]) for name in used],
            materialize_grads=True,
        )
        results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def evaluate_exactly(
    arguments: Arguments,
    cotangents: Results | None,
    operator: Operator = reference.gated_delta_rule,
    device: torch.device | str = "cpu",
) -> Results:
    """`evaluate` on the same numbers in fp64."""
    moved = {n: x.to(device) if isinstance(x, Tensor) else x for n, x in arguments.items()}
    widened = {name: x.double() for name, x in differentiable(moved).items()}
    return evaluate(operator, moved | widened, cotangents)


def relative_errors(results: Results, exact: Results) -> dict[str, float]:
    """Relative L2 error by tensor. It is infinite where a result is not finite."""
    errors = {}
    for name, actual in results.items():
        expected = exact[name]
        if actual.shape != expected.shape:
            raise ValueError(
                f"{name}: expected shape {list(expected.shape)}, got {list(actual.shape)}"
            )
        floor = 0.0 if name in OUTPUTS else _VANISHED * expected.numel() ** 0.5
        distance = (actual.to(expected.device).double() - expected).norm()
        ratio = distance / expected.norm().clamp(min=max(floor, 1e-300))
        errors[name] = float(ratio.nan_to_num(torch.inf, torch.inf))
    return errors


class DifferentiableCase:
    """What the cases of the operators that return states share. They are frozen dataclasses."""

    function: Any  # the name of the public one
    reference: Any  # its token loop
    slack = 1  # a factor on the bounds

    @property
    def operator(self) -> Operator:
        return getattr(fastweight, self.function)

    def but(self: Any, **changes: Any) -> Any:
        return replace(self, **changes)

    def run(
        self, arguments: Arguments, wrap: Wrapper = lambda f: f, cotangents: Any = None
    ) -> Results:
        """The results and, unless `cotangents` is empty, every gradient."""
        cotangents = random_cotangents(arguments) if cotangents is None else cotangents
        return evaluate(wrap(self.operator), arguments, cotangents or None)

    def exact(self, arguments: Arguments) -> Results:
        return evaluate_exactly(arguments, random_cotangents(arguments), self.reference)

    def compulsory_bytes(self, arguments: Arguments, backward: bool) -> int:
        """Each pass reads its inputs once and writes its results once."""
        inputs = sum(x.nbytes for x in differentiable(arguments).values())
        outputs = sum(x.nbytes for x in _call(self.operator, arguments).values())
        return 3 * inputs + 2 * outputs if backward else inputs + outputs
