"""`DTensor` inputs. Heads and the rows of a batch are independent, so each rank runs its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastweight.runtime.checks import fail

Axes = tuple[int | None, int]  # of a tensor's batch, if it has one, and of its heads
_TOKENS, _STATES, _PARAMETERS = (0, 2), (0, 1), (None, 0)
_USER_NAMES = {"initial_keys": "initial_state[0]", "initial_values": "initial_state[1]"}
_RWKV_NAMES = {"q": "r", "g": "w", "bonus": "u"}


def _is_dtensor(x: object) -> bool:
    """Importing the class takes longer than importing this library."""
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "device_mesh")


def has_shards(p: Sequence[Any]) -> bool:
    return any(_is_dtensor(x) for x in p)


def _axes(field: str, x: Tensor) -> Axes:
    return _STATES if field.startswith("initial") else _PARAMETERS if x.ndim < 3 else _TOKENS


def _cuts(p: Any) -> list[int | None]:
    """What each dimension of the mesh cuts, as an index into `Axes`. v decides."""
    if not _is_dtensor(p.v):
        raise fail("v", "a DTensor, as another input is one", "a plain tensor")
    if not all(x.is_replicate() or x.is_shard(0) or x.is_shard(2) for x in p.v.placements):
        expected = "heads or the batch to be sharded (for time, see fastweight.distributed)"
        raise fail("v", expected, p.v.placements)
    return [None if x.is_replicate() else int(x.is_shard(2)) for x in p.v.placements]


def _placements(cuts: list[int | None], axes: Axes, gradient: bool = False) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    shared = Partial() if gradient else Replicate()
    axis_of = [None if cut is None else axes[cut] for cut in cuts]
    return tuple(
        Replicate() if cut is None else shared if axis is None else Shard(axis)
        for cut, axis in zip(cuts, axis_of, strict=True)
    )


def _local(name: str, x: Any, axes: Axes, cuts: list[int | None], mesh: Any) -> Tensor:
    """A tensor that is whole on every rank is cut here, and its gradient is left as shares."""
    if not _is_dtensor(x) or x.device_mesh != mesh:
        got = x.device_mesh if _is_dtensor(x) else "a plain tensor"
        raise fail(name, "a DTensor on the mesh of v", got)
    wanted, sizes, parts = _placements(cuts, axes), list(x.shape), []
    for dimension, cut in enumerate(cuts):
        if cut is not None and (axis := axes[cut]) is not None:
            if sizes[axis] % mesh.size(dimension):
                raise fail(name, f"axis {axis} to divide evenly among the ranks", list(x.shape))
            sizes[axis] //= mesh.size(dimension)
            parts.append((axis, mesh.get_local_rank(dimension) * sizes[axis], sizes[axis]))
    if tuple(x.placements) == wanted:
        return x.to_local(grad_placements=_placements(cuts, axes, gradient=True))
    if not all(placement.is_replicate() for placement in x.placements):
        raise fail(name, f"placements {wanted}, like v, or none but Replicate()", x.placements)
    shares = _placements([cut if cut is None else 0 for cut in cuts], _PARAMETERS, gradient=True)
    local = x.to_local(grad_placements=shares)
    for part in parts:
        local = local.narrow(*part)
    return local


def on_local_shards(run: Callable[[Any], Sequence[Any]], p: Any) -> tuple[Any, ...]:
    """`run` takes a problem of plain tensors, and returns its output and final states."""
    from torch.distributed.tensor import DTensor

    for field in ["cu_seqlens"] if "v" in p._fields else p._fields:  # only the rules have shards
        if _is_dtensor(getattr(p, field)):
            raise fail(field, "a plain tensor", "a DTensor")
    cuts, mesh = _cuts(p), p.v.device_mesh
    names = _USER_NAMES if getattr(p, "bonus", None) is None else _RWKV_NAMES
    local = {
        field: _local(names.get(field, field), x, _axes(field, x), cuts, mesh)
        for field, x in zip(p._fields, p, strict=True)
        if isinstance(x, Tensor) and field != "cu_seqlens"
    }
    out, *states = run(p._replace(**local))
    return DTensor.from_local(out, mesh, _placements(cuts, _TOKENS)), *[
        None if x is None else DTensor.from_local(x, mesh, _placements(cuts, _STATES))
        for x in states
    ]
