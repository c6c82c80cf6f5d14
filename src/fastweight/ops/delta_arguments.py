"""From the arguments that every gated delta rule function shares to a checked problem."""

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.autocast import autocast_operands
from fastweight.runtime.checks import check_packing, check_scale, check_tensor, fail
from fastweight.runtime.constants import MAX_ROW_STRIDE, MAX_TOKENS
from fastweight.runtime.invariance import wanted_invariance


def checked_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> Problem:
    """Raises ValueError for anything wrong that shapes, dtypes and devices can show."""
    check_tensor("q", q, "B, T, Hk, K", (None, None, None, None))
    q, k, v = autocast_operands(q, k, v)
    batch, tokens, key_heads, key_dim = q.shape
    device = q.device
    check_tensor("k", k, "B, T, Hk, K", q.shape, (q.dtype,), device)
    check_tensor("v", v, "B, T, Hv, V", (batch, tokens, None, None), (q.dtype,), device)
    _, _, heads, value_dim = v.shape
    if key_heads == 0 or key_dim == 0:
        raise fail("q", "at least one head and one channel", f"shape {list(q.shape)}")
    if heads == 0 or value_dim == 0:
        raise fail("v", "at least one head and one channel", f"shape {list(v.shape)}")
    if heads % key_heads != 0:
        raise fail("v", f"a multiple of the {key_heads} key heads", f"{heads} heads")
    if heads * max(key_dim, value_dim) > MAX_ROW_STRIDE:
        raise fail(
            "v", f"Hv * max(K, V) of at most {MAX_ROW_STRIDE}", heads * max(key_dim, value_dim)
        )
    if batch * tokens > MAX_TOKENS:
        raise fail("q", f"at most {MAX_TOKENS} tokens in all", batch * tokens)
    check_tensor("g", g, "B, T, Hv", (batch, tokens, heads), device=device)
    check_tensor("beta", beta, "B, T, Hv", (batch, tokens, heads), device=device)
    check_scale(scale)

    sequences = check_packing(cu_seqlens, batch, device)
    if initial_state is not None:
        axes, sizes = "N, Hv, K, V", (sequences, heads, key_dim, value_dim)
        if state_v_first:
            axes, sizes = "N, Hv, V, K", (sequences, heads, value_dim, key_dim)
        check_tensor("initial_state", initial_state, axes, sizes, device=device)

    if use_gate_in_kernel:
        check_tensor("A_log", A_log, "Hv", (heads,), device=device)
        if dt_bias is not None:
            check_tensor("dt_bias", dt_bias, "Hv", (heads,), device=device)
    elif A_log is not None or dt_bias is not None:
        name = "dt_bias" if A_log is None else "A_log"
        raise fail(name, "None unless use_gate_in_kernel=True", "a value")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise fail("allow_neg_eigval", "False unless use_beta_sigmoid_in_kernel=True", True)
    beta_ceiling = (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else None

    return Problem(
        *(q, k, v, g, beta, initial_state, A_log, dt_bias, cu_seqlens, scale),
        *(bool(use_qk_l2norm_in_kernel), beta_ceiling, bool(state_v_first), wanted_invariance()),
    )
