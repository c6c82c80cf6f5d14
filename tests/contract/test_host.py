"""Promises: no host synchronisation; no recompile; bad input is refused, with nothing written."""

import re

import pytest
import torch
from support.helpers import assert_identical, with_spare_tokens
from support.kda import assert_accurate_where_dA_log_vanishes

from fastweight.runtime import checks
from fastweight.testing.accuracy import INITIAL_PAIR, MIXER_STATES, differentiable


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 128, 4096])
def test_a_graph_replays_with_new_lengths(variant, backend, tokens):
    if tokens > 16 and (variant.family in ("serving", "recurrent") or "draft" in variant.changes):
        pytest.skip("for short sequences")
    arguments = variant.packed([tokens // 2] * 2)
    for name in arguments.keys() & {"retrieve_parent_token", "parents"}:
        arguments[name] = variant.make([tokens] * 2)[
            name
        ]  # room for one sequence to get all tokens
    cotangents, graph = variant.cotangents(arguments), torch.cuda.CUDAGraph()
    variant.run(arguments, cotangents=cotangents)
    with torch.cuda.graph(graph):
        results = variant.run(arguments, cotangents=cotangents)
    for ends in (tokens, tokens), (5, tokens), (5, tokens - 8):
        arguments["cu_seqlens"][1:] = torch.tensor(ends)
        if "accepted_token" in arguments:
            arguments["accepted_token"].copy_(arguments["cu_seqlens"].diff() - 1)
        graph.replay()
        assert_identical(results, variant.run(arguments, cotangents=cotangents))
    if variant.family == "recurrent" and "A_log" in arguments:
        assert_accurate_where_dA_log_vanishes(arguments, results)
    elif tokens <= 128 or variant.family == "diagonal":
        variant.assert_accurate(arguments, results)


@pytest.mark.gpu
def test_no_host_synchronisation(variant, backend):
    arguments = variant.make((0, 64, 0, 6))
    cotangents = variant.cotangents(arguments)
    expected = variant.run(arguments, cotangents=cotangents)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = variant.run(arguments, cotangents=cotangents)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(results, expected)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream(subject, backend):
    arguments = subject.make()
    expected = subject.run(arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(values := arguments[subject.values])
        torch.cuda._sleep(10**8)
        results = subject.run(arguments | {subject.values: late.copy_(values)})
    torch.cuda.synchronize()
    assert_identical(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_no_recompile(subject, backend, monkeypatch, packed):
    if backend == "torch":
        pytest.skip("it has no kernels")
    import triton

    lengths = 1, 2, 15, 16, 17, 63, 64, 256, 1000, 8192
    if subject.family == "serving":  # trees
        lengths = 1, 2, 3, 4, 15, 16, 17, 32, 33, 64
    subject.run(subject.make((60, 60), packed=packed))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"])
    )
    for length in lengths:
        for number in 1, 2, 3, 16, 70:
            subject.run(subject.make([length] * number, packed=packed))
    assert compiled == []


def test_metadata_is_checked_once(variant, backend, monkeypatch):
    arguments, checked = variant.make((3,)), []
    monkeypatch.setattr(checks, "_matches", lambda *_: checked.append(True) or True)
    variant.run(arguments)
    assert checked
    checked.clear()
    variant.run(variant.make((3,)))
    assert not checked


FAULTS = {
    "dtype": lambda x: x.bool(),
    "shape": lambda x: x[None, None],
    "device": lambda x: x.to("meta"),
    "type": lambda x: x.tolist(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_each_bad_tensor_is_named(subject, backend, fault):
    """After a good call, whose plan must not serve it."""
    good = subject.make((3,))
    subject.run(good)
    paired = MIXER_STATES if "qkv" in good else INITIAL_PAIR
    names = [name for name, x in good.items() if torch.is_tensor(x)]
    names = [name for name in names if not (subject.family == "pool" and name in paired)]
    for name in names[1:] if fault == "device" else names:  # the first one sets the device
        if (subject.name, name, fault) == ("rms_norm_gated", "x", "shape"):
            continue  # it may have any axes
        shown = f"initial_state[{paired.index(name)}]" if name in paired else name

        def spoiled(function, name=name):
            def call(**arguments):
                if name in paired:
                    pair = zip(paired, arguments["initial_state"], strict=True)
                    arguments["initial_state"] = [
                        FAULTS[fault](x) if n == name else x for n, x in pair
                    ]
                elif name in arguments:
                    arguments[name] = FAULTS[fault](arguments[name])
                return function(**arguments)

            return call

        with pytest.raises(ValueError, match=f"^{re.escape(shown)}: expected .*, got "):
            subject.run(good, spoiled)
    assert_identical(differentiable(good), differentiable(subject.make((3,))))


def test_a_positive_gate_is_refused_on_request(subject, backend, monkeypatch):
    arguments = with_spare_tokens(subject.make((2, 1)), 2)
    name = subject.gate(arguments)
    arguments[name][0, 3:] = 0.3
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    assert subject.run(arguments, cotangents={})["o"].isfinite().all()
    arguments[name][0, 2, 1 % arguments[name].shape[2]] = 0.3
    with pytest.raises(ValueError, match=f"{name}: expected log gates of at most 0, got 0.3.* 2 "):
        subject.run(arguments, cotangents={})
