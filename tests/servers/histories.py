"""What a request has fed a layer, and what the token loop makes of it."""

import torch
from support.helpers import ON_GPU, assert_within_bounds

from fastweight import reference
from fastweight.reference.layer import causal_conv1d

DIM = 128 if ON_GPU else 32  # the servers' fused kernels, and our Hopper ones, need 128
WIDTH = 4


class History:
    """Tokens are triples of rows: qkv before the convolution, and the raw a and b."""

    def __init__(self, weights, tokens=()):
        self.weights, self.tokens = weights, list(tokens)

    def __len__(self):
        return len(self.tokens)

    def prefix(self, count):
        return History(self.weights, self.tokens[:count])

    def exact(self, more=()):
        """The rule's outputs, the last inputs `[W - 1, D]`, and the V-first state."""
        conv_weight, A_log, dt_bias, options = self.weights
        columns = zip(*self.tokens, *more, strict=True)
        qkv, a, b = (torch.stack(rows)[None].double().cpu() for rows in columns)
        y, inputs = causal_conv1d(
            qkv, conv_weight.double().cpu(), activation="silu", output_final_state=True
        )
        keys = (qkv.shape[2] - b.shape[2] * DIM) // 2
        q, k, v = (x.unflatten(2, (-1, DIM)) for x in y.tensor_split([keys, 2 * keys], 2))
        o, state = reference.gated_delta_rule(
            *(q, k, v, a.reshape(*b.shape, -1).squeeze(3), b),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=A_log.double().cpu().flatten(),
            dt_bias=dt_bias.double().cpu().flatten(),
            use_beta_sigmoid_in_kernel=True,
            state_v_first=True,
            **options,
        )
        return o[0], inputs[0].T, state[0]

    def assert_outputs(self, actual, tokens):
        """Those of tokens that follow the history."""
        assert_close(actual, self.exact(tokens)[0][len(self) :])

    def assert_state(self, inputs, state):
        _, exact_inputs, exact_state = self.exact()
        assert torch.equal(inputs.double().cpu(), exact_inputs)
        assert_close(state, exact_state)


def assert_close(actual, exact):
    """The server's convolution rounds to bf16, as the mixer's does."""
    assert_within_bounds({"o": actual.cpu()}, {"o": exact}, torch.bfloat16, slack=2)


def tokens_of(qkv, a, b):
    rows = [x.detach().clone().reshape(len(qkv), -1) for x in (qkv, a, b)]
    return list(zip(*rows, strict=True))
