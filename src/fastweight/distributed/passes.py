"""What context parallelism needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastweight.distributed.shard import Shard
from fastweight.runtime.differentiation import Differentiable


class Forward(NamedTuple):
    out: Tensor
    finals: Tensor  # of the held sequences. They are right for those that end here
    entering: Tensor  # one state for each row
    transitions: Tensor  # as `chain` dealt them
    kept: tuple[Tensor, ...]  # for `d_entering`. If the engine keeps anything, it is that


class Backward(NamedTuple):
    starts: Tensor  # here they include what enters
    kept: Sequence[Tensor]
    d_out: Tensor
    d_finals: Tensor
    forced: str | None


class Passes(ABC):
    """Problems have their own offsets and key-first states. Only a state's rows decay or mix.

    So that all engines look alike, states travel *joined*, as one `[N, H, rows, columns]` tensor.
    """

    def __init__(self, engine: Differentiable, tokenwise: int, states: tuple[str, ...]) -> None:
        """The problem's first `tokenwise` fields are per token, and `states` name its states."""
        self.engine, self.tokenwise, self.states = engine, tokenwise, states

    def starting(self, p: Any, joined: Tensor) -> Any:
        """The problem with these initial states."""
        return p._replace(**dict(zip(self.states, self.parted(p, joined), strict=True)))

    @abstractmethod
    def zeros(self, p: Any, number: int) -> Tensor:
        """Joined states."""

    @abstractmethod
    def joined(self, states: Sequence[Tensor]) -> Tensor: ...

    @abstractmethod
    def parted(self, p: Any, joined: Tensor) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def forward(self, p: Any, shard: Shard, starts: Tensor) -> Forward:
        """`starts` are the held sequences' initial states, and zero for one that enters."""

    @abstractmethod
    def d_entering(self, p: Any, shard: Shard, saved: Backward) -> Tensor:
        """The gradient of the entering states through this rank's outputs and final states alone.

        It is called only if the shard has a head.
        """
