"""A call is a key, a look-up, allocations and launches.

For a key that is new, the function runs on buffers, which have metadata and no data. Its checks
pass or raise, and its operators record what is to be done. Later calls only replay that plan.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastweight.runtime import unstable
from fastweight.runtime.buffer import ALIGNMENT, Buffer, buffers_in, with_tensors
from fastweight.runtime.compile import Arguments, Grid, Kernel, Variant, compile_kernels, kernel_for
from fastweight.runtime.rows import overwrite
from fastweight.runtime.settings import Settings, current_settings

F = TypeVar("F", bound=Callable[..., Any])
Action = Callable[[list[Any]], None]  # it takes the call's tensors, by their buffers' indices

_PLAIN = (Tensor, torch.nn.Parameter)
_SCALARS = (bool, int, float, str, torch.dtype)
_accompanied: set[tuple[Kernel, ...]] = set()  # launched together, and their spares are built


class Bundle:
    """An argument that is nothing but some tensors."""

    _tensors: list[Any]

    @classmethod
    def _of(cls, tensors: list[Any]) -> "Bundle":
        bundle = object.__new__(cls)
        bundle._tensors = tensors
        return bundle


def _call(function: Any, arguments: Any, results: Any, tensors: list[Any]) -> None:
    values = function(*with_tensors(arguments, tensors))
    if not isinstance(results, tuple):
        results, values = (results,), (values,)
    for buffer, value in zip(results, values, strict=True):
        if buffer is not None:
            tensors[buffer.index] = value.contiguous()


class Plan:
    """What one call does. It may hold several operators' launches."""

    def __init__(self, settings: Settings, overlapping: bool) -> None:
        self.settings, self._overlapping = settings, overlapping
        self.buffers: list[Buffer] = []
        self.given = 0  # how many of those, from the first, are the call's arguments
        self.apart: set[tuple[int, int]] = set()  # the arguments that it takes to share no memory
        self.name = self.backend = ""  # of the last operator
        self.skips = False  # what is recorded now is for other calls, and will only be compiled
        self.anticipate: Callable[[], None] | None = None  # records a call that is likely to follow
        self.actions: list[tuple[Action, list[Buffer], list[Buffer]]] = []  # and used, and made
        self.kernels: list[Kernel] = []
        self.spares: list[tuple[Any, Variant, tuple[Arguments, ...]]] = []

    def launch(self, function: Any, variant: Variant, grid: Grid, *shared: Any, **own: Any) -> None:
        """Arguments go by name, in dictionaries or as keywords, and omitted ones are None.

        With `when=False` or an empty grid the kernel is only compiled, as a *spare*. So a layer's
        first call compiles all that other lengths and batch sizes will need.
        """
        if own.pop("when", True) and grid[0] and grid[1] and not self.skips:
            used: list[Buffer] = []
            arguments = functools.reduce(operator.ior, shared, own)
            kernel = kernel_for(function, variant, self.buffers[0].device, arguments, used)
            self.actions.append((functools.partial(kernel.start, grid, arguments), used, []))
            self.kernels.append(kernel)
        else:
            self.spares.append((function, variant, (own, *shared)))

    def compute(self, function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
        """Call a PyTorch function. Its results take the place of the empty buffers `like`."""
        used, made = buffers_in(arguments), buffers_in(like)
        for buffer in made if torch.is_grad_enabled() else ():
            buffer.requires_grad = any(x.requires_grad for x in used)
        if not self.skips:
            self.actions.append((functools.partial(_call, function, arguments, like), used, made))
        return like

    def may_overlap(self, x: Any, others: Iterable[Any]) -> bool:
        """Metadata cannot tell, so each call is looked at, and those that do get a second plan."""
        pairs = {(x.index, y.index) for y in others if max(x.index, y.index) < self.given}
        self.apart |= pairs
        return self._overlapping and bool(pairs)

    def into(self, out: Any, read: Iterable[Any], job: Callable[[], Any]) -> Any:
        """Record a `job` whose first result goes to `out`: with no copy, if kernels write it."""
        start, results = len(self.actions), job()
        first = results[0]
        if out.is_contiguous() and not (out.address or self.skips or self.may_overlap(out, read)):
            self.compute(Tensor.detach, out, like=first)
            self.actions.insert(start, self.actions.pop())
        self.compute(overwrite, out, first)  # PyTorch skips a copy onto itself
        return results

    def note_writes(self, written: Iterable[Any]) -> None:
        """Tell autograd of the arguments that kernels change."""
        if indices := [x.index for x in written if x is not None and x.index < self.given]:
            self.actions.append((lambda x: increment_version([x[n] for n in indices]), [], []))

    def record(self, function: Callable[..., Any], *arguments: Any, when: bool) -> Any:
        """`function(*arguments)`, whose launches are only compiled unless `when` holds."""
        skipped, self.skips = self.skips, self.skips or not when
        try:
            return function(*arguments)
        finally:
            self.skips = skipped

    def attempt(self, backend: str, job: Callable[..., Any], *arguments: Any) -> Any:
        """Record a back end's `job` and compile it. If either raises, the plan is as it was."""
        before = len(self.actions)
        try:
            results = job(self, *arguments)
            if not self.skips:
                self._compile()
                self.backend = backend
            return results
        except Exception:
            del self.actions[before:]
            raise
        finally:
            if not self.skips:
                self.kernels, self.spares = [], []

    def _compile(self) -> None:
        if (kernels := tuple(self.kernels)) in _accompanied:
            return
        if self.anticipate and not all(kernel.is_built for kernel in kernels):
            self.record(self.anticipate, when=False)
        device = self.buffers[0].device
        spares = [
            kernel_for(f, x, device, functools.reduce(operator.or_, named), [])
            for f, x, named in self.spares
        ]
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            compile_kernels([*kernels, *spares])
            for kernel in kernels:
                kernel.load()
        if kernels:
            _accompanied.add(kernels)


class Replay:
    """A finished plan. Each buffer is allocated as late, and freed as early, as it can be."""

    def __init__(self, plan: Plan, results: Any) -> None:
        self.apart, given = plan.apart, plan.given
        self.name, self.backend, self._results = plan.name, plan.backend, results
        buffers, device = plan.buffers, plan.buffers[0].device
        self._gpu = device.index if device.type == "cuda" else None
        self._allocate, self._blanks = unstable.allocator(device), [None] * (len(buffers) - given)
        self._actions: list[tuple[list[Buffer], Action | None, list[int]]] = []
        last_use: list[Any] = [*[[]] * given, *self._blanks]
        for action, used, made in [*plan.actions, (None, buffers_in(results), [])]:
            fresh: list[Buffer] = []
            spent: list[int] = []
            for buffer in used:
                if last_use[buffer.index] is None:
                    fresh.append(buffers[buffer.index])
                last_use[buffer.index] = spent
            for buffer in made:
                last_use[buffer.index] = spent
            if action or fresh:
                self._actions.append((fresh, action, spent if action else []))
        for index in range(given, len(buffers)):
            if (last := last_use[index]) is not None:
                last.append(index)
        vars(plan).clear()  # its buffers refer to it

    def __call__(self, tensors: list[Any]) -> Any:
        if self._gpu is not None and self._gpu != unstable.current_gpu():
            with torch.cuda.device(self._gpu):
                return self(tensors)
        tensors += self._blanks
        for fresh, action, spent in self._actions:
            for x in fresh:
                tensors[x.index] = self._allocate(x.shape, x.strides, x.dtype)
            if action:
                action(tensors)
            for index in spent:
                tensors[index] = None
        return with_tensors(self._results, tensors)


def _key(values: Iterable[Any], tensors: list[Any], subclasses: bool) -> tuple[Any, ...]:
    """All that a plan may depend on in some arguments, or TypeError. Tensors go to `tensors`."""
    key: list[Any] = []
    for x in values:
        if x is None:
            key.append(None)
        elif (kind := type(x)) in _PLAIN or (subclasses and isinstance(x, Tensor)):
            if x.is_neg():
                raise TypeError
            tensors.append(x)
            address = x.data_ptr() % ALIGNMENT
            key.append((x.shape, x.stride(), x.dtype, x.device, address, x.requires_grad))
        elif kind in _SCALARS:
            key.append((kind, x))
        elif kind is tuple or kind is list:
            key.append((kind, _key(x, tensors, subclasses)))
        elif isinstance(x, Bundle):
            key.append((x._of, _key(x._tensors, tensors, subclasses)))
        else:
            raise TypeError
    return tuple(key)


def _argument(key: Any, plan: Plan) -> Any:
    """The reverse of `_key` for one value, with buffers for tensors."""
    if key is None or len(key) > 2:
        return key and Buffer(plan, *key)
    return key[1] if key[0] in _SCALARS else key[0]([_argument(x, plan) for x in key[1]])


@functools.lru_cache(maxsize=512)
def _replay_for(
    function: Any, key: Any, names: Any, settings: Any, modes: Any, overlapping: bool
) -> Replay:
    """The last values are those of `names`. `modes` are the thread's, which planning may read."""
    plan = Plan(Settings.decoded(*settings), overlapping)
    values, plan.given = [_argument(x, plan) for x in key], len(plan.buffers)
    if plan.buffers[0].device.type == "meta":
        raise TypeError
    positional = len(values) - len(names)
    results = function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))
    return Replay(plan, results)


