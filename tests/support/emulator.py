"""Runs Gluon kernels on Triton's interpreter. Import it before them, after `interpreter`.

It stands in for `fastweight.tiles.hopper.names`. Layouts are ignored, and a role is one thread, so
it sees no race among a role's warps. Between roles it is as unkind as the hardware may be: shared
memory starts as NaN, copies land at the last moment, and a role runs as far ahead as it can.
"""

import functools
import random
import sys
import threading
import types

import numpy as np
import triton
import triton.language as tl
from support.interpreter import rounded, widened
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

_order = random.Random(0)


def _number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def _array(x):
    return x.cells if isinstance(x, Shared) else widened(x.handle).data.astype(np.float32)


def _tensor(values, dtype):
    if dtype == tl.bfloat16:
        handle = rounded(values)
    else:
        handle = TensorHandle(values.astype(np.float16 if dtype.is_fp16() else np.float32), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(values.shape)))


class Shared:
    """A view of shared memory."""

    def __init__(self, dtype, cells):
        self.dtype, self.cells, self.shape = dtype, cells, list(cells.shape)

    def index(self, index):
        assert _number(index) >= 0
        return Shared(self.dtype, self.cells[_number(index)])

    def slice(self, start, length, dim=0):
        part = slice(_number(start), _number(start) + _number(length))
        return Shared(self.dtype, self.cells[(slice(None),) * dim + (part,)])

    def permute(self, order):
        return Shared(self.dtype, self.cells.transpose(order))

    def reshape(self, shape):
        return Shared(self.dtype, self.cells.reshape([_number(size) for size in shape]))

    def load(self, layout):
        return _tensor(self.cells, self.dtype)

    def store(self, x):
        assert x.dtype == self.dtype
        assert [_number(size) for size in x.shape] == self.shape
        self.cells[...] = _array(x)


def _allocate(dtype, shape, layout):
    kind = object if dtype == tl.int64 else np.float32  # barriers are objects
    return Shared(dtype, np.full([_number(size) for size in shape], np.nan, kind))


class _Borrowed:
    """Operands of an instruction that has been started and not waited for."""

    def __init__(self, *operands):
        self.seen = [(x, x.cells.copy()) for x in operands if isinstance(x, Shared)]

    def give_back(self):
        for x, cells in self.seen:
            assert np.array_equal(x.cells, cells, equal_nan=True), "a tile in use was overwritten"


class _Role(threading.Thread):
    """One role runs at a time. It hands over when it has to wait, or when it wakes a keener one."""

    def __init__(self, team, function, arguments):
        super().__init__(daemon=True)
        self.team, self.work = team, lambda: function(*arguments)
        self.turn, self.ready, self.done = threading.Semaphore(0), lambda: True, False
        self.products, self.stores, self.error = [], [], None

    def run(self):
        self.turn.acquire()
        try:
            self.work()
            assert not self.products, "a role ended with a product in flight"
            assert not self.stores, "a role ended with a store in flight"
        except BaseException as error:
            self.error = error
        self.done = True
        self.team.release()

    def pause(self, until=lambda: True):
        self.ready = until
        self.team.release()
        self.turn.acquire()


def _warp_specialize(roles, warps, registers):
    assert len(roles) == len(warps) + 1 == len(registers) + 1
    team = threading.Semaphore(0)
    running = [_Role(team, *role) for role in roles]
    _order.shuffle(running)
    for role in running:
        role.start()
    while running:
        role = next((role for role in running if role.ready()), None)
        assert role is not None, "the roles are deadlocked"
        role.turn.release()
        team.acquire()
        if role.error:
            raise role.error
        if role.done:
            running.remove(role)


class _Barrier:
    def __init__(self, count):
        self.count, self.missing, self.bytes, self.parity, self.copies = count, count, 0, 0, []

    def update(self, arrivals, size):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        assert self.missing >= 0, "a barrier was signalled a phase early"
        if self.missing == self.bytes == 0:
            self.missing, self.parity = self.count, self.parity ^ 1
        threading.current_thread().pause()


def _init(barrier, count):
    barrier.cells[0] = _Barrier(_number(count))


def _wait(barrier, parity):
    state = barrier.cells[0]
    threading.current_thread().pause(lambda: state.parity != _number(parity))
    while state.copies:
        tile, values = state.copies.pop()
        tile.cells[...] = values


class _Descriptor:
    def __init__(self, origin, shape, strides, block_shape, layout):
        self.dtype, self.origin = origin.dtype.element_ty, _number(origin)
        self.shape, self.strides, self.block_shape = (
            [_number(x) for x in numbers] for numbers in (shape, strides, block_shape)
        )
        assert min(self.shape) > 0
        assert not any(x % 16 for x in (self.origin, *(2 * step for step in self.strides[:-1])))

    def pointers_and_mask(self, place, tile):
        assert (tile.shape, tile.dtype) == (self.block_shape, self.dtype)
        addresses, inside = self.origin, True
        for offsets, first, size, stride in zip(
            np.indices(self.block_shape), place, self.shape, self.strides, strict=True
        ):
            index = offsets + _number(first)
            addresses, inside = (
                addresses + 2 * stride * index,
                inside & (index >= 0) & (index < size),
            )
        pointers = TensorHandle(addresses.astype(np.uint64), tl.pointer_type(self.dtype))
        return pointers, TensorHandle(inside, tl.int1)


