"""The engine's operators."""

from typing import Any

from torch import Tensor

from fastweight.engines.mixer.problem import Problem
from fastweight.engines.pool import torch_backend
from fastweight.engines.pool.request import (
    Request,
    check_commit,
    check_read,
    check_served,
    check_written,
    unpacked,
)
from fastweight.engines.pool.storage import Storage
from fastweight.runtime.backends import Engine
from fastweight.runtime.buffer import nothing
from fastweight.runtime.op import Op
from fastweight.runtime.rows import overwrite

_PLAIN = Engine(torch_backend, {}, check_gates=nothing)
ENGINE = _PLAIN._replace(kernels={"triton": f"{__package__}.triton_backend"})


class _Apart:
    """Each back end writes outputs before it has read all tokens, and kernels write whole rows."""

    def serve(self, job: str, outputs: Any, p: Any, *fields: Any, forced: str | None) -> None:
        (pool, r), plan = unpacked(fields), p.qkv.plan
        is_apart = r.out.stride()[3] == 1 and not plan.may_overlap(r.out, p[:4])
        own = r if is_apart else r._replace(out=r.out.new_empty(r.out.shape))
        engine = ENGINE._replace(check_values=check_served)
        engine.serve(job, outputs, p, *pool, *own, forced=forced)
        if not is_apart:
            plan.compute(overwrite, r.out, own.out)


def _slots_op(job: str, others: dict[str, Any], engine: Engine, **fields: Any) -> Op:
    return Op(
        f"{job}_slots", Storage, {"slots": Tensor} | others, engine, job, lambda *_: 0, **fields
    )


SERVE = Op(
    "serve_gated_delta_mixer",
    Problem,
    Storage.__annotations__ | Request.__annotations__,
    _Apart(),
    job="serve",
    flops=lambda p, *_: p.flops,
    mutates=(*Storage._fields, "out"),
)
COMMIT = _slots_op(
    "commit",
    {"accepted": Tensor},
    ENGINE._replace(check_values=check_commit),
    mutates=("keys", "updates", "log_gates", "windows", "marks"),
)
READ = _slots_op(
    "read",
    {},
    _PLAIN._replace(check_values=check_read),
    outputs=Storage.empty_pair,
    returns="(Tensor, Tensor)",
)
WRITE = _slots_op(
    "write",
    {"conv_states": Tensor | None, "recurrent_states": Tensor | None},
    _PLAIN._replace(check_values=check_written),
    mutates=("states", "windows", "marks"),
)
