"""Makes Triton's interpreter compute bf16 as a GPU does. Import it after setting TRITON_INTERPRET.

The interpreter stores bf16 as raw 16-bit integers and would do arithmetic on those.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def widened(handle):
    if not _is_bf16(handle):
        return handle
    bits = torch.from_numpy(np.array(handle.data, np.uint16))
    return TensorHandle(bits.view(torch.bfloat16).float().numpy(), tl.float32)


def rounded(values):
    narrow = torch.from_numpy(np.array(values, np.float32)).to(torch.bfloat16)
    return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)


def _replaces(owner, name):
    """Install the decorated function, with what it replaces as its first argument."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return install


@_replaces(InterpreterBuilder, "cast_impl")
def _cast(original, builder, source, target):
    if target.scalar == tl.bfloat16:
        return rounded(widened(source).data)
    return original(builder, widened(source), target)


@_replaces(InterpreterBuilder, "binary_op")
def _binary(original, builder, left, right, operation):
    result = original(builder, widened(left), widened(right), operation)
    return rounded(result.data) if _is_bf16(left) and result.data.dtype != bool else result


@_replaces(InterpreterBuilder, "create_dot")
def _dot(original, builder, left, right, *rest):
    return original(builder, widened(left), widened(right), *rest)


@_replaces(interpreter, "_patch_lang_tensor")
def _loop_bounds(original, tensor, scope):
    """Scalars are one-element arrays, which NumPy 2.4 no longer turns into an index."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


InterpreterBuilder.get_bf16 = lambda builder, value: rounded([value])


# For speed: the interpreter patches the language again at every call of a device function, computes
# overflow checks that it never applies, and works out types and shapes anew for every value.
_patched, _numpy_types, _block_types, _tensor_fields, _promotions = set(), {}, {}, {}, {}


@_replaces(interpreter, "_get_np_dtype")
def _numpy_type(original, dtype):
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = original(dtype)
    return _numpy_types[dtype.name]


@_replaces(tl.block_type, "__init__")
def _block_type(original, self, element, shape):
    key = element.name, *(getattr(size, "value", size) for size in shape)
    if key not in _block_types:
        original(self, element, shape)
        _block_types[key] = vars(self)
    vars(self).update(_block_types[key])


@_replaces(tl.tensor, "__init__")
def _tensor(original, self, handle, kind):
    if kind.name not in _tensor_fields:
        original(self, None, kind)
        _tensor_fields[kind.name] = vars(self).copy()
    vars(self).update(_tensor_fields[kind.name], handle=handle)


def _kind(x):
    """What decides an operand's promotion, or None if that is not worth remembering."""
    if isinstance(x, tl.tensor):
        return (
            None
            if x.dtype.is_bf16() or x.dtype.is_bool()
            else (x.type.name, x.handle.data.shape, x.handle.data.dtype)
        )
    return (type(x), x) if type(x) in (int, float) else None


def _converted(x, like):
    old, new = x.handle.data if isinstance(x, tl.tensor) else x, like.handle.data
    if getattr(old, "dtype", None) == new.dtype and x.type.name == like.type.name:
        return x
    return tl.tensor(TensorHandle(np.full(new.shape, old, new.dtype), like.dtype), like.type)


@_replaces(TritonSemantic, "binary_op_type_checking_impl")
def _promoted(original, semantic, left, right, *options, **keywords):
    key = _kind(left), _kind(right), options, *keywords.items()
    if known := _promotions.get(key):
        return _converted(left, known[0]), _converted(right, known[1])
    results = original(semantic, left, right, *options, **keywords)
    if key[0] and key[1]:
        _promotions[key] = results
    return results


@_replaces(TritonSemantic, "broadcast_impl_value")
def _broadcast(original, semantic, left, right):
    are_alike = left.type.is_block() == right.type.is_block()
    if are_alike and left.handle.data.shape == right.handle.data.shape:
        return left, right
    return original(semantic, left, right)


_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ORDER = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_OPERATORS = {f"__{name}__": x for name, x in (_ARITHMETIC | _LOGIC | _ORDER).items()}
_signatures = {}


def _straight_to_numpy(name, method, semantic):
    """The first call with a pair of types goes through Triton, which checks and promotes them."""
    operation = _OPERATORS[name]

    def call(left, right, _semantic=None):
        right = right.value if type(right) is tl.constexpr else right
        key = name, _kind(left), _kind(right)
        if known := _signatures.get(key):
            dtype, like = known
            values = right.handle.data if isinstance(right, tl.tensor) else right
            data = operation(np.asarray(left.handle.data, dtype), np.asarray(values, dtype))
            return tl.tensor(TensorHandle(data, like.handle.dtype), like.type)
        result = method(left, right, _semantic=semantic)
        if all(key) and not result.dtype.is_ptr():
            promoted, _ = semantic.binary_op_type_checking_impl(left, right)
            _signatures[key] = promoted.handle.data.dtype, result
        return result

    return call


@_replaces(interpreter, "_patch_attr")
def _builtin(original, owner, name, member, builder, scope):
    if owner is tl.tensor and name in _OPERATORS:
        scope.set_attr(owner, name, _straight_to_numpy(name, member, TritonSemantic(builder)))
    else:
        original(owner, name, member, builder, scope)


@_replaces(interpreter.GridExecutor, "__call__")
def _launch(original, *arguments, **keywords):
    _patched.clear()
    return original(*arguments, **keywords)


@_replaces(interpreter, "_patch_lang")
def _patch_once(original, function):
    language = function.__globals__.get("tl"), function.__globals__.get("core")
    if language in _patched:
        return None
    _patched.add(language)
    return original(function)


interpreter.interpreter_builder.options = dataclasses.replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)
