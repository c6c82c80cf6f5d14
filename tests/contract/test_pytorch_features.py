"""Promise: whatever PyTorch does to a call, it equals eager."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.helpers import DEVICE, ON_GPU, assert_identical
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fastweight.testing.accuracy import differentiable, with_paired_states
from fastweight.testing.serving import SNAPSHOTS


def compiled(**options):
    return functools.cache(functools.partial(torch.compile, fullgraph=True, **options))


def as_function(subject, arguments):
    """From the float tensors to the results, and those tensors."""
    leaves = differentiable(arguments)

    def function(*tensors):
        given = arguments | dict(zip(leaves, tensors, strict=True))
        return tuple(tree_leaves(subject.case().operator(**with_paired_states(given))))

    return function, leaves


def named(subject, arguments, outputs, gradients):
    names = *subject.cotangents(arguments), *(f"d{name}" for name in differentiable(arguments))
    return dict(zip(names, (*outputs, *gradients), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_compile_fullgraph(variant, backend, fresh_compiler, packed):
    arguments = variant.make((5,), packed=packed)
    assert_identical(variant.run(arguments, compiled()), variant.run(arguments))


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_dynamic_shapes_compile_once(subject, backend, fresh_compiler, packed):
    counter = CompileCounterWithBackend("aot_eager")
    wrap, frames = compiled(backend=counter, dynamic=True), set()
    # Dynamo takes sizes that are equal at first for one, and a pool has 8 steps.
    for lengths in [5] * (10 if subject.family == "pool" else 7), [9] * 3:
        arguments = subject.make(lengths, packed=packed)
        assert_identical(subject.run(arguments, wrap), subject.run(arguments))
        frames.add(counter.frame_count)
    # A commit follows a verify, and Dynamo starts over once to make the norm's epsilon a constant.
    assert frames == {2 if subject.name.startswith(("commit", "rms", "gated", "serve")) else 1}


@pytest.mark.slow
def test_compile_without_states(trained, backend, fresh_compiler):
    given = trained.make((5,), packed=False).items()
    arguments = {name: x for name, x in given if not name.endswith("state")}
    arguments |= {} if trained.values == "x" else {"scale": 0.5}
    assert_identical(trained.run(arguments, compiled(backend="aot_eager")), trained.run(arguments))


class Calls(TorchDispatchMode):
    """Copies of the arguments that our operators get."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fastweight":
            self.seen.append((function, tree_map_only(torch.Tensor, torch.clone, args)))
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("final_state", [False, True])
def test_opcheck(variant, backend, final_state):
    arguments = variant.make((3,))
    if "output_final_state" in arguments:
        arguments["output_final_state"] = final_state
    elif final_state and variant.name.endswith("update"):  # those of every token
        arguments = replace(variant.case((3,)), task=SNAPSHOTS).arguments(DEVICE)
    with Calls() as calls:
        variant.run(arguments)
    if variant.family == "pool":  # which is also written and read, and perhaps committed
        assert len(calls.seen) == 3 + ("draft" in arguments)
    else:
        assert len(calls.seen) == 2 - (variant.name.endswith("update") or "verify" in variant.name)
    for operator, given in calls.seen:
        for x in given if operator is calls.seen[0][0] and not variant.serves else ():
            if torch.is_tensor(x) and x.is_floating_point():
                x.requires_grad_()
        torch.library.opcheck(operator, given)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_autocast(subject, backend, fresh_compiler, dtype, compiles):
    if dtype == "fp16" and subject.family != "chunked":
        pytest.skip("the cast is the same in every engine")
    arguments = subject.make((3,), dtype=dtype)
    expected = subject.run(arguments)
    narrow, wide = arguments[subject.values].dtype, "k" if "k" in arguments else subject.values
    with torch.autocast(DEVICE.type, narrow):
        wrap = compiled(backend="aot_eager", disable=not compiles)
        results = subject.run(arguments | {wide: arguments[wide].float()}, wrap)
    assert_identical(results, expected)
    assert results["o"].dtype == narrow
    assert subject.serves or results[f"d{wide}"].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_activation_checkpointing(trained, backend, reentrant):
    arguments = trained.make((3,))
    function, leaves = as_function(trained, arguments)
    leaves = [x.clone().requires_grad_() for x in leaves.values()]
    outputs = checkpoint(function, *leaves, use_reentrant=reentrant)
    torch.autograd.backward(outputs, list(trained.cotangents(arguments).values()))
    results = named(trained, arguments, outputs, [x.grad for x in leaves])
    assert_identical(results, trained.run(arguments))


