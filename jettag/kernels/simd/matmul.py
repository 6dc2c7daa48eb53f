"""Dense matrix multiplication in register tiles, for shapes that are known only at run time.

Matrices are pointers to rows of whole vectors. With `bfloat16`, each 32-bit word of both operands holds two
bfloat16 values that are consecutive along the summed axis, which doubles the throughput.
"""

# mypy: allow-untyped-defs

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jettag.kernels.simd.rows import (
    FASTMATH_FLAGS,
    HAS_BFLOAT16,
    LANES,
    emit_offset,
    emit_shuffle,
    emit_splat,
    jit_function,
    zeros_like,
)
from jettag.kernels.simd.vectors import VECTOR

TILE_ROWS = 6
TILE_VECTORS = 4 if LANES == 16 else 2  # the accumulators and operands then fill the 32 or 16 registers


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_VECTOR = ir.VectorType(_BFloat16(), 2 * LANES)


def _emit_avx512_call(builder, name: str, result, *operands):
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    llvm_name = f"llvm.x86.avx512bf16.{name}.512"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, llvm_name), operands)


def _define_bfloat16_conversion(order: list[int]):
    """Define the conversion of two float32 vectors to one bfloat16 vector, with its elements in `order`."""

    def codegen(context, builder, signature, args):
        if not HAS_BFLOAT16:  # unreachable at run time, but it must compile
            return args[0]
        low, high = (builder.extract_value(operand, 0) for operand in args)
        converted = _emit_avx512_call(builder, "cvtne2ps2bf16", _BFLOAT16_VECTOR, high, low)
        reordered = emit_shuffle(builder, converted, converted, order)
        return cgutils.pack_array(builder, [builder.bitcast(reordered, VECTOR.vector)])

    return intrinsic(lambda typing_context, low, high: (VECTOR(low, high), codegen))


_concatenate_bfloat16 = _define_bfloat16_conversion(list(range(2 * LANES)))
_interleave_bfloat16 = _define_bfloat16_conversion([k + half for k in range(LANES) for half in (0, LANES)])


@jit_function
def pack_bfloat16_columns(out, matrix, vector_count: int) -> None:
    """Round `vector_count` vectors to bfloat16, with two adjacent columns in each word."""
    for k in range(0, vector_count, 2):
        out[k // 2] = _concatenate_bfloat16(matrix[k], matrix[min(k + 1, vector_count - 1)])


@jit_function
def pack_bfloat16_rows(out, matrix, row_count: int, width: int) -> None:
    """Round to bfloat16, with two adjacent rows in each word. `out` may alias `matrix`."""
    for row in range(0, row_count, 2):
        for k in range(width):
            next_row = matrix[(row + 1) * width + k] if row + 1 < row_count else zeros_like(matrix)
            out[row // 2 * width + k] = _interleave_bfloat16(matrix[row * width + k], next_row)


def _emit_columns(builder, args, column, vector_count: int, bfloat16: bool) -> None:
    """Emit `matmul` for the `vector_count` output vectors from `column` on, in tiles of TILE_ROWS rows."""
    out, bias, bias_stride, left, row_stride, depth_stride, right, row_count, depth, width, minimum = args
    integer = row_count.type

    def emit_pointer(matrix, row, stride, vector: int):
        vector_index = builder.add(builder.mul(row, stride), column)
        start = emit_offset(builder, matrix, vector_index, LANES, vector * LANES)
        return builder.bitcast(start, VECTOR.vector.as_pointer())

    def emit_multiply_add(accumulator, u, v):
        if bfloat16:
            u, v = builder.bitcast(u, _BFLOAT16_VECTOR), builder.bitcast(v, _BFLOAT16_VECTOR)
            return _emit_avx512_call(builder, "dpbf16ps", VECTOR.vector, accumulator, u, v)
        return builder.fadd(accumulator, builder.fmul(u, v, flags=FASTMATH_FLAGS), flags=FASTMATH_FLAGS)

    columns = range(vector_count)
    acc = {(r, c): cgutils.alloca_once(builder, VECTOR.vector) for r in range(TILE_ROWS) for c in columns}
    last = builder.sub(row_count, integer(1))
    minimum = emit_splat(builder, VECTOR, minimum)
    with cgutils.for_range_slice(builder, integer(0), row_count, integer(TILE_ROWS)) as (first, _):
        # The last tile repeats its last row, and stores the same values again.
        tile = [builder.add(first, integer(r)) for r in range(TILE_ROWS)]
        tile = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in tile]
        left_rows = [builder.gep(left, [builder.mul(row, row_stride)]) for row in tile]
        for (r, c), pointer in acc.items():
            builder.store(builder.load(emit_pointer(bias, tile[r], bias_stride, c), align=4), pointer)
        with cgutils.for_range(builder, depth) as k:
            right_row = [builder.load(emit_pointer(right, k.index, width, c), align=4) for c in columns]
            for r in range(TILE_ROWS):
                scalar = builder.load(builder.gep(left_rows[r], [builder.mul(k.index, depth_stride)]))
                factor = emit_splat(builder, VECTOR, scalar)
                for c in columns:
                    builder.store(emit_multiply_add(builder.load(acc[r, c]), factor, right_row[c]), acc[r, c])
        for (r, c), pointer in acc.items():
            value = builder.load(pointer)
            value = builder.select(builder.fcmp_ordered(">", minimum, value), minimum, value)
            builder.store(value, emit_pointer(out, tile[r], width, c), align=4)


@intrinsic
def _multiply_columns(typing_context, operands, column, vector_count):
    def codegen(context, builder, signature, args) -> None:
        *values, bfloat16_flag = cgutils.unpack_tuple(builder, args[0])
        for bfloat16 in (False, True) if HAS_BFLOAT16 else (False,):
            for count in range(1, TILE_VECTORS + 1):
                dtype_matches = builder.icmp_unsigned("==", bfloat16_flag, bfloat16_flag.type(bfloat16))
                count_matches = builder.icmp_signed("==", args[2], args[2].type(count))
                with builder.if_then(builder.and_(dtype_matches, count_matches)):
                    _emit_columns(builder, values, args[1], count, bfloat16)

    return types.void(operands, types.intp, types.intp), codegen


@jit_function
def matmul(
    out, bias, bias_stride: int, left, row_stride: int, depth_stride: int, right,
    row_count: int, depth: int, width: int, minimum, bfloat16: bool,
) -> None:  # fmt: skip
    """out[t] = max(minimum, bias[t·bias_stride] + Σₖ left[t·row_stride + k·depth_stride]·right[k]).

    t < `row_count` and k < `depth`. `width` and `bias_stride` count vectors. Strides of `left` count words.
    """
    matrices = out, bias, bias_stride, left, row_stride, depth_stride, right
    operands = *matrices, row_count, depth, width, minimum, bfloat16
    column = 0
    for pass_count in range(-(-width // TILE_VECTORS), 0, -1):
        vector_count = (width - column) // pass_count
        _multiply_columns(operands, column, vector_count)
        column += vector_count
