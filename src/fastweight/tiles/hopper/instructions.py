"""Arithmetic as inline PTX, where the compiler would spend more instructions or move them."""

from fastweight.tiles.hopper.names import gl, jit

_WIDEN = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
_SELECT = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.b32 $0, $3, $4, p; }")
_ADD_IF = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $1, 0; @p add.f32 $0, $2, $3; }")
_FMA = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")
_FMA_PAIRS = gl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")


@jit
def pinned(x: gl.tensor) -> gl.tensor:
    """`x`, computed here. The compiler would move its arithmetic to where it is used."""
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, PACK)


@jit
def times_now(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """`pinned(x * factor)` in fp32, without a copy, for which an accumulator has no room."""
    return gl.inline_asm_elementwise(
        "mul.f32 $0, $1, $2;", "=r,r,r", [x, factor], x.dtype, False, 1
    )


@jit
def add_now(total: gl.tensor, x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """`total + x * factor`, in the same way."""
    operands = [x, factor, total]
    return gl.inline_asm_elementwise(_FMA, "=r,r,r,r", operands, x.dtype, False, 1)


@jit
def add_where(condition: gl.tensor, total: gl.tensor, x: gl.tensor) -> gl.tensor:
    """`where(condition, total + x, total)`, in the same way and in one instruction."""
    operands = [condition.to(gl.int32), total, x]
    return gl.inline_asm_elementwise(_ADD_IF, "=r,r,0,r", operands, x.dtype, False, 1)


@jit
def magnitude(x: gl.tensor) -> gl.tensor:
    """`abs` in fp32, which costs nothing as an operand of a sum."""
    return gl.inline_asm_elementwise("abs.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@jit
def widened(x: gl.tensor) -> gl.tensor:
    """A 16-bit tile in fp32."""
    if x.dtype == gl.bfloat16:
        wide = gl.inline_asm_elementwise(_WIDEN, "=&r,=r,r", [x], gl.float32, True, 2)
    else:
        wide = x.to(gl.float32)
    return wide


@jit
def select_pairs(condition: gl.tensor, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`where` on 16-bit tiles, for a condition that is the same in neighbouring columns."""
    operands = [condition.to(gl.int32), a, b]
    return gl.inline_asm_elementwise(_SELECT, "=r,r,r,r,r", operands, a.dtype, True, 2)


@jit
def fma_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """`a * b + c` in fp16."""
    return gl.inline_asm_elementwise(_FMA_PAIRS, "=r,r,r,r", [a, b, c], gl.float16, True, 2)


@jit
def once() -> gl.tensor:
    """1, as the count of a loop that ptxas cannot remove. It moves no arithmetic out of that."""
    return gl.num_programs(2)
