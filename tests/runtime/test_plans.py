"""A cached plan serves exactly the calls that it was made for."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support.helpers import assert_accurate, assert_identical, make, run
from support.pools import POOL, assert_update, make_update

from fastweight import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule_update
from fastweight.runtime.buffer import computed
from fastweight.runtime.plan import planned


def test_one_tensor_given_twice_and_then_two(portable_backend):
    arguments = make([5], dtype="fp32")
    with torch.no_grad():
        chunk_gated_delta_rule(**arguments | {"q": arguments["k"]})
        o, _ = chunk_gated_delta_rule(**arguments)
    assert torch.equal(o, assert_accurate(arguments)["o"])


def test_an_output_that_replaces_its_input_after_one_that_did_not(portable_backend):
    arguments = make_update([4], tree=True)
    assert_update(arguments | {"out": torch.empty_like(arguments["v"])})
    expected = fused_recurrent_gated_delta_rule_update(
        **arguments | {POOL: arguments[POOL].clone()}
    )
    fused_recurrent_gated_delta_rule_update(**arguments, out=arguments["v"])
    assert torch.equal(arguments["v"], expected)


def test_equal_numbers_of_another_type_are_checked_again():
    arguments = make_update([3], rows=[0])
    assert_update(arguments | {"cache_steps": 3})
    with pytest.raises(ValueError, match="cache_steps: expected a number of tokens"):
        fused_recurrent_gated_delta_rule_update(**arguments, cache_steps=3.0)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda a: {"scale": np.float32(0.5)},
        lambda a: {"output_final_state": torch.tensor(True)},
        lambda a: {"v": a["v"].as_subclass(Subclass)},
        lambda a: {"v": torch.complex(a["v"], -a["v"]).conj().imag},
    ],
    ids=["a NumPy number", "a flag as a tensor", "a subclass", "a lazy negation"],
)
def test_what_no_key_describes_takes_the_dispatcher(portable_backend, change):
    arguments = make([5], dtype="fp32") | {"scale": 0.5}
    assert_identical(run(arguments | change(arguments)), run(arguments))


def test_a_plan_holds_no_tensor():
    arguments = make([5], dtype="fp32")
    tensors = [weakref.ref(x) for x in (arguments["v"], *chunk_gated_delta_rule(**arguments))]
    del arguments
    gc.collect()
    assert not any(x() is not None for x in tensors)


def test_a_buffer_is_freed_after_its_last_use():
    made = []

    def doubled(x):
        assert all(earlier() is None for earlier in made[:-1])
        made.append(weakref.ref(result := 2 * x))
        return result

    @planned
    def chain(x):
        return computed(doubled, computed(doubled, computed(doubled, x[1:])))

    assert chain(torch.arange(3.0)).tolist() == [8, 16]
    assert len(made) == 3


def test_two_operators_share_a_plan(portable_backend):
    def twice(q, k, v, g, beta):
        o, state = chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)
        return chunk_gated_delta_rule(q, k, o, g, beta, None, state, True)

    arguments = {
        name: x for name, x in make([5], dtype="fp32", packed=False).items() if len(name) < 5
    }
    assert_identical(run(arguments, planned(twice)), run(arguments, twice))
    assert all(map(torch.equal, planned(twice)(**arguments), twice(**arguments)))
