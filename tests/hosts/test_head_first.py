"""`fastweight.compat.head_first`."""

import inspect

import pytest
from support.diagonal import exact_results, make, run, tokens_of
from support.helpers import assert_within_bounds

from fastweight.compat import head_first
from fastweight.testing.accuracy import with_paired_states

ADAPTERS = {"gsa": head_first.chunk_gsa, "rwkv6": head_first.fused_recurrent_rwkv6}
PACKING = {"gsa": "offsets", "rwkv6": "cu_seqlens"}


@pytest.mark.parametrize(
    ("model", "options"), [("gsa", {}), ("gsa", {"g": None}), ("rwkv6", {"reverse": True})], ids=str
)
def test_heads_before_time(portable_backend, model, options):
    def adapted(**arguments):
        moved = {n: x.transpose(1, 2).contiguous() for n, x in tokens_of(arguments).items()}
        o, state = ADAPTERS[model](**arguments | moved)
        assert o.is_contiguous()
        return o.transpose(1, 2), state

    arguments = make(model, [20, 20], packed=False) | options
    assert_within_bounds(run(arguments, adapted), exact_results(arguments), arguments["v"].dtype)


@pytest.mark.parametrize("model", ADAPTERS)
def test_packing_needs_time_first(model):
    def adapted(cu_seqlens, first=False, **arguments):
        return ADAPTERS[model](**arguments, **{PACKING[model]: cu_seqlens}, head_first=first)

    arguments = make(model, [12, 0, 20], dtype="fp64")
    assert_within_bounds(run(arguments, adapted), exact_results(arguments), arguments["v"].dtype)
    with pytest.raises(ValueError, match=f"{PACKING[model]}: expected None with head_first=True"):
        adapted(**with_paired_states(arguments), first=True)


def test_the_signatures_are_fixed():
    states = "scale initial_state output_final_state"
    gsa, rwkv6 = map(inspect.getfullargspec, ADAPTERS.values())
    assert gsa.args == f"q k v s g {states} checkpoint_level offsets head_first".split()
    assert gsa.defaults == (None, None, None, False, 2, None, True)
    assert rwkv6.args == f"r k v w u {states} reverse cu_seqlens head_first".split()
    assert rwkv6.defaults == (None, None, False, False, None, True)
