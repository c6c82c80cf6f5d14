"""fla's earlier signatures, in which `head_first=True` means `[B, H, T, dim]`."""

from typing import Any

from torch import Tensor

from fastweight.ops import diagonal
from fastweight.ops.diagonal_arguments import StatePair
from fastweight.runtime.checks import check_tensor, fail

__all__ = ["chunk_gsa", "fused_recurrent_rwkv6"]


def _time_first(head_first: bool, packing: tuple[str, Tensor | None], **tokens: Any) -> list[Any]:
    """Views, which the operators read where they lie."""
    if not head_first:
        return list(tokens.values())
    if packing[1] is not None:
        raise fail(packing[0], "None with head_first=True", "offsets")
    for name, x in tokens.items():
        if x is not None:
            check_tensor(name, x, "B, H, T, dim", (None, None, None, None))
    return [None if x is None else x.transpose(1, 2) for x in tokens.values()]


def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: StatePair | None = None,
    output_final_state: bool = False,
    checkpoint_level: int = 2,
    offsets: Tensor | None = None,
    head_first: bool = True,
) -> tuple[Tensor, StatePair]:
    """`fastweight.chunk_gsa`. `offsets` is its `cu_seqlens`, and needs `head_first=False`."""
    options: dict[str, Any] = {"checkpoint_level": checkpoint_level, "cu_seqlens": offsets}
    q, k, v, s, g = _time_first(head_first, ("offsets", offsets), q=q, k=k, v=v, s=s, g=g)
    o, states = diagonal.chunk_gsa(
        q, k, v, s, g, scale, initial_state, output_final_state, **options
    )
    return o.transpose(1, 2).contiguous() if head_first else o, states


def fused_recurrent_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    head_first: bool = True,
    *,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fastweight.fused_recurrent_rwkv6`. `cu_seqlens` needs `head_first=False`."""
    r, k, v, w = _time_first(head_first, ("cu_seqlens", cu_seqlens), r=r, k=k, v=v, w=w)
    o, state = diagonal.fused_recurrent_rwkv6(
        r, k, v, w, u, scale, initial_state, output_final_state, reverse, cu_seqlens
    )
    return o.transpose(1, 2).contiguous() if head_first else o, state
