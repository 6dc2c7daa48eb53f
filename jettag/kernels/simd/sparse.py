"""Matrix multiplication in register tiles, skipping the zeros that a ReLU leaves in the left operand."""

# mypy: allow-untyped-defs

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jettag.kernels.simd.rows import (
    FASTMATH_FLAGS,
    INT32,
    LANES,
    Row,
    emit_address,
    emit_offset,
    emit_splat,
    emit_unpack,
)

ACCUMULATOR_COUNT = 24 if LANES == 16 else 12  # with the operands, they fill the 32 or 16 registers
INT64 = ir.IntType(64)
INT_VECTOR = ir.VectorType(INT32, LANES)


def _get_tile_height(row: Row) -> int:
    """Shorter tiles skip more zeros, but too few accumulators cannot hide the latency of an addition."""
    return 2 if row.count % (ACCUMULATOR_COUNT // 2) == 0 else 4


def _emit_load_bits(builder, row: Row, matrix, index, vector: int):
    pointer = emit_address(builder, row, matrix, index, vector)
    return builder.bitcast(builder.load(pointer, align=4), INT_VECTOR)


@contextmanager
def _loop_over_set_bits(builder, word) -> Iterator[Any]:
    """Emit a loop that yields the index of each set bit of `word`."""
    remaining = cgutils.alloca_once_value(builder, word)
    condition, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition)
    builder.position_at_end(condition)
    mask = builder.load(remaining)
    builder.cbranch(builder.icmp_unsigned("!=", mask, INT64(0)), body, end)
    builder.position_at_end(body)
    builder.store(builder.and_(mask, builder.sub(mask, INT64(1))), remaining)
    yield builder.cttz(mask, cgutils.true_bit)
    builder.branch(condition)
    builder.position_at_end(end)


