"""An operator of `torch.library`, whose schema, fake and fallback follow from a few facts."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fastweight.runtime import unstable
from fastweight.runtime.buffer import Buffer, nothing
from fastweight.runtime.plan import look_up

Size = int | torch.SymInt  # the type of a field that may be a dynamic size

LIBRARY = torch.library.Library("fastweight", "FRAGMENT")
_TYPES: dict[Any, str] = {kind: kind.__name__ for kind in (Tensor, bool, int, float, str)}
_TYPES |= {kind | None: f"{name}?" for kind, name in (_TYPES | {Size: "SymInt"}).items()}
_TYPES[torch.dtype] = "ScalarType"
_ALONE = "(Tensor)"
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


class Server(Protocol):
    """An `Engine`, or something that puts other operators' launches in the plan."""

    def serve(self, job: str, outputs: Any, p: Any, *others: Any, forced: str | None) -> Any: ...


@dataclass(eq=False)
class Op:
    """`torch.ops.fastweight.<name>`. It takes a problem's fields, `others` and any forced back end.

    A problem is a named tuple of checked tensors and then options, and its first is never None.
    The engine's `job`, `outputs` and `flops` take one, and then the others. Its last `added_fields`
    are newer than some exported programs, so the schema has them at its end, with None by default.
    """

    name: str
    problem: Any
    others: dict[str, Any]  # their types
    engine: Server
    job: str
    flops: Callable[..., int]  # the arithmetic of the token loop
    outputs: Callable[..., Any] = nothing  # empty results, with None for absent ones
    returns: str = "()"  # a tuple has empty tensors for absent results, and a list omits them
    mutates: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        kinds = {**self.problem.__annotations__, **self.others, "backend": str | None}
        types = {field: _TYPES[kind] for field, kind in kinds.items()}
        self._written = [list(kinds).index(field) for field in self.mutates]
        for letter, field in zip(string.ascii_lowercase, self.mutates, strict=False):
            types[field] = types[field].replace("Tensor", f"Tensor({letter}!)")
        self._added = self.problem.added_fields() if hasattr(self.problem, "added_fields") else 0
        self._first_added, self._released = (
            len(x) - self._added for x in (self.problem._fields, kinds)
        )
        added = self.problem._fields[self._first_added :]
        declared = [f"{kind} {field}" for field, kind in types.items() if field not in added]
        schema = f"({', '.join(declared + [f'{types[field]} {field}=None' for field in added])})"
        # `torch.library.custom_op` would do, but it spends seconds on importing the compiler.
        LIBRARY.define(
            f"{self.name}{schema} -> {self.returns}", tags=(torch.Tag.pt2_compliant_tag,)
        )
        LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        packet = getattr(torch.ops.fastweight, self.name)
        self.operator = packet.default
        torch.library.register_fake(self.operator, self._fake, lib=LIBRARY)
        _FLOP_FORMULAS[packet] = lambda *arguments, **_: self.flops(*self._unforced(arguments))
        unstable.share_flop_formulas(_FLOP_FORMULAS)

    def from_schema(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """With the problem's fields together. The dispatcher drops defaults from the end."""
        first, beyond = self._first_added, self._released
        added = (*arguments[beyond:], *[None] * self._added)[: self._added]
        return *arguments[:first], *added, *arguments[first:beyond]

    def _unforced(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.split(self.from_schema(arguments)[:-1])

    def split(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """A problem's fields and then others, with those fields joined."""
        count = len(self.problem._fields)
        return self.problem(*arguments[:count]), *arguments[count:]

    def packed(self, first: Any, results: Any) -> Any:
        """As the schema has them: an operator cannot return None."""
        if not isinstance(results, tuple):
            return results
        if self.returns == "Tensor[]":
            return [x for x in results if x is not None]
        return tuple([first.new_empty((0,)) if x is None else x for x in results])

    def _for_dispatcher(self, first: Any, results: Any) -> Any:
        """It takes no tuple of one."""
        return results[0] if self.returns == _ALONE else self.packed(first, results)

    def _fake(self, *arguments: Any) -> Any:
        return self._for_dispatcher(arguments[0], self.outputs(*self._unforced(arguments)))

    def _record(self, *arguments: Any) -> Any:
        return self.serve(*self.split(self.from_schema(arguments)))

    def _run(self, *arguments: Any) -> Any:
        replay, tensors = look_up(self._record, arguments, {}, subclasses=True)
        return self._for_dispatcher(arguments[0], replay(tensors))

    def serve(self, p: Any, *arguments: Any) -> Any:
        """Put a call on buffers in their plan."""
        results = self.engine.serve(
            self.job, self.outputs, p, *arguments[:-1], forced=arguments[-1]
        )
        if self._written:
            p[0].plan.note_writes([(*p, *arguments)[index] for index in self._written])
        return results

    def __call__(self, p: Any, *arguments: Any) -> Any:
        """Buffers go into their plan, and tensors through the dispatcher."""
        if isinstance(p[0], Buffer):
            p[0].plan.name = f"fastweight::{self.name}"
            return self.serve(p, *arguments)
        if not torch.compiler.is_compiling():
            unstable.share_flop_formulas(_FLOP_FORMULAS)
        results = self.operator(*p[: self._first_added], *arguments, *p[self._first_added :])
        return (results,) if self.returns == _ALONE else results