def test_torch_func(trained, backend):
    arguments = trained.make((3,))
    (function, leaves), expected = as_function(trained, arguments), trained.run(arguments)
    cotangents = tuple(trained.cotangents(arguments).values())
    outputs, pull_back = torch.func.vjp(function, *leaves.values())
    assert_identical(named(trained, arguments, outputs, pull_back(cotangents)), expected)

    def loss(*tensors):
        return sum(
            (x.float() * d).sum() for x, d in zip(function(*tensors), cotangents, strict=True)
        )

    gradients = torch.func.grad(loss, tuple(range(len(leaves))))(*leaves.values())
    assert_identical(named(trained, arguments, outputs, gradients), expected)


def test_vmap(trained, backend):
    function, leaves = as_function(trained, trained.make((3,)))
    mapped = torch.vmap(function)(*(x[None] for x in leaves.values()))
    assert all(map(torch.equal, (x[0] for x in mapped), function(*leaves.values())))


def test_threads(subject, backend):
    if backend != "torch" and not ON_GPU:
        pytest.skip("the interpreter takes one thread")
    batches = [subject.make((n, 5)) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for results, arguments in zip(list(pool.map(subject.run, batches)), batches, strict=True):
            assert_identical(results, subject.run(arguments))


def test_inference_mode(subject, backend):
    expected = subject.run(subject.make((3,)))["o"]
    with torch.inference_mode():
        arguments = subject.make((3,))
        if subject.serves:
            assert torch.equal(subject.run(arguments)["o"], expected)
        else:
            function, leaves = as_function(subject, arguments)
            assert torch.equal(function(*leaves.values())[0], expected)


def test_results_may_be_changed_in_place(trained, backend):
    def doubled(function):
        return lambda **given: tree_map_only(torch.Tensor, lambda x: x.mul_(2), function(**given))

    arguments = trained.make((3,))
    expected = {name: 2 * x for name, x in trained.run(arguments).items()}
    assert_identical(trained.run(arguments, doubled), expected)


def test_meta_tensors(variant, backend):
    arguments = variant.make((3,))
    meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
    runs = [variant.run(x, cotangents=variant.cotangents(arguments)) for x in (meta, arguments)]
    fake, real = ({name: (x.shape, x.dtype) for name, x in results.items()} for results in runs)
    assert fake == real


def test_the_profiler_shows_each_operator_once(variant, backend):
    arguments = variant.make((3,))
    with Calls() as calls:
        variant.run(arguments)
    with torch.autograd.profiler.profile() as profiler:
        variant.run(arguments)
    ours = [event for event in profiler.function_events if event.name.startswith("fastweight::")]
    outermost = [x.name for x in ours if x.cpu_parent not in ours]
    assert sorted(outermost) == sorted(operator.name() for operator, _ in calls.seen)


def test_flops_are_counted(subject, backend):
    arguments = subject.make((3,))
    with FlopCounterMode(display=False) as counter:
        subject.run(arguments)
    if subject.values != "v":  # four taps for each channel, and the rule's three products
        taps, rule = 4 * (2 * 32 + 2 * 16), 3 * 2 * 32 * 16
        products = {"causal_conv1d": taps, "rms_norm_gated": 0}.get(subject.name, taps + rule)
        assert counter.get_total_flops() == 3 * 2 * products * (1 if subject.serves else 3)
        return
    if subject.name.endswith("gsa"):  # in two states: a write, and a read for each query head
        products, elements = 3, 64 * 64 * 2
    else:  # a write and a read, and for the delta rules a read by the key too
        two_heads = 2 * arguments["k"].shape[3] * arguments["v"].shape[3]
        products, elements = 2 if subject.family == "diagonal" else 3, two_heads
    if subject.name.startswith("commit"):  # which follows a verify, and reads no output
        products += 2
    expected = 3 * 2 * products * elements * (1 if subject.family == "serving" else 3)
    assert counter.get_total_flops() == expected > 0


def test_a_second_derivative_is_refused(trained, backend):
    function, leaves = as_function(trained, trained.make((3,)))
    first, *others = leaves.values()

    def loss(x):
        return function(x, *others)[0].float().square().sum()

    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(first)
    (gradient,) = torch.autograd.grad(loss(first.requires_grad_()), first, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()


def test_forward_mode_is_refused(trained, backend):
    function, leaves = as_function(trained, trained.make((3,)))
    function(*leaves.values())  # whose plan must not serve them
    v, message = leaves[trained.values], f"{trained.values}: .*forward-mode"

    def of_values(x):
        return function(*(leaves | {trained.values: x}).values())

    with forward_ad.dual_level(), pytest.raises(ValueError, match=message):
        of_values(forward_ad.make_dual(v, v))
    with pytest.raises(ValueError, match=message):
        torch.func.jvp(of_values, (v,), (v,))
