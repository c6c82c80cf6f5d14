"""The part of each chunk that does not depend on the state. All chunks run in parallel."""

import triton
import triton.language as tl

from fastweight.engines.delta.kernels.workspace import (
    BETA,
    CARRY,
    FACTORS,
    GATE_COARSE,
    GATE_FINE,
    KEY_NORM,
    QUERY_NORM,
    READ_KEY,
    READ_QUERY,
    WEIGHTS,
    WRITE,
    key_window,
    open_prepared,
    open_vectors,
    square_window,
    store_vector,
)
from fastweight.tiles.decay import (
    RunningSum,
    decay_between,
    decay_from_start,
    last_of,
    pairwise_decay,
    running_sum,
)
from fastweight.tiles.gates import Gates, load_beta, load_gate
from fastweight.tiles.inverse import Lower, invert_unit_lower, split_lower
from fastweight.tiles.laps import count_laps, lap_chunk
from fastweight.tiles.matmul import matmul
from fastweight.tiles.norms import norm_factor
from fastweight.tiles.sequences import Sequences
from fastweight.tiles.strided import Strided
from fastweight.tiles.windows import load_tile, store_tile
from fastweight.tiles.workspaces import workspace_row


@triton.jit(do_not_specialize=["keep_factors"])
def prepare_chunks(
    q: Strided,
    k: Strided,
    unit_q: Strided | None,
    unit_k: Strided | None,
    gates: Gates,
    sequences: Sequences,
    workspace,
    factors,
    keep_factors: int,
    scale: float,
    C: tl.constexpr,
) -> None:
    """One program per place and `C.prepare_heads` value heads, which share `Q Kᵀ` and `K Kᵀ`.

    The forward and backward passes share one compiled kernel: `keep_factors` is a run-time flag,
    and `factors` comes in the dtype of `workspace`, which stands in for it where there are none.
    """
    HEADS: tl.constexpr = C.prepare_heads
    first = tl.program_id(0) % (C.value_heads // HEADS) * HEADS
    place = tl.program_id(0) // (C.value_heads // HEADS)
    for lap in tl.range(count_laps(sequences, place, C.chunk), disable_licm=True):
        span = lap_chunk(sequences, place, lap, C.chunk)
        if span.length > 0:
            log_gates, betas, token = (), (), tl.arange(0, C.chunk)
            for member in tl.static_range(HEADS):
                log_gates += (load_gate(gates, span, first + member, token)[0],)
                betas += (load_beta(gates, span, first + member, token, C.beta_ceiling)[0],)
            key_head = first // C.group
            query = load_tile(key_window(q, span, key_head, C), 0, 0)
            key = load_tile(key_window(k, span, key_head, C), 0, 0)
            query_factor = norm_factor(query, C.normalize)
            key_factor = norm_factor(key, C.normalize)
            query_norm, key_norm = query_factor, key_factor
            if C.stores_unit_rows:
                query = (query * query_factor[:, None]).to(query.dtype)
                key = (key * key_factor[:, None]).to(key.dtype)
                query_norm, key_norm = norm_factor(query, False), norm_factor(key, False)
                if first % C.group == 0:
                    store_tile(key_window(unit_q, span, key_head, C), 0, 0, query)
                    store_tile(key_window(unit_k, span, key_head, C), 0, 0, key)

            prepared = open_prepared(workspace, sequences, C)
            totals, writers = (), ()
            for member in tl.static_range(HEADS):
                row = workspace_row(sequences, first + member, span)
                total = running_sum(log_gates[member], C.split_gate)
                last = last_of(total)
                from_start = decay_from_start(total, C.split_gate)
                # Tied to the running sum, beta reaches the tiles through shared memory. Otherwise
                # the compiler has every thread load its columns again from global memory.
                writer = betas[member] * key_norm + total.coarse * 0.0
                totals += (total,)
                writers += (writer,)

                weights = open_vectors(prepared.weights, row, span.length, WEIGHTS, C)
                store_vector(weights, READ_KEY, from_start * key_norm)
                store_vector(weights, READ_QUERY, from_start * query_norm * scale)
                store_vector(weights, WRITE, decay_between(last, total, C.split_gate) * writer)
                store_vector(weights, CARRY, decay_from_start(last, C.split_gate))
                if keep_factors != 0:
                    in_fp32 = factors.to(tl.pointer_type(tl.float32))
                    kept = open_vectors(in_fp32, row, span.length, FACTORS, C)
                    store_vector(kept, GATE_COARSE, total.coarse)
                    store_vector(kept, GATE_FINE, total.fine)
                    store_vector(kept, BETA, betas[member])
                    store_vector(kept, KEY_NORM, key_factor)
                    store_vector(kept, QUERY_NORM, query_factor)

            # The inverses wait until both Gram matrices are spent, which keeps the registers few.
            query_key = matmul(query, key.T) * (query_norm * scale)[:, None]
            key_key = matmul(key, key.T) * key_norm[:, None]
            systems = ()
            for member in tl.static_range(HEADS):
                row = workspace_row(sequences, first + member, span)
                decay = pairwise_decay(RunningSum(*totals[member]), C.split_gate)
                reach = decay * writers[member][None, :]
                systems += (split_lower(key_key * reach, prepared.inverse.dtype.element_ty),)
                scores = square_window(prepared.scores, row, span.length, C)
                store_tile(scores, 0, 0, query_key * reach)
            for member in tl.static_range(HEADS):
                row = workspace_row(sequences, first + member, span)
                inverse = invert_unit_lower(Lower(*systems[member]))
                store_tile(square_window(prepared.inverse, row, span.length, C), 0, 0, inverse)
