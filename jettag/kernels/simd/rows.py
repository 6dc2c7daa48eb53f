"""Numba types for rows of SIMD vectors, with their loads, stores and arithmetic.

Numba's auto-vectoriser cannot keep a tile of accumulators in registers, so these operations are emitted as
explicit LLVM vector instructions. They compile for any CPU, and only LANES depends on it. Functions named
`emit_*` run at compile time and build LLVM IR.
"""

# mypy: allow-untyped-defs

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from jettag.runtime.jit import cached_jit

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_BFLOAT16 = {"+avx512f", "+avx512bf16"} <= set(_CPU_FEATURES)
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8

FASTMATH_FLAGS = ("contract", "nsz")
INT32 = ir.IntType(32)

# The kernels never allocate, so reference counting is disabled.
_JIT_OPTIONS: dict = {"fastmath": {*FASTMATH_FLAGS, "arcp"}, "error_model": "numpy", "_nrt": False}
jit_inline = njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)
jit_function = njit(no_cpython_wrapper=True, **_JIT_OPTIONS)
jit_kernel = cached_jit(**_JIT_OPTIONS)  # the only kind that Python can call


class Row(types.Type):
    """A value of `count` SIMD vectors, each of `lanes` elements of `dtype`."""

    def __init__(self, dtype: types.Float, lanes: int, count: int) -> None:
        self.dtype, self.lanes, self.count = dtype, lanes, count
        super().__init__(f"Row({dtype}, {lanes}, {count})")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)


class RowPointer(types.Type):
    """A pointer to consecutive rows. It has no bounds checks, and does not keep its array alive."""

    def __init__(self, row: Row) -> None:
        self.row = row
        super().__init__(f"RowPointer({row})")


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager, row: Row) -> None:
        super().__init__(manager, row, ir.ArrayType(row.vector, row.count))


@register_model(RowPointer)
class _RowPointerModel(models.PrimitiveModel):
    def __init__(self, manager, rows: RowPointer) -> None:
        super().__init__(manager, rows, rows.row.vector.element.as_pointer())


def make_view_codegen(array: types.Array | RowPointer, row: Row) -> Callable:
    """Return the code generator that reinterprets a C-contiguous `array` as a pointer to `row`s."""
    if isinstance(array, RowPointer):
        return lambda context, builder, signature, args: args[0]

    def codegen(context, builder, signature, args):
        return context.make_array(array)(context, builder, args[0]).data

    assert array.layout == "C" and array.dtype == row.dtype
    return codegen


@intrinsic
def as_channel_rows(typing_context, array, row_shape):
    """View float32 `array` as rows of `len(row_shape)` vectors. Tuple lengths are compile-time constants."""
    row = Row(types.float32, LANES, len(row_shape))
    return RowPointer(row)(array, row_shape), make_view_codegen(array, row)


@intrinsic
def as_four_vectors(typing_context, array):
    """View a float64 array of shape (n, 4) as rows."""
    row = Row(types.float64, 4, 1)
    return RowPointer(row)(array), make_view_codegen(array, row)


def emit_offset(builder, pointer, index, stride: int, extra: int = 0):
    """Emit `pointer + index·stride + extra`, in elements."""
    return builder.gep(pointer, [builder.add(builder.mul(index, index.type(stride)), index.type(extra))])


def emit_address(builder, row: Row, pointer, index, vector: int):
    """Emit the address of vector number `vector` in the row `pointer[index]`."""
    start = emit_offset(builder, pointer, index, row.lanes * row.count, vector * row.lanes)
    return builder.bitcast(start, row.vector.as_pointer())


def emit_splat(builder, row: Row, scalar):
    """Emit a vector with `scalar` in every lane."""
    first = builder.insert_element(row.vector(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, row.lanes)(None))


