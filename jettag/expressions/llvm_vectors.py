"""An array module, like numpy or torch, whose arrays are SIMD values in LLVM IR.

Elementwise code with the parameter `xp` emits the body of a fused loop when it is called with this module.
Arithmetic rounds as in NumPy. `log`, `tanh` and `arctan2` are for float32 only.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

LANES = 8
float32, float64 = np.float32, np.float64

_TYPES: dict[type, ir.VectorType] = {
    dtype: ir.VectorType(element, LANES)
    for dtype, element in ((np.bool, ir.IntType(1)), (float32, ir.FloatType()), (float64, ir.DoubleType()))
}
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_MANTISSA_BITS = _INTEGERS([23] * LANES)
_SQRT_HALF_BITS = _INTEGERS([0x3F3504F3] * LANES)


def _define_operator(instruction: str, *arguments: str, reflected: bool = False) -> Callable[..., Vector]:
    def emit(vector: Vector, *others: Any) -> Vector:
        operands = _promote(*others, vector) if reflected else _promote(vector, *others)
        return Vector(vector.builder, getattr(vector.builder, instruction)(*arguments, *operands))

    return emit


def _define_intrinsic(name: str) -> Callable[..., Vector]:
    def emit(vector: Vector, *others: Any) -> Vector:
        operands = _promote(vector, *others)
        vector_type = operands[0].type
        function = vector.builder.module.declare_intrinsic(
            f"llvm.{name}.v{LANES}{vector_type.element.intrinsic_name}",
            fnty=ir.FunctionType(vector_type, [vector_type] * len(operands)),
        )
        return Vector(vector.builder, vector.builder.call(function, operands))

    return emit


class Vector:
    """LANES numbers or booleans. Its operators append instructions to `builder`, and accept scalars too."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    __array_ufunc__ = None  # so that a NumPy scalar on the left calls the reflected operator
    __add__ = __radd__ = _define_operator("fadd")
    __mul__ = __rmul__ = _define_operator("fmul")
    __sub__ = _define_operator("fsub")
    __rsub__ = _define_operator("fsub", reflected=True)
    __truediv__ = _define_operator("fdiv")
    __rtruediv__ = _define_operator("fdiv", reflected=True)
    __neg__ = _define_operator("fneg")
    __abs__ = _define_intrinsic("fabs")
    __lt__ = _define_operator("fcmp_ordered", "<")
    __le__ = _define_operator("fcmp_ordered", "<=")
    __gt__ = _define_operator("fcmp_ordered", ">")
    __ge__ = _define_operator("fcmp_ordered", ">=")
    __eq__: Any = _define_operator("fcmp_ordered", "==")
    __ne__: Any = _define_operator("fcmp_unordered", "!=")
    __and__ = __rand__ = _define_operator("and_")
    __or__ = __ror__ = _define_operator("or_")
    __xor__ = __rxor__ = _define_operator("xor")
    __invert__ = _define_operator("not_")

    @property
    def dtype(self) -> type:
        return next(dtype for dtype, vector_type in _TYPES.items() if vector_type == self.value.type)

    def to(self, dtype: type) -> Vector:
        """Convert to the floating-point `dtype`."""
        builder = self.builder
        converters = {np.bool: builder.uitofp, float32: builder.fpext, float64: builder.fptrunc}
        return (
            self
            if dtype is self.dtype
            else Vector(builder, converters[self.dtype](self.value, _TYPES[dtype]))
        )


def _promote(*operands: Any) -> list[ir.Value]:
    """Convert vectors and scalars to their common dtype, by NumPy's rules."""
    dtype = np.result_type(*(item.dtype if isinstance(item, Vector) else item for item in operands)).type
    return [
        item.to(dtype).value if isinstance(item, Vector) else _TYPES[dtype]([dtype(item).item()] * LANES)
        for item in operands
    ]


def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, dtype: type) -> Vector:
    """Return the LANES numbers from `index` on, of the array of `dtype` at `pointer`."""
    address = builder.gep(pointer, [index], source_etype=_TYPES[dtype].element)
    return Vector(builder, builder.load(address, typ=_TYPES[dtype], align=1))


sqrt = _define_intrinsic("sqrt")
_multiply_add = _define_intrinsic("fmuladd")
_copysign = _define_intrinsic("copysign")


def where(condition: Any, if_true: Any, if_false: Any) -> Vector:
    builder = next(item.builder for item in (condition, if_true, if_false) if isinstance(item, Vector))
    return Vector(builder, builder.select(*_promote(condition), *_promote(if_true, if_false)))


def minimum(a: Any, b: Any) -> Vector:
    return where((b <= a) | (b != b), b, a)


def maximum(a: Any, b: Any) -> Vector:
    return where((b >= a) | (b != b), b, a)


def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def log(x: Vector) -> Vector:
    """Return ln x for x ≥ 1. With x = m·2ᵉ and m in [√½, √2), it is e·ln 2 + 2·artanh((m − 1) / (m + 1))."""
    builder = x.builder
    bits = builder.bitcast(x.value, _INTEGERS)
    exponent = builder.ashr(builder.sub(bits, _SQRT_HALF_BITS), _MANTISSA_BITS)
    mantissa_bits = builder.sub(bits, builder.shl(exponent, _MANTISSA_BITS))
    mantissa = Vector(builder, builder.bitcast(mantissa_bits, x.value.type))
    s = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(5)])
    return where(
        x < np.inf, Vector(builder, builder.sitofp(exponent, x.value.type)) * math.log(2) + s * series, x
    )


def tanh(x: Vector) -> Vector:
    """Return g / (g + 2), where g = exp(2x) − 1 comes from six doublings of a Taylor series."""
    u = minimum(maximum(x, -10), 10).to(float64) * (2 / 2**6)
    growth = u * _evaluate_polynomial(u, [1 / math.factorial(k + 1) for k in range(7)])
    for _ in range(6):
        growth = growth * (growth + 2)
    return (growth / (growth + 2)).to(float32)


def arctan2(y: Any, x: Any) -> Vector:
    """Reduce the angle to [−π/8, π/8] by reflections and a rotation, and sum its Taylor series."""
    is_steep = abs(y) > abs(x)
    low = where(is_steep, abs(x), abs(y)).to(float64)
    high = where(is_steep, abs(y), abs(x)).to(float64)
    ratio = where(low == high, 1, low / high)  # both may be infinite
    is_rotated = ratio > math.tan(math.pi / 8)
    t = where(is_rotated, (ratio - 1) / (ratio + 1), ratio)
    angle = t * _evaluate_polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(10)])
    angle = where(is_rotated, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _copysign(where(x < 0, math.pi - angle, angle).to(float32), y)


def _evaluate_polynomial(x: Vector, coefficients: list[Any]) -> Any:
    """The `coefficients` begin with the constant term."""
    return reduce(lambda total, coefficient: _multiply_add(x, total, coefficient), reversed(coefficients))
