"""The kernel that finds a draft tree's outputs from one read of the state.

These are the chunk equations, with a token's ancestors in place of the tokens before it. With
`W = P B`, the outputs are `(read ⊙ Q - W (read ⊙ K)) S + W V`, so S meets a single product.

Products spread a NaN or an overflow in one token to all of a tree, and servers pad drafts with
stale memory. So a tree with such an output is done again for each token, with only its path loaded.
"""

import triton
import triton.language as tl

from fastweight.engines.step.kernels.work import StepWork, find_work
from fastweight.tiles.decay import RunningSum, decay_between, decay_from_start, path_sum
from fastweight.tiles.gates import Gates, load_beta, load_gate
from fastweight.tiles.inverse import invert_unit_lower, split_lower
from fastweight.tiles.matmul import matmul, tf32_matmul
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.pools import Indices, Pool, state_addresses
from fastweight.tiles.sequences import Sequences, Span
from fastweight.tiles.spare import clear_spare_tokens
from fastweight.tiles.strided import Strided
from fastweight.tiles.trees import ancestry, bit_of, is_on, path_to
from fastweight.tiles.windows import load_tile, store_tile, token_window


@triton.jit
def _only(span: Span, chosen: tl.tensor | None, token: tl.tensor) -> Span:
    """A span that has a length for each token, and so leaves out those that are not `chosen`."""
    if chosen is None:
        only = span
    else:
        length = tl.where(is_on(chosen, token), span.length, 0)
        only = Span(span.batch, span.start, length, span.entry)
    return only


@triton.jit
def _find_outputs(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    scale: tl.tensor,
    out: Strided,
    pool: Pool,
    parents: Indices | None,
    work: StepWork,
    loaded: tl.tensor | None,
    stored: tl.tensor | None,
    C: tl.constexpr,
) -> tl.tensor:
    """Whether they are all finite. `loaded` and `stored` have a bit for each token, if any."""
    token, keys = tl.arange(0, C.tokens), tl.arange(0, C.key_block)[:, None]
    head, rows = work.head, _only(work.span, loaded, token[:, None])
    query = load_tile(
        token_window(q, rows, head // C.group, C.key_dim, C.tokens, C.key_block), 0, 0
    )
    key = load_tile(token_window(k, rows, head // C.group, C.key_dim, C.tokens, C.key_block), 0, 0)
    gate = load_gate(gates, _only(work.span, loaded, token), head, token)[0]
    beta = load_beta(gates, _only(work.span, loaded, token), head, token, C.beta_ceiling)[0]
    related = ancestry(parents, work.sequence, C.tokens)

    total = path_sum(gate, related)
    later = RunningSum(total.coarse[:, None], total.fine[:, None])
    decay = decay_between(later, RunningSum(total.coarse[None, :], total.fine[None, :]), True)
    query_norm = norm_factor(query, C.normalize)[:, None] * scale
    key_norm = norm_factor(key, C.normalize)
    reach = tl.where(related, decay * (beta * key_norm)[None, :], 0.0)
    system = matmul(key, key.T) * reach * key_norm[:, None]
    inverse = invert_unit_lower(split_lower(system, tl.float16))
    mixing = matmul(matmul(query, key.T) * reach * query_norm, inverse.to(tl.float32))
    read = decay_from_start(total, True)
    reader = query.to(tl.float32) * (read[:, None] * query_norm)
    reader = tf32_matmul(mixing * (read * -key_norm)[None, :], key, reader)

    values = token_window(v, rows, head, C.value_dim, C.tokens, C.value_block)
    rows = _only(work.span, stored, token[:, None])
    outputs = token_window(out, rows, head, C.value_dim, C.tokens, C.value_block)
    taint = tl.zeros([C.tokens], tl.float32)
    for first in tl.range(0, C.value_dim, C.value_block, num_stages=2):
        columns = first + tl.arange(0, C.value_block)[None, :]
        inside = (keys < C.key_dim) & (columns < C.value_dim) & work.is_real
        state = tl.load(state_addresses(pool, work.slot, 0, head, keys, columns), inside, 0.0)
        output = tf32_matmul(reader, state, tf32_matmul(mixing, load_tile(values, 0, first)))
        store_tile(outputs, 0, first, output)
        taint += tl.sum(output, 1)
    return tl.abs(tl.sum(taint)) < float("inf")


@triton.jit
def verify_tree(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    sequences: Sequences,
    scale: float,
    out: Strided,
    pool: Pool,
    slots: Indices,
    parents: Indices | None,
    C: tl.constexpr,
) -> None:
    """One program per sequence and head."""
    work = find_work(sequences, pool, slots, None, C.value_dim, C)
    clear_spare_tokens(out, sequences, C.value_heads, C.value_dim)
    # The first pass has code of its own: in the loop, it would take twice the registers.
    finite = _find_outputs(q, k, v, gates, scale, out, pool, parents, work, None, None, C)
    if not finite:
        for token in tl.range(tl.minimum(work.span.length, C.tokens), disable_licm=True):
            path, own = path_to(parents, work.sequence, token), bit_of(token)
            _find_outputs(q, k, v, gates, scale, out, pool, parents, work, path, own, C)
