"""Promise: compiled, checkpointed or under autocast, it equals eager."""

import functools

import pytest
import torch
from helpers import DEVICE, assert_identical, make, run, small_dims
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fastweight import chunk_gated_delta_rule, use_backend
from fastweight.bench.accuracy import differentiable, random_cotangents
from fastweight.engines.delta import operator
from fastweight.engines.delta.problem import Problem

FUSED = {"fused": True, "state_v_first": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [{"packed": False}, FUSED], ids=["dense", "fused"])
def test_compile_fullgraph(backend, options):
    arguments = make([70], **options)
    compiled = torch.compile(chunk_gated_delta_rule, fullgraph=True)
    assert_identical(run(arguments, compiled), run(arguments))


@pytest.mark.parametrize("packed", [False, True])
def test_dynamic_shapes_compile_once(backend, packed):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(chunk_gated_delta_rule, backend=counter, fullgraph=True, dynamic=True)
    for lengths in [9] * 3, [5] * 4, [70] * 2:
        arguments = make(lengths, packed=packed, dims=small_dims(backend))
        assert_identical(run(arguments, compiled), run(arguments))
    assert counter.frame_count == 1


def test_compile_without_states(backend):
    arguments = make([70, 70], packed=False) | {"initial_state": None, "output_final_state": False}
    compiled = torch.compile(chunk_gated_delta_rule, backend="aot_eager", fullgraph=True)
    assert_identical(run(arguments | {"scale": 0.5}, compiled), run(arguments | {"scale": 0.5}))


def test_compiled_code_follows_the_forced_back_end():
    compiled = torch.compile(chunk_gated_delta_rule, backend="aot_eager", fullgraph=True)
    arguments = make([3], dtype="fp64")
    compiled(**arguments)
    with use_backend("triton"), pytest.raises(ValueError, match="triton back end"):
        compiled(**arguments)


@pytest.mark.parametrize("final_state", [False, True])
def test_opcheck(backend, final_state):
    dtype = "bf16" if backend == "hopper" else "fp32"
    arguments = make([3, 6], fused=True, dtype=dtype, state_v_first=True)
    cotangents = random_cotangents(arguments)

    def problem(requires_grad):
        leaves = {
            n: x.detach().requires_grad_(requires_grad)
            for n, x in differentiable(arguments).items()
        }
        return Problem(
            **leaves,
            cu_seqlens=arguments["cu_seqlens"],
            normalize=True,
            beta_ceiling=1,
            state_v_first=True,
        )

    torch.library.opcheck(operator.CHUNKED.forward_operator, (*problem(True), final_state, backend))
    d_state = cotangents["final_state"] if final_state else None
    torch.library.opcheck(
        operator.CHUNKED.backward_operator, (*problem(False), cotangents["o"], d_state, backend)
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, dtype, compiled):
    arguments = make([70], dims=(128, 128), dtype="fp32")
    arguments["v"] = arguments["v"].to(dtype)
    expected = run(arguments | {name: arguments[name].to(dtype) for name in "qk"})
    function = torch.compile(
        chunk_gated_delta_rule, backend="aot_eager", fullgraph=True, disable=not compiled
    )
    with torch.autocast(DEVICE.type, dtype):
        results = run(arguments, function)
    assert_identical(results, expected | {name: expected[name].float() for name in ("dq", "dk")})
    assert (results["o"].dtype, results["dq"].dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    arguments = make([70], **FUSED)
    leaves = {name: x.clone().requires_grad_() for name, x in differentiable(arguments).items()}

    def layer(*tensors):
        return chunk_gated_delta_rule(**arguments | dict(zip(leaves, tensors, strict=True)))

    o, state = checkpoint(layer, *leaves.values(), use_reentrant=reentrant)
    torch.autograd.backward([o, state], list(random_cotangents(arguments).values()))
    gradients = {f"d{name}": x.grad for name, x in leaves.items()}
    assert_identical({"o": o, "final_state": state} | gradients, run(arguments))


def test_inference_mode(backend):
    expected = run(make([70]))["o"]
    with torch.inference_mode():
        assert torch.equal(chunk_gated_delta_rule(**make([70]))[0], expected)


def test_results_may_be_changed_in_place(backend):
    def doubled(**arguments):
        return tuple(x.mul_(2) for x in chunk_gated_delta_rule(**arguments))

    arguments = make([70], **FUSED)
    assert_identical(run(arguments, doubled), {name: 2 * x for name, x in run(arguments).items()})


def test_meta_tensors():
    arguments = {n: x.to("meta") if torch.is_tensor(x) else x for n, x in make(dims=(8, 4)).items()}
    o, state = chunk_gated_delta_rule(**arguments)
    assert (o.shape, state.shape, state.dtype) == ((1, 137, 2, 4), (5, 2, 8, 4), torch.float32)


def test_gradcheck():
    arguments = make([3, 2], dims=(3, 2), dtype="fp64", fused=True)
    leaves = {name: x.requires_grad_() for name, x in differentiable(arguments).items()}

    def function(*tensors):
        return chunk_gated_delta_rule(**arguments | dict(zip(leaves, tensors, strict=True)))

    assert torch.autograd.gradcheck(function, tuple(leaves.values()))


def test_a_second_derivative_is_refused():
    arguments = make([5], dtype="fp64")
    v = arguments["v"].requires_grad_()
    (dv,) = torch.autograd.grad(
        chunk_gated_delta_rule(**arguments)[0].square().sum(), v, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dv.sum().backward()


def test_forward_mode_is_refused():
    arguments = make([5], dtype="fp64")
    v = arguments.pop("v")
    function = functools.partial(chunk_gated_delta_rule, **arguments)
    with forward_ad.dual_level(), pytest.raises(ValueError, match=r"v: .*forward-mode"):
        function(v=forward_ad.make_dual(v, v))
    with pytest.raises(ValueError, match=r"v: .*forward-mode"):
        torch.func.jvp(lambda x: function(v=x), (v,), (v,))
