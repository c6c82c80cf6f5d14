"""The token loop against values worked out by other means."""

import math

import pytest
import torch
from support.helpers import make

from fastweight.reference import gated_delta_rule


def tokens(*rows):
    return torch.tensor(rows, dtype=torch.float64)[None, :, None]


def test_two_tokens_worked_by_hand():
    # S = [[1], [2]] halves; k = e0 predicts 0.5, so u = 0.5 (4.5 - 0.5) = 2 and S = [[2.5], [1]].
    # Then k = e0 + e1 predicts 3.5, so u = -2 and S = [[0.5], [-1]].
    o, state = gated_delta_rule(
        *(tokens([1, 1], [2, 0]), tokens([1, 0], [1, 1]), tokens([4.5], [1.5])),
        *(tokens(math.log(0.5), 0), tokens(0.5, 1)),
        scale=10,
        initial_state=torch.tensor([[[[1.0], [2.0]]]]),
        output_final_state=True,
    )
    assert o.flatten().tolist() == pytest.approx([35, 10])
    assert state.flatten().tolist() == pytest.approx([0.5, -1])


def test_a_full_write_is_read_back_by_its_own_key_head():
    a = make([9], heads=(2, 6), dtype="fp64")
    o, state = gated_delta_rule(a["k"], a["k"], a["v"], a["g"], torch.ones_like(a["g"]), 1.0)
    torch.testing.assert_close(o, a["v"])
    assert state is None


def test_fused_options_equal_their_formulas():
    a = make([5, 0, 3], dims=(4, 6), dtype="fp64", fused=True, state_v_first=True)
    o, state = gated_delta_rule(**a, allow_neg_eigval=True)
    q, k = (a[n] * ((a[n] ** 2).sum(-1, keepdim=True) + 1e-6) ** -0.5 for n in "qk")
    g = -a["A_log"].exp() * torch.log(1 + torch.exp(a["g"] + a["dt_bias"]))
    beta = 2 / (1 + torch.exp(-a["beta"]))
    for n, (start, end) in enumerate([(0, 5), (5, 5), (5, 8)]):
        alone = (x[:, start:end] for x in (q, k, a["v"], g, beta))
        expected = gated_delta_rule(*alone, 0.5, a["initial_state"][n : n + 1].mT, True)
        torch.testing.assert_close((o[:, start:end], state[n : n + 1].mT), expected)
