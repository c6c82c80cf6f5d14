"""An operator of `torch.library`, whose schema, fake and implementation follow from a few facts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight.runtime import unstable
from fastweight.runtime.buffer import Buffer
from fastweight.runtime.plan import look_up

Size = int | torch.SymInt  # the type of a field that may be a dynamic size

_LIBRARY = torch.library.Library("fastweight", "FRAGMENT")
_TYPES: dict[Any, str] = {kind: kind.__name__ for kind in (Tensor, bool, int, float, str)}
_TYPES |= {kind | None: f"{name}?" for kind, name in (_TYPES | {Size: "SymInt"}).items()}
_TYPES[torch.dtype] = "ScalarType"
_FLOP_FORMULAS: dict[Any, Callable[..., int]] = {}


class Op:
    """`torch.ops.fastweight.<name>`, which takes a problem's fields, `others` and a back end.

    A problem is a named tuple of checked tensors and then options. The first is a tensor, and
    `others` has the names and types of more arguments. The functions take a problem and those:

    - `serve` also takes any forced back end, and plans the call on buffers.
    - `outputs` makes empty results: a tensor, or a tuple with None for absent ones.
    - `flops` counts the arithmetic of the token loop.

    `pack` turns results into what the schema says that it `returns`.
    """

    def __init__(
        self,
        name: str,
        problem: Any,
        others: dict[str, Any],
        *,
        serve: Callable[..., Any],
        flops: Callable[..., int],
        outputs: Callable[..., Any] = lambda *_: None,
        returns: str = "()",
        pack: Callable[[Any, Any], Any] = lambda p, results: results,
        mutates: tuple[str, ...] = (),
    ) -> None:
        self.name, self._serve, self._problem = f"fastweight::{name}", serve, problem
        self._fields = len(problem._fields)
        kinds = {**problem.__annotations__, **others, "backend": str | None}
        self._written = [list(kinds).index(field) for field in mutates]
        types = {field: _TYPES[kind] for field, kind in kinds.items()}
        for letter, field in zip("abcdefgh", mutates, strict=False):
            types[field] = types[field].replace("Tensor", f"Tensor({letter}!)")
        schema = f"{name}({', '.join(f'{kind} {field}' for field, kind in types.items())})"

        def record(*arguments: Any) -> Any:
            p, *rest = self.split(arguments)
            return pack(p, self.serve(p, *rest))

        def run(*arguments: Any) -> Any:
            replay, tensors = look_up(record, arguments, {}, subclasses=True)
            results = replay(tensors)
            return list(results) if returns == "Tensor[]" else results

        def fake(*arguments: Any) -> Any:
            p, *rest = self.split(arguments[:-1])
            results = pack(p, outputs(p, *rest))
            return list(results) if returns == "Tensor[]" else results

        # `torch.library.custom_op` would do, but it spends seconds on importing the compiler.
        _LIBRARY.define(f"{schema} -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.name, fake, lib=_LIBRARY)
        packet = getattr(torch.ops.fastweight, name)
        self.operator = packet.default
        _FLOP_FORMULAS[packet] = lambda *arguments, **_: flops(*self.split(arguments[:-1]))
        unstable.share_flop_formulas(_FLOP_FORMULAS)

    def split(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The operator's arguments, with the problem's fields joined."""
        return self._problem(*arguments[: self._fields]), *arguments[self._fields :]

    def serve(self, p: Any, *arguments: Any) -> Any:
        results = self._serve(p, *arguments)
        if self._written:
            p[0].plan.note_writes([(*p, *arguments)[index] for index in self._written])
        return results

    def register_autograd(self, backward: Callable[..., Any], save: Any = None) -> None:
        torch.library.register_autograd(self.name, backward, setup_context=save, lib=_LIBRARY)

    def dispatch(self, *arguments: Any) -> Any:
        """Call the operator itself."""
        if not torch.compiler.is_compiling():
            unstable.share_flop_formulas(_FLOP_FORMULAS)
        return self.operator(*arguments)

    def __call__(self, p: Any, *arguments: Any) -> Any:
        """Buffers go into their plan, and tensors through the dispatcher."""
        if not isinstance(p[0], Buffer):
            return self.dispatch(*p, *arguments)
        p[0].plan.name = self.name
        return self.serve(p, *arguments)