@contextmanager
def _loop_over_nonzero_columns(builder, row: Row, tile) -> Iterator[Any]:
    """Emit a loop that yields each column in which any row of `tile` is nonzero."""
    word_count = -(-row.count * LANES // 64)
    masks = cgutils.alloca_once(builder, INT64, size=word_count)
    mask_words = [INT64(0)] * word_count
    for k in range(row.count):
        bits = [_emit_load_bits(builder, row, tile, INT64(r), k) for r in range(_get_tile_height(row))]
        merged = reduce(builder.or_, bits)
        mask = builder.bitcast(builder.icmp_unsigned("!=", merged, INT_VECTOR(None)), ir.IntType(LANES))
        word_index, shift = divmod(k * LANES, 64)
        shifted = builder.shl(builder.zext(mask, INT64), INT64(shift))
        mask_words[word_index] = builder.or_(mask_words[word_index], shifted)
    for word_index, mask in enumerate(mask_words):
        builder.store(mask, builder.gep(masks, [INT64(word_index)]))
    with (
        cgutils.for_range(builder, INT64(word_count)) as loop,
        _loop_over_set_bits(builder, builder.load(builder.gep(masks, [loop.index]))) as bit,
    ):
        yield builder.add(builder.mul(loop.index, INT64(64)), bit)


def _emit_nonzero_row_masks(builder, row: Row, matrix, count) -> Callable[[Any], Any]:
    """Return a function from a tile's first column to a bit mask of the rows in which it is nonzero."""
    zero = INT_VECTOR(None)
    halves = cgutils.alloca_once(builder, INT_VECTOR, size=2 * row.count)
    for half in range(2):
        masks = [cgutils.alloca_once_value(builder, zero) for _ in range(row.count)]
        bit = cgutils.alloca_once_value(builder, INT_VECTOR([1] * LANES))
        limit = INT64(32 * half + 32)
        end = builder.select(builder.icmp_signed("<", count, limit), count, limit)
        with cgutils.for_range_slice(builder, INT64(32 * half), end, INT64(1)) as (t, _):
            for k, mask in enumerate(masks):
                is_nonzero = builder.icmp_unsigned("!=", _emit_load_bits(builder, row, matrix, t, k), zero)
                updated = builder.or_(builder.load(mask), builder.select(is_nonzero, builder.load(bit), zero))
                builder.store(updated, mask)
            builder.store(builder.shl(builder.load(bit), INT_VECTOR([1] * LANES)), bit)
        for k, mask in enumerate(masks):
            builder.store(builder.load(mask), builder.gep(halves, [INT64(half * row.count + k)]))
    words = builder.bitcast(halves, INT32.as_pointer())

    def emit_tile_mask(column):
        def emit_union(first: int):
            offsets = range(first, first + _get_tile_height(row))
            masks = [builder.load(emit_offset(builder, words, column, 1, offset)) for offset in offsets]
            return builder.zext(reduce(builder.or_, masks), INT64)

        return builder.or_(emit_union(0), builder.shl(emit_union(row.count * LANES), INT64(32)))

    return emit_tile_mask


def _emit_tile_product(
    builder, row: Row, left, strides: tuple[int, int], right, start, loop: Callable
) -> Iterator[tuple[int, int, Any]]:
    """Yield (r, c, vector) of start + Σₖ left[k·strides[0] + r·strides[1]]·right[k], with k from `loop`."""
    rows = range(_get_tile_height(row))
    for first in range(0, row.count, ACCUMULATOR_COUNT // len(rows)):
        columns = range(first, min(first + ACCUMULATOR_COUNT // len(rows), row.count))
        # The shorter side of the tile stays in registers while the longer is loaded one vector at a time.
        positions = [(r, c) for r in rows for c in columns]
        positions.sort(key=lambda position: position[len(rows) < len(columns)])
        accumulators = {(r, c): cgutils.alloca_once_value(builder, start[c]) for r, c in positions}
        with loop() as k:
            factors, weights = {}, {}
            for (r, c), accumulator in accumulators.items():
                if r not in factors:
                    scalar = builder.load(emit_offset(builder, left, k, strides[0], r * strides[1]))
                    factors[r] = emit_splat(builder, row, scalar)
                if c not in weights:
                    weights[c] = builder.load(emit_address(builder, row, right, k, c), align=4)
                product = builder.fmul(factors[r], weights[c], flags=FASTMATH_FLAGS)
                updated = builder.fadd(builder.load(accumulator), product, flags=FASTMATH_FLAGS)
                builder.store(updated, accumulator)
        yield from [(r, c, builder.load(accumulator)) for (r, c), accumulator in accumulators.items()]


@intrinsic
def sparse_matmul(typing_context, out, left, right, bias, count):
    """out[t] = bias + Σₖ left[t][k]·right[k], for t < count rounded up to whole tiles."""
    row = out.row
    width = row.lanes * row.count

    def codegen(context, builder, signature, args) -> None:
        out, left, right, _, count = args
        start = emit_unpack(context, builder, row, args[3], bias)
        with cgutils.for_range_slice(builder, INT64(0), count, INT64(_get_tile_height(row))) as (t, _):
            target, tile = (emit_offset(builder, pointer, t, width) for pointer in (out, left))
            loop = partial(_loop_over_nonzero_columns, builder, row, tile)
            for r, c, value in _emit_tile_product(builder, row, tile, (1, width), right, start, loop):
                builder.store(value, emit_address(builder, row, target, INT64(r), c), align=4)

    return types.void(out, left, right, bias, types.intp), codegen


@intrinsic
def add_outer_products(typing_context, out, left, right, count):
    """out[k] += Σₜ left[t][k]·right[t], for t < count ≤ 64 and every k."""
    row = out.row
    width = row.lanes * row.count

    def codegen(context, builder, signature, args) -> None:
        out, left, right, count = args
        zero = [row.vector(None)] * row.count
        emit_tile_mask = _emit_nonzero_row_masks(builder, row, left, count)
        with cgutils.for_range_slice(builder, INT64(0), INT64(width), INT64(_get_tile_height(row))) as (k, _):
            target, tile = emit_offset(builder, out, k, width), emit_offset(builder, left, k, 1)
            loop = partial(_loop_over_set_bits, builder, emit_tile_mask(k))
            for r, c, value in _emit_tile_product(builder, row, tile, (width, 1), right, zero, loop):
                pointer = emit_address(builder, row, target, INT64(r), c)
                builder.store(builder.fadd(builder.load(pointer, align=4), value), pointer, align=4)

    return types.void(out, left, right, types.intp), codegen