def emit_shuffle(builder, left, right, indices):
    """Emit the vector of the elements `indices` of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(indices))(list(indices)))


def emit_unpack(context, builder, row: Row, value, value_type) -> list[Any]:
    """Emit the `row.count` vectors of `value`, broadcasting a scalar or a single vector."""
    if isinstance(value_type, Row):
        return cgutils.unpack_tuple(builder, value, value_type.count) * (row.count // value_type.count)
    return [emit_splat(builder, row, context.cast(builder, value, value_type, row.dtype))] * row.count


@intrinsic
def _load(typing_context, rows, index):
    def codegen(context, builder, signature, args):
        pointers = [emit_address(builder, rows.row, args[0], args[1], k) for k in range(rows.row.count)]
        return cgutils.pack_array(builder, [builder.load(pointer, align=4) for pointer in pointers])

    return rows.row(rows, types.intp), codegen


@intrinsic
def _store(typing_context, rows, index, value):
    def codegen(context, builder, signature, args) -> None:
        for k, vector in enumerate(emit_unpack(context, builder, rows.row, args[2], value)):
            builder.store(vector, emit_address(builder, rows.row, args[0], args[1], k), align=4)

    return types.void(rows, types.intp, value), codegen


@intrinsic
def slice_rows(typing_context, rows, index):
    """Return `rows[index:]`."""

    def codegen(context, builder, signature, args):
        return emit_offset(builder, args[0], args[1], rows.row.lanes * rows.row.count)

    return rows(rows, types.intp), codegen


@intrinsic
def zeros_like(typing_context, rows):
    """Return a row of zeros, of the type that `rows` points to."""
    return rows.row(rows), lambda context, builder, signature, args: context.get_constant_null(rows.row)


def _define_elementwise(combine: Callable[[Any, Any, Any], Any]):
    """Define an operation on two rows, or on a row and a scalar. A single vector on the right broadcasts."""

    @intrinsic
    def operation(typing_context, left, right):
        row = left if isinstance(left, Row) else right

        def codegen(context, builder, signature, args):
            left_vectors = emit_unpack(context, builder, row, args[0], left)
            right_vectors = emit_unpack(context, builder, row, args[1], right)
            vectors = [combine(builder, u, v) for u, v in zip(left_vectors, right_vectors, strict=True)]
            return cgutils.pack_array(builder, vectors)

        return row(left, right), codegen

    return operation


# The comparisons are ordered so that a NaN in the first operand propagates, as it does in torch.
maximum = _define_elementwise(lambda b, value, low: b.select(b.fcmp_ordered(">", low, value), low, value))
minimum = _define_elementwise(lambda b, value, high: b.select(b.fcmp_ordered("<", high, value), high, value))
# where_positive(x, value) is value where x > 0, and 0 elsewhere.
where_positive = _define_elementwise(
    lambda b, x, value: b.select(b.fcmp_ordered(">", x, x.type(None)), value, value.type(None))
)


def _overload_arithmetic(instruction: str, *operators: Callable) -> None:
    operation = _define_elementwise(lambda b, u, v: getattr(b, instruction)(u, v, flags=FASTMATH_FLAGS))

    def resolve_overload(left, right) -> Callable | None:
        has_row = isinstance(left, Row) or isinstance(right, Row)
        return (lambda left, right: operation(left, right)) if has_row else None

    for python_operator in operators:
        overload(python_operator, strict=False)(resolve_overload)


_overload_arithmetic("fadd", operator.add, operator.iadd)
_overload_arithmetic("fsub", operator.sub, operator.isub)
_overload_arithmetic("fmul", operator.mul, operator.imul)
_overload_arithmetic("fdiv", operator.truediv)


@overload(operator.getitem, strict=False)
def _getitem(rows, index) -> Callable | None:
    return (lambda rows, index: _load(rows, index)) if isinstance(rows, RowPointer) else None


@overload(operator.setitem, strict=False)
def _setitem(rows, index, value) -> Callable | None:
    return (lambda rows, index, value: _store(rows, index, value)) if isinstance(rows, RowPointer) else None


@intrinsic
def reduce_sum(typing_context, row):
    """Return the sum of all elements of `row`."""

    def codegen(context, builder, signature, args):
        vector, *remaining = cgutils.unpack_tuple(builder, args[0], row.count)
        for addend in remaining:
            vector = builder.fadd(vector, addend, flags=FASTMATH_FLAGS)
        while (half := vector.type.count // 2) > 0:
            low, high = (emit_shuffle(builder, vector, vector, range(k, k + half)) for k in (0, half))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, INT32(0))

    return row.dtype(row), codegen


@intrinsic
def extract_lane(typing_context, row, index):
    """Return the element `index` of the first vector of `row`."""

    def codegen(context, builder, signature, args):
        return builder.extract_element(builder.extract_value(args[0], 0), args[1])

    return row.dtype(row, types.intp), codegen