forget_plans = _replay_for.cache_clear


def look_up(
    function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], subclasses: bool = False
) -> tuple[Replay, list[Any]]:
    """The plan for a call, and the tensors to replay it on."""
    tensors: list[Any] = []
    key = _key(arguments + tuple(keywords.values()), tensors, subclasses)
    kind = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else tensors[0].device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    facts = function, key, (*keywords,), current_settings(), (torch.is_grad_enabled(), autocast)
    replay = _replay_for(*facts, False)
    for a, b in replay.apart:
        if unstable.share_memory(tensors[a], tensors[b]):
            return _replay_for(*facts, True), tensors
    return replay, tensors


def replay_by_name(replay: Replay, tensors: list[Any]) -> Any:
    """Outside the dispatcher, which would tell the profiler itself."""
    if unstable.is_profiling() and replay.name:
        with unstable.profiled(replay.name):
            return replay(tensors)
    return replay(tensors)


def planned(function: F) -> F:
    """Run a function of tensors by cached plans. It must work on buffers as it does on tensors.

    It runs as it is written under a compiler or a mode, for tensor subclasses, and when planning
    raises. Planning writes nothing, and the error is then raised about the real arguments.
    """

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not (torch.compiler.is_compiling() or unstable.is_intercepted()):
            try:
                replay, tensors = look_up(function, arguments, keywords)
            except (ValueError, TypeError, IndexError, RuntimeError):
                pass
            else:
                return replay_by_name(replay, tensors)
        return function(*arguments, **keywords)

    # `torch.compile` keeps its graphs, and counts its recompiles, for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    wrapper: Any = functools.wraps(function)(call)
    wrapper.__signature__ = inspect.signature(function)
    return wrapper