def _read(descriptor, place, tile):
    places = descriptor.pointers_and_mask(place, tile)
    return widened(interpreter_builder.create_masked_load(*places, None, None, None, False)).data


def _tma_load(descriptor, place, barrier, tile):
    barrier.cells[0].copies.append((tile, _read(descriptor, place, tile)))
    tile.cells[...] = np.nan
    barrier.cells[0].update(0, -2 * tile.cells.size)


def _tma_store(descriptor, place, tile, adds=False):
    pointers, mask = descriptor.pointers_and_mask(place, tile)
    cells = tile.cells + _read(descriptor, place, tile) if adds else tile.cells
    values = _tensor(cells, tile.dtype).handle
    interpreter_builder.create_masked_store(pointers, values, mask, None, None)
    threading.current_thread().stores.append(_Borrowed(tile))


def _store_wait(pending):
    stores = threading.current_thread().stores
    while len(stores) > pending:
        stores.pop(0).give_back()


def _product(a, b, total):
    """In fp64, so that a row's bits do not depend on the other rows, as in the hardware."""
    assert a.dtype == b.dtype
    return _tensor(_array(a).astype(np.float64) @ _array(b) + _array(total), tl.float32)


def _in_flight(kind):
    """A kernel without roles runs in its caller's thread."""
    return vars(threading.current_thread()).setdefault(kind, [])


def _async_load(tile, pointers, mask=None):
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)
    tile.cells[...] = np.nan
    _in_flight("loads").append((tile, values))


def _commit_group():
    _in_flight("groups").append(_in_flight("loads").copy())
    _in_flight("loads").clear()


def _wait_group(pending):
    while len(_in_flight("groups")) > pending:
        for tile, values in _in_flight("groups").pop(0):
            tile.store(values)


def _warpgroup_mma(a, b, total, use_acc=True, is_async=False):
    assert is_async
    _in_flight("products").append(_Borrowed(a, b))
    total = total[0] if isinstance(total, list) else total
    return [_product(a, b, total if use_acc else tl.zeros_like(total))]  # no tensor until awaited


def _warpgroup_mma_wait(pending, started):
    while len(_in_flight("products")) > pending:
        _in_flight("products").pop(0).give_back()
    results = tuple(x[0] if isinstance(x, list) else x for x in started)
    return results[0] if len(results) == 1 else results


_INSTRUCTIONS = {
    "mul.f32": lambda a, b: a * b,
    "fma.rn.f32": lambda a, b, c: a * b + c,
    "abs.f32": np.abs,
    "fma.rn.f16x2": lambda a, b, c: a.astype(np.float64) * b + c,
    "selp.b32": np.where,
    "@p add.f32": lambda condition, total, x: np.where(condition, total + x, total),
    "shl.b32": lambda a: a,  # from bf16 to fp32
}


def _assembly(text, constraints, inputs, dtype, is_pure, pack):
    text = getattr(text, "value", text)
    if not text or "cp.async.bulk" in text:
        return inputs[0]
    (function,) = (function for name, function in _INSTRUCTIONS.items() if name in text)
    return _tensor(function(*np.broadcast_arrays(*map(_array, inputs))), dtype)


class _Language(types.SimpleNamespace):
    def __getattr__(self, name):
        return (lambda *_, **__: name) if name.endswith("Layout") else getattr(tl, name)


def _jit(function=None, **options):
    if function is None:
        return functools.partial(_jit, **options)
    function.__globals__["tl"] = tl  # the interpreter looks for it
    return triton.jit(function, **options)


def _nothing():
    pass


tl.block_type.layout = None
_to_tensor = interpreter_semantic.to_tensor
sys.modules["fastweight.tiles.hopper.names"] = types.SimpleNamespace(
    jit=_jit,
    gl=_Language(
        shared_memory_descriptor=Shared,
        allocate_shared_memory=_allocate,
        warp_specialize=_warp_specialize,
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        convert_layout=lambda x, layout, assert_trivial=False: x,
        inline_asm_elementwise=_assembly,
        to_tensor=_to_tensor,
        cast=lambda x, dtype: _to_tensor(x).to(dtype),
    ),
    mbarrier=_Language(
        init=_init,
        wait=_wait,
        arrive=lambda barrier: barrier.cells[0].update(1, 0),
        expect=lambda barrier, size: barrier.cells[0].update(1, _number(size)),
    ),
    tma=types.SimpleNamespace(make_tensor_descriptor=_Descriptor, store_wait=_store_wait),
    async_copy=types.SimpleNamespace(commit_group=_commit_group, wait_group=_wait_group),
    async_load=_async_load,
    tma_add=functools.partial(_tma_store, adds=True),
    tma_load=_tma_load,
    tma_store=_tma_store,
    warpgroup_mma=_warpgroup_mma,
    warpgroup_mma_wait=_warpgroup_mma_wait,
    fence_async_shared=_nothing,
    role_barrier=_nothing,
)
