"""From the arguments that every gated delta rule function shares to a checked problem."""

from torch import Tensor

from fastweight.engines.delta.problem import Problem
from fastweight.runtime.autocast import autocast_operands
from fastweight.runtime.buffer import is_tensor, wanted_invariance
from fastweight.runtime.checks import check_packing, check_scale, check_tensor, fail
from fastweight.runtime.constants import MAX_ROW_STRIDE, MAX_TOKENS


def has_channels(x: object) -> bool:
    """Whether a gate or beta has one number per channel."""
    return is_tensor(x) and x.ndim == 4


def check_states(
    name: str,
    x: object,
    axes: str,
    sizes: tuple[int | None, ...],
    k: Tensor,
    v: Tensor,
    v_first: bool,
) -> None:
    """A table of states. `axes` and `sizes` are those before the heads."""
    key_dim, (_, _, heads, value_dim) = k.shape[3], v.shape
    if v_first:
        check_tensor(
            name, x, f"{axes}, Hv, V, K", (*sizes, heads, value_dim, key_dim), device=v.device
        )
    else:
        check_tensor(
            name, x, f"{axes}, Hv, K, V", (*sizes, heads, key_dim, value_dim), device=v.device
        )


def checked_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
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
    channel_gate: bool = False,
    recurrent: bool = False,
    first_name: str = "q",
) -> Problem:
    """Raises ValueError for anything wrong that shapes, dtypes and devices can show.

    The `recurrent` forms take no beta for ones, and one per value channel. A caller without
    q passes k twice, and says so in `first_name`.
    """
    check_tensor(first_name, q, "B, T, Hk, K", (None, None, None, None))
    q, k, v = autocast_operands(q, k, v)
    batch, tokens, key_heads, key_dim = q.shape
    device = q.device
    check_tensor("k", k, "B, T, Hk, K", q.shape, (q.dtype,), device)
    check_tensor("v", v, "B, T, Hv, V", (batch, tokens, None, None), (q.dtype,), device)
    _, _, heads, value_dim = v.shape
    if key_heads == 0 or key_dim == 0:
        raise fail(first_name, "at least one head and one channel", f"shape {list(q.shape)}")
    if heads == 0 or value_dim == 0:
        raise fail("v", "at least one head and one channel", f"shape {list(v.shape)}")
    if heads % key_heads != 0:
        raise fail("v", f"a multiple of the {key_heads} key heads", f"{heads} heads")
    if heads * max(key_dim, value_dim) > MAX_ROW_STRIDE:
        raise fail(
            "v", f"Hv * max(K, V) of at most {MAX_ROW_STRIDE}", heads * max(key_dim, value_dim)
        )
    if batch * tokens > MAX_TOKENS:
        raise fail(first_name, f"at most {MAX_TOKENS} tokens in all", batch * tokens)
    if channel_gate:
        check_tensor("g", g, "B, T, Hv, K", (batch, tokens, heads, key_dim), device=device)
    else:
        check_tensor("g", g, "B, T, Hv", (batch, tokens, heads), device=device)
    if recurrent and beta is None:
        beta = v.new_full((1, 1, 1), 1).expand(batch, tokens, heads)
    if recurrent and has_channels(beta):
        check_tensor("beta", beta, "B, T, Hv, V", v.shape, device=device)
    else:
        check_tensor("beta", beta, "B, T, Hv", (batch, tokens, heads), device=device)
    assert beta is not None
    check_scale(scale)

    sequences = check_packing(cu_seqlens, batch, device)
    if initial_state is not None:
        check_states("initial_state", initial_state, "N", (sequences,), k, v, state_v_first)

    if use_gate_in_kernel:
        check_tensor("A_log", A_log, "Hv", (heads,), device=device)
        if dt_bias is not None:
            axis, size = ("Hv * K", heads * key_dim) if channel_gate else ("Hv", heads)
            check_tensor("dt_bias", dt_bias, axis, (size,), device=device)
    elif A_log is not None or dt_bias is not None:
        name = "dt_bias" if A_log is None else "A_log"
        raise fail(name, "None unless use_gate_in_kernel=True", "a value")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise fail("allow_neg_eigval", "False unless use_beta_sigmoid_in_kernel=True", True)
    beta_ceiling = (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else None

    return Problem(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        initial_state=initial_state,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize=bool(use_qk_l2norm_in_kernel),
        beta_ceiling=beta_ceiling,
        state_v_first=bool(state_v_first),
        batch_invariant=wanted_invariance(q),
    )
