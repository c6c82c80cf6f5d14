"""A gate with a `lower_bound`, activated in PyTorch for kernels that have not been run with one."""

from typing import Any

from torch import Tensor

from fastweight.engines.delta.problem import Gradients, Problem
from fastweight.engines.delta.torch_activations import Gate
from fastweight.runtime.buffer import computed


def _log_gates(p: Problem) -> Tensor:
    return Gate(p).log


def _raw_gradients(p: Problem, dg: Tensor) -> tuple[Any, ...]:
    return Gate(p).gradients(dg)


def without_bound(p: Problem) -> Problem:
    if p.lower_bound is None:
        return p
    g = computed(_log_gates, p, like=lambda: p.g.new_empty(p.g.shape, dtype=p.state_dtype))
    return p._replace(g=g, A_log=None, dt_bias=None, lower_bound=None)


def through_bound(p: Problem, d: Gradients) -> Gradients:
    """The gradients of p, from those of `without_bound(p)`."""
    if p.lower_bound is None:
        return d
    empty = p.empty_gradients()
    dg, d_A_log, d_dt_bias = computed(
        _raw_gradients, p, d.g, like=lambda: (empty.g, empty.A_log, empty.dt_bias)
    )
    return d._replace(g=dg, A_log=d_A_log, dt_bias=d_dt_bias)
