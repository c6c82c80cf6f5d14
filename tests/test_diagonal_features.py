"""Promise for the diagonal family: compiled, checkpointed or under autocast, it equals eager."""

import pytest
import torch
from diagonal import each_model, make, operator_for, run, without_states
from helpers import DEVICE, assert_identical
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from fastweight.bench.accuracy import differentiable, random_cotangents, with_paired_states
from fastweight.engines.diagonal.operator import DIAGONAL, SLOTS
from fastweight.engines.diagonal.problem import Problem
from fastweight.engines.diagonal.slots import SlotProblem

each_form = pytest.mark.parametrize("options", [{}, {"reverse": False}], ids=["chunk", "recurrent"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model", "options"),
    [("rwkv6", {}), ("gla", {"reverse": False}), ("gsa", {"checkpoint_level": 0, "g": None})],
    ids=str,
)
def test_compile_fullgraph(step_backend, model, options):
    arguments = make(model, [5]) | options
    compiled = torch.compile(operator_for(arguments), fullgraph=True)
    assert_identical(run(arguments, compiled), run(arguments))


@each_model
@each_form
def test_dynamic_shapes_compile_once(step_backend, model, options):
    counter = CompileCounterWithBackend("aot_eager")
    function = operator_for(make(model) | options)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for lengths in [5] * 3, [9] * 4:
        arguments = make(model, lengths, heads=1, group=1, packed=not options) | options
        assert_identical(run(arguments, compiled), run(arguments))
    assert counter.frame_count == 1


@each_model
def test_compile_without_states(step_backend, model):
    arguments = without_states(make(model, [5], packed=False)) | {"scale": 0.5}
    compiled = torch.compile(operator_for(arguments), backend="aot_eager", fullgraph=True)
    assert_identical(run(arguments, compiled), run(arguments))


@pytest.mark.parametrize("model", ["rwkv6", "gsa"])
def test_opcheck(step_backend, model):
    arguments = make(model, [3], heads=1, group=1)

    def problem(requires_grad):
        x = {
            n: x.detach().requires_grad_(requires_grad)
            for n, x in differentiable(arguments).items()
        }
        if model == "rwkv6":
            fields = (x[name] for name in ("r", "k", "v", "w", "initial_state", "u"))
            return Problem(*fields, arguments["cu_seqlens"])
        fields = (x[name] for name in (*"qkvsg", "initial_key_state", "initial_value_state"))
        return SlotProblem(*fields, arguments["cu_seqlens"], checkpoint_level=1)

    pair, cotangents = (
        DIAGONAL if model == "rwkv6" else SLOTS,
        random_cotangents(arguments).values(),
    )
    torch.library.opcheck(pair.forward_operator, (*problem(True), True, step_backend))
    kept = pair.forward_operator(*problem(False), True, step_backend)[len(cotangents) :]
    torch.library.opcheck(
        pair.backward_operator, (*problem(False), *cotangents, *kept, step_backend)
    )


@each_model
def test_autocast(step_backend, model):
    arguments = make(model, [5])
    expected = run(arguments)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = run(arguments | {"k": arguments["k"].float()})
    assert_identical(results, expected | {"dk": expected["dk"].float()})
    assert (results["o"].dtype, results["dk"].dtype) == (torch.bfloat16, torch.float32)


@each_model
def test_activation_checkpointing(step_backend, model):
    arguments = make(model, [5])

    def checkpointed(**inputs):
        return checkpoint(operator_for(inputs), **inputs, use_reentrant=False)

    assert_identical(run(arguments, checkpointed), run(arguments))


@each_model
def test_inference_mode(step_backend, model):
    expected = run(make(model, [5]))["o"]
    with torch.inference_mode():
        arguments = with_paired_states(make(model, [5]))
        assert torch.equal(operator_for(arguments)(**arguments)[0], expected)


@each_model
def test_meta_tensors(model):
    arguments = make(model, dims=(8, 4), dtype="fp32")
    meta = {n: x.to("meta") if torch.is_tensor(x) else x for n, x in arguments.items()}
    function, cotangents = operator_for(meta), random_cotangents(arguments)
    shapes = [
        {n: x.shape for n, x in run(a, function, cotangents).items()} for a in (meta, arguments)
    ]
    assert shapes[0] == shapes[1]
