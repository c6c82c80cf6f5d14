"""A whole mixer that continues the slots of a `StatePool`."""

from torch import Tensor

from fastweight.engines.mixer.problem import Gradients, Problem
from fastweight.engines.pool.operator import SERVE
from fastweight.engines.pool.request import Request
from fastweight.engines.pool.storage import Storage
from fastweight.ops.mixer import Options, checked_mixer
from fastweight.ops.pool import StatePool, checked_slots
from fastweight.ops.pool_arguments import refuse_gradients_of, row_count
from fastweight.runtime.buffer import forced_backend
from fastweight.runtime.checks import INDICES, check_tensor, check_writable, fail
from fastweight.runtime.plan import planned
from fastweight.runtime.rows import first_rows


def _check_layer(p: Problem, pool: Storage) -> None:
    """That the pool was made for it."""
    (_, heads, value_dim, key_dim), reach = pool.states.shape, pool.windows.shape[2]
    if pool.states.device != p.qkv.device:
        raise fail("pool", f"device {p.qkv.device}", pool.states.device)
    sizes = {
        "value_heads": (p.z.shape[2], heads),
        "key_dim": (p.key_dim, key_dim),
        "value_dim": (p.z.shape[3], value_dim),
        "key_heads": (p.key_heads, pool.key_heads),
        "conv_width": (p.conv_weight.shape[1], reach + 1),
        "channel_gate": (p.a.ndim == 4 and key_dim > 1, pool.channel_gate),
    }
    for name, (given, held) in sizes.items():
        if given != held:
            raise fail("pool", f"{name}={given}, as the tensors have it", f"{name}={held}")


def _check_draft(p: Problem, pool: Storage, r: Request) -> None:
    if not r.draft:
        if r.parents is not None:
            raise fail("parents", "None unless draft=True", "a value")
        return
    tokens = p.qkv.shape[1] if p.cu_seqlens is None else 1
    if pool.max_draft < max(tokens, 1):
        raise fail("pool", f"a max_draft of at least {max(tokens, 1)}", pool.max_draft)
    if r.parents is not None:
        rows = row_count(r.parents, r.slots.shape[0], 2)
        check_tensor("parents", r.parents, "N, tokens", (rows, None), INDICES, p.qkv.device)
        if r.parents.shape[1] < tokens:
            raise fail("parents", f"room for {tokens} tokens", list(r.parents.shape))


@planned
def serve_gated_delta_mixer(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    norm_weight: Tensor | None,
    pool: StatePool,
    slots: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    draft: bool = False,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    conv_bias: Tensor | None = None,
    key_dim: int | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
    activation: str = "silu",
    eps: float = 1e-6,
) -> Tensor:
    """`gated_delta_mixer` from and into a pool, for any mix of lengths. Inference only.

    Args:
        pool: the layer's states. Its K is the default `key_dim`.
        slots: `[N]`, each sequence's. A negative one is padding, which gives zeros.
        draft: leave the slots as they are until `pool.commit`. Their next call drops the draft.
        parents: `[N, at least the longest sequence]` makes each draft a tree: token t follows this
            earlier token of its sequence. Token 0, and -1, follow the slot. None is a chain.
        out: where to write y.

    Returns:
        y `[B, T, Hv, V]` in the dtype of qkv.

    Raises:
        ValueError: if an argument is wrong or requires grad. Nothing has then been written.
    """
    if not isinstance(pool, StatePool):
        raise fail("pool", "a StatePool", type(pool).__name__)
    storage = Storage(*pool._tensors)
    key_dim = storage.states.shape[3] if key_dim is None else key_dim
    weights = conv_weight, conv_bias, A_log, dt_bias, norm_weight
    given = key_dim, eps, activation, allow_neg_eigval, scale, lower_bound
    options = Options(*given, is_differentiable=False)
    p = checked_mixer((qkv, z, a, b), weights, options, None, cu_seqlens)
    _check_layer(p, storage)
    if out is None:
        out = p.qkv.new_empty(p.z.shape)
    check_tensor("out", out, "B, T, Hv, V", p.z.shape, (p.qkv.dtype,), p.qkv.device)
    check_writable("out", out)
    refuse_gradients_of({**dict(zip(Gradients._fields, p, strict=False)), "out": out})
    count = p.convolution().sequences
    r = Request(out, checked_slots(slots, storage, count), parents, bool(draft))
    _check_draft(p, storage, r)
    SERVE(p, *storage, *r._replace(parents=first_rows(parents, count)), forced_backend(p.qkv))
    return out
