"""SIMD operations with one particle per lane: transposes between layouts, dot products, exp and log."""

# mypy: allow-untyped-defs

import math
from functools import partial, reduce
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jettag.kernels.layout import HEAD_DIM
from jettag.kernels.simd.rows import (
    FASTMATH_FLAGS,
    INT32,
    LANES,
    Row,
    RowPointer,
    emit_offset,
    emit_shuffle,
    emit_splat,
    jit_inline,
    make_view_codegen,
    maximum,
    slice_rows,
)

VECTOR = Row(types.float32, LANES, 1)  # a scalar per lane
LANE_VECTOR = Row(types.float32, LANES, HEAD_DIM)  # HEAD_DIM components per lane
COMPONENT_VECTOR = Row(types.float32, HEAD_DIM, 1)  # the HEAD_DIM components of one particle

# Adding this rounds x to an integer n, and leaves n + 127, the biased exponent of 2ⁿ, in the lowest bits.
_ROUNDING_BIAS = np.float32(1.5 * 2**23 + 127)
_INT_VECTOR = ir.VectorType(INT32, LANES)
_LN2 = math.log(2)


def _define_view(row: Row):
    return intrinsic(lambda typing_context, array: (RowPointer(row)(array), make_view_codegen(array, row)))


as_vectors, as_lane_vectors, as_component_vectors = map(_define_view, (VECTOR, LANE_VECTOR, COMPONENT_VECTOR))


def _emit_transpose(builder, vectors: list[Any], count: int) -> list[Any]:
    """Concatenate `vectors`, and distribute their elements round-robin over `count` vectors."""
    while len(vectors) > 1:
        indices = range(2 * vectors[0].type.count)
        vectors = [emit_shuffle(builder, u, v, indices) for u, v in batched(vectors, 2, strict=True)]
    (vector,) = vectors
    return [emit_shuffle(builder, vector, vector, range(k, HEAD_DIM * LANES, count)) for k in range(count)]


def _emit_pointers(builder, rows, first, stride, count) -> list[Any]:
    last = builder.sub(count, count.type(1))
    lanes = list(map(count.type, range(LANES)))
    lanes = [builder.select(builder.icmp_signed("<", lane, last), lane, last) for lane in lanes]
    starts = [emit_offset(builder, rows, builder.add(first, builder.mul(k, stride)), HEAD_DIM) for k in lanes]
    return [builder.bitcast(start, COMPONENT_VECTOR.vector.as_pointer()) for start in starts]


@intrinsic
def gather_lanes(typing_context, rows, first, stride, count):
    """Load a LANE_VECTOR whose lane k is `rows[first + k·stride]`. Lanes from `count` on repeat the last."""

    def codegen(context, builder, signature, args):
        particles = [builder.load(address, align=4) for address in _emit_pointers(builder, *args)]
        return cgutils.pack_array(builder, _emit_transpose(builder, particles, HEAD_DIM))

    return LANE_VECTOR(rows, types.intp, types.intp, types.intp), codegen


@intrinsic
def scatter_lanes(typing_context, rows, first, stride, count, value):
    """Store lane k of `value` in `rows[first + k·stride]`, for k < `count`."""

    def codegen(context, builder, signature, args) -> None:
        particles = _emit_transpose(builder, cgutils.unpack_tuple(builder, args[4], HEAD_DIM), LANES)
        pointers = _emit_pointers(builder, *args[:4])
        # The surplus lanes point to the last row, so they are stored first.
        for particle, address in zip(particles[::-1], pointers[::-1], strict=True):
            builder.store(particle, address, align=4)

    return types.void(rows, types.intp, types.intp, types.intp, value), codegen


@intrinsic
def _transpose_square(typing_context, out, out_stride, matrix, stride):
    def codegen(context, builder, signature, args) -> None:
        def emit_row_pointers(first, stride) -> list[Any]:
            starts = (emit_offset(builder, first, stride, k * LANES) for k in range(LANES))
            return [builder.bitcast(start, VECTOR.vector.as_pointer()) for start in starts]

        vectors = [builder.load(row, align=4) for row in emit_row_pointers(*args[2:])]
        half = LANES // 2
        low = [k + side for k in range(half) for side in (0, LANES)]  # interleaves the low halves
        high = [k + half for k in low]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [emit_shuffle(builder, u, v, indices) for u, v in pairs for indices in (low, high)]
        for vector, row in zip(vectors, emit_row_pointers(*args[:2]), strict=True):
            builder.store(vector, row, align=4)

    return types.void(out, types.intp, matrix, types.intp), codegen


@jit_inline
def transpose(out, matrix, height: int, width: int) -> None:
    """Transpose `matrix` (height·LANES, width·LANES) into `out`."""
    for row in range(height):
        for column in range(width):
            target = slice_rows(out, column * LANES * height + row)
            source = slice_rows(matrix, row * LANES * width + column)
            _transpose_square(target, height, source, width)


@intrinsic
def broadcast_lanes(typing_context, rows, index):
    """Return a LANE_VECTOR with `rows[index]` in every lane."""

    def codegen(context, builder, signature, args):
        scalars = [builder.load(emit_offset(builder, args[0], args[1], HEAD_DIM, k)) for k in range(HEAD_DIM)]
        return cgutils.pack_array(builder, [emit_splat(builder, LANE_VECTOR, scalar) for scalar in scalars])

    return LANE_VECTOR(rows, types.intp), codegen


@intrinsic
def dot(typing_context, left, right):
    """Return the dot product of two LANE_VECTORs in each lane."""

    def codegen(context, builder, signature, args):
        operands = (cgutils.unpack_tuple(builder, value, HEAD_DIM) for value in args)
        terms = [builder.fmul(u, v, flags=FASTMATH_FLAGS) for u, v in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, [reduce(partial(builder.fadd, flags=FASTMATH_FLAGS), terms)])

    return VECTOR(left, right), codegen


def _define_bitwise(transform):
    def codegen(context, builder, signature, args):
        bits = builder.bitcast(builder.extract_value(args[0], 0), _INT_VECTOR)
        return cgutils.pack_array(builder, [transform(builder, bits)])

    return intrinsic(lambda typing_context, vector: (VECTOR(vector), codegen))


_MANTISSA_BITS = _INT_VECTOR([23] * LANES)
_SQRT_HALF = _INT_VECTOR([0x3F3504F3] * LANES)
# 2ⁿ, from n + _ROUNDING_BIAS.
_exp2_from_bits = _define_bitwise(lambda b, bits: b.bitcast(b.shl(bits, _MANTISSA_BITS), VECTOR.vector))
# The power of two that leaves a mantissa in [√½, √2).
_extract_exponent = _define_bitwise(
    lambda b, bits: b.sitofp(b.ashr(b.sub(bits, _SQRT_HALF), _MANTISSA_BITS), VECTOR.vector)
)


@jit_inline
def exp(x):
    """Compute exp(max(x, −30)) for x ≤ 0. Smaller results would make products subnormal, which is slow."""
    x = maximum(x, -30.0)
    rounded = x * (1 / _LN2) + _ROUNDING_BIAS
    r = x - (rounded - _ROUNDING_BIAS) * _LN2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _exp2_from_bits(rounded)


@jit_inline
def log(x):
    """Compute ln x = e·ln 2 + 2·artanh((m − 1) / (m + 1)), for x = m·2ᵉ > 0."""
    exponent = _extract_exponent(x)
    mantissa = x * _exp2_from_bits(_ROUNDING_BIAS - exponent)
    s = (mantissa - 1) / (mantissa + 1)
    q = s * s
    return exponent * _LN2 + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7))))
