"""SIMD operations that LLVM cannot derive from scalar loops under strict IEEE arithmetic.

Sums use a fixed number of lanes, whatever the CPU's vector width, so they round identically on every CPU.
Functions of ``values[:count]`` take a 1-D float32 array, and may read up to MASK_WIDTH elements past `count`.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llvmlite import ir

from shortlist.kernels.simd.builder import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Value,
    Vector,
    VectorBuilder,
    vector_intrinsic,
)
from shortlist.kernels.simd.primitives import PRIMITIVE

LANE_COUNT = 16  # Rows of points are zero-padded to a multiple of this.
MASK_WIDTH = 64  # Values per comparison bit mask.
RANK_BLOCK_SIZE = 32  # Values that are ranked per iteration.
DOT_BATCH_SIZE = 4  # Dot products per batched call.
_CACHE_LINE_BYTES = 64

_FLOAT_VECTOR = Vector(F32, LANE_COUNT)
_RANK_VECTOR = Vector(F32, RANK_BLOCK_SIZE)

Integer = TypeVar("Integer", int, np.ndarray)


def round_up(count: Integer, multiple: int) -> Integer:
    """Round `count` up to a multiple of `multiple`."""
    return -(-count // multiple) * multiple


def allocate_aligned(shape: tuple[int, ...], dtype: type | np.dtype) -> np.ndarray:
    """Allocate an uninitialised array that is aligned to a cache line."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def _emit_prefix_mask(builder: VectorBuilder, count: Value, lane_count: int) -> Value:
    limit = builder.splat(builder.trunc(count, I32), lane_count)
    return builder.icmp_signed("<", Vector(I32, lane_count)(list(range(lane_count))), limit)


def _emit_dot_products(builder: VectorBuilder, pointers: list[Value], right: Value) -> list[Value]:
    """Emit the dot product of the array `right` with the float32 row at each of `pointers`."""

    def add_block(block: Value, *totals: Value) -> list[Value]:
        factor, *lefts = (
            builder.load(_FLOAT_VECTOR, row, (block, LANE_COUNT)) for row in (right.data, *pointers)
        )
        return [builder.multiply_add(left, factor, total) for left, total in zip(lefts, totals, strict=True)]

    block_count = builder.ceil_divide(builder.get_length(right), LANE_COUNT)
    totals = builder.emit_loop(block_count, add_block, *[_FLOAT_VECTOR(None)] * len(pointers))
    return [builder.reduce(total, builder.fadd) for total in totals]


@vector_intrinsic("float32")
def compute_dot32(builder: VectorBuilder, left: Value, right: Value) -> Value:
    """Return the dot product of two (padded width,) float32 arrays."""
    return _emit_dot_products(builder, [left.data], right)[0]


@vector_intrinsic("void")
def compute_dot32_batch(
    builder: VectorBuilder, matrix: Value, rows: Value, start: Value, stop: Value, right: Value, out: Value
) -> None:
    """Set ``out[i] = matrix[rows[i]] @ right`` for i in ``range(start, min(start + DOT_BATCH_SIZE, stop))``.

    `matrix` is (n, padded width) float32, `right` is (padded width,) float32, and `rows` is 1-D int32.
    """
    last = builder.sub(stop, I64(1))
    indices = [builder.minimum(builder.add(start, I64(offset)), last) for offset in range(DOT_BATCH_SIZE)]
    row_indices = (builder.zext(builder.load(I32, rows.data, index), I64) for index in indices)
    pointers = [builder.advance(matrix.data, (row, builder.get_length(matrix, 1))) for row in row_indices]
    for index, product in zip(indices, _emit_dot_products(builder, pointers, right), strict=True):
        builder.store(product, out.data, index)


def _emit_sum64(builder: VectorBuilder, left: Value, right: Value, emit_term: Callable[..., Value]) -> Value:
    """Emit Σ emit_term(left[i], right[i]) in float64, for two unpadded 1-D arrays of either float type."""
    sum_type = Vector(F64, LANE_COUNT)
    block_count = builder.udiv(builder.get_length(left), I64(LANE_COUNT))
    remainder = builder.urem(builder.get_length(left), I64(LANE_COUNT))

    def load_block(array: Value, block: Value, mask: Value) -> Value:
        block_type = Vector(array.data.type.pointee, LANE_COUNT)
        address = builder.advance(array.data, (block, LANE_COUNT))
        if mask is None:
            values = builder.load(block_type, address)
        else:
            name = f"llvm.masked.load.v{LANE_COUNT}{block_type.element.intrinsic_name}.p0"
            values = builder.call_intrinsic(name, block_type, address, mask, block_type(None))
        return values if block_type == sum_type else builder.fpext(values, sum_type)

    def add_block(block: Value, total: Value, mask: Value = None) -> list[Value]:
        return [builder.fadd(total, emit_term(load_block(left, block, mask), load_block(right, block, mask)))]

    [total] = builder.emit_loop(block_count, add_block, sum_type(None))
    mask = _emit_prefix_mask(builder, remainder, LANE_COUNT)
    partial_count = builder.minimum(remainder, I64(1))
    [total] = builder.emit_loop(partial_count, lambda _, total: add_block(block_count, total, mask), total)
    return builder.reduce(total, builder.fadd)


@vector_intrinsic("float64")
def compute_dot64(builder: VectorBuilder, left: Value, right: Value) -> Value:
    return _emit_sum64(builder, left, right, builder.fmul)


@vector_intrinsic("float64")
def compute_squared_distance64(builder: VectorBuilder, left: Value, right: Value) -> Value:
    def square_difference(minuend: Value, subtrahend: Value) -> Value:
        difference = builder.fsub(minuend, subtrahend)
        return builder.fmul(difference, difference)

    return _emit_sum64(builder, left, right, square_difference)


@vector_intrinsic("uint64")
def mask_at_least(
    builder: VectorBuilder, values: Value, start: Value, count: Value, threshold: Value
) -> Value:
    """Return a mask of MASK_WIDTH bits: bit i is ``start + i < count and values[start + i] >= threshold``."""
    block = builder.load(Vector(F32, MASK_WIDTH), values.data, start)
    mask = builder.fcmp_ordered(">=", block, builder.splat(threshold, MASK_WIDTH))
    unused_bits = builder.sub(I64(MASK_WIDTH), builder.minimum(builder.sub(count, start), I64(MASK_WIDTH)))
    return builder.and_(builder.bitcast(mask, I64), builder.lshr(I64(-1), unused_bits))


@vector_intrinsic("int64")
def count_at_least(builder: VectorBuilder, values: Value, count: Value, threshold: Value) -> Value:
    """Count the elements of ``values[:count]`` that are ≥ `threshold`."""
    counter_type = Vector(I32, LANE_COUNT)
    block_count = builder.udiv(count, I64(LANE_COUNT))

    def compare_block(block: Value) -> Value:
        loaded = builder.load(_FLOAT_VECTOR, values.data, (block, LANE_COUNT))
        return builder.fcmp_ordered(">=", loaded, builder.splat(threshold, LANE_COUNT))

    def count_block(block: Value, counters: Value) -> list[Value]:
        return [builder.sub(counters, builder.sext(compare_block(block), counter_type))]

    remainder = builder.urem(count, I64(LANE_COUNT))
    last_mask = builder.and_(compare_block(block_count), _emit_prefix_mask(builder, remainder, LANE_COUNT))
    [counters] = builder.emit_loop(block_count, count_block, builder.zext(last_mask, counter_type))
    return builder.zext(builder.reduce(counters, builder.add), I64)


def _emit_masked_load(
    builder: VectorBuilder, values: Value, start: Value, count: Value, fill: float
) -> Value:
    """Emit ``values[start:start + RANK_BLOCK_SIZE]``, with `fill` at the indices from `count` on."""
    mask = _emit_prefix_mask(builder, builder.sub(count, start), RANK_BLOCK_SIZE)
    return builder.select(
        mask, builder.load(_RANK_VECTOR, values.data, start), _RANK_VECTOR([fill] * RANK_BLOCK_SIZE)
    )


def _emit_ranks(builder: VectorBuilder, values: Value, count: Value, block: Value) -> Value:
    """Emit, for each lane of `block`, the number of greater elements in ``values[:count]``."""
    # On AVX-512, LLVM compiles a float counter to one masked addition.
    has_mask_registers = PRIMITIVE.register_bytes == 64
    counter_type = Vector(F32 if has_mask_registers else I32, RANK_BLOCK_SIZE)

    def count_value(index: Value, counters: Value) -> list[Value]:
        value = builder.splat(builder.load(F32, values.data, index), RANK_BLOCK_SIZE)
        is_greater = builder.fcmp_ordered(">", value, block)
        if has_mask_registers:
            return [
                builder.select(
                    is_greater, builder.fadd(counters, counter_type([1] * RANK_BLOCK_SIZE)), counters
                )
            ]
        return [builder.sub(counters, builder.sext(is_greater, counter_type))]

    [ranks] = builder.emit_loop(count, count_value, counter_type(None))
    return builder.fptosi(ranks, Vector(I32, RANK_BLOCK_SIZE)) if has_mask_registers else ranks


@vector_intrinsic("void")
def compute_ranks(builder: VectorBuilder, values: Value, count: Value, ranks: Value) -> None:
    """Set the int32 ``ranks[i]`` to ``sum(values[:count] > values[i])``. O(count²), branch-free."""

    def rank_block(block: Value) -> None:
        loaded = builder.load(_RANK_VECTOR, values.data, (block, RANK_BLOCK_SIZE))
        builder.store(_emit_ranks(builder, values, count, loaded), ranks.data, (block, RANK_BLOCK_SIZE))

    builder.emit_loop(builder.ceil_divide(count, RANK_BLOCK_SIZE), rank_block)


@vector_intrinsic("float32")
def select_kth_largest(builder: VectorBuilder, values: Value, count: Value, k: Value) -> Value:
    """Return the k-th largest of ``values[:count]``, or the minimum if count < k. O(count²), branch-free."""

    def update_minima(block: Value, minima: Value) -> list[Value]:
        loaded = _emit_masked_load(builder, values, builder.mul(block, I64(RANK_BLOCK_SIZE)), count, np.inf)
        ranks = _emit_ranks(builder, values, count, loaded)
        is_top_k = builder.icmp_signed("<", ranks, builder.splat(builder.trunc(k, I32), RANK_BLOCK_SIZE))
        return [builder.select(is_top_k, builder.minimum(loaded, minima), minima)]

    [minima] = builder.emit_loop(
        builder.ceil_divide(count, RANK_BLOCK_SIZE), update_minima, _RANK_VECTOR([np.inf] * RANK_BLOCK_SIZE)
    )
    return builder.reduce(minima, builder.minimum)


@vector_intrinsic("void")
def compute_column_maxima(
    builder: VectorBuilder, values: Value, count: Value, width: Value, out: Value
) -> None:
    """Set ``out[i] = max(values[i:count:width])`` for i below `width`, a multiple of RANK_BLOCK_SIZE below
    `count`.
    """

    def reduce_columns(block: Value) -> None:
        start = builder.mul(block, I64(RANK_BLOCK_SIZE))

        def update_maxima(row: Value, maxima: Value) -> list[Value]:
            return [builder.maximum(maxima, builder.load(_RANK_VECTOR, values.data, start, (row, width)))]

        last_row = builder.udiv(builder.sub(builder.sub(count, start), I64(1)), width)
        last_start = builder.add(start, builder.mul(last_row, width))
        last_values = _emit_masked_load(builder, values, last_start, count, -np.inf)
        builder.store(builder.emit_loop(last_row, update_maxima, last_values)[0], out.data, start)

    builder.emit_loop(builder.ceil_divide(width, RANK_BLOCK_SIZE), reduce_columns)


@vector_intrinsic("UniTuple(float32, 2)")
def find_min_max(builder: VectorBuilder, values: Value, count: Value) -> tuple[Value, Value]:
    """Return the minimum and maximum of ``values[:count]``, for `count` ≥ 1."""
    block_count = builder.udiv(count, I64(LANE_COUNT))
    last_block = builder.select(
        _emit_prefix_mask(builder, builder.urem(count, I64(LANE_COUNT)), LANE_COUNT),
        builder.load(_FLOAT_VECTOR, values.data, (block_count, LANE_COUNT)),
        builder.splat(builder.load(F32, values.data), LANE_COUNT),
    )

    def update_extrema(block: Value, minima: Value, maxima: Value) -> list[Value]:
        loaded = builder.load(_FLOAT_VECTOR, values.data, (block, LANE_COUNT))
        return [builder.minimum(minima, loaded), builder.maximum(maxima, loaded)]

    minima, maxima = builder.emit_loop(block_count, update_extrema, last_block, last_block)
    return builder.reduce(minima, builder.minimum), builder.reduce(maxima, builder.maximum)


@vector_intrinsic("UniTuple(float32, 3)")
def compute_magnitudes(builder: VectorBuilder, row: Value, start: Value, stop: Value) -> tuple[Value, ...]:
    """Return the magnitudes that limit the int8 scale of ``row[start:stop]``, a multiple of LANE_COUNT long.

    They are the maximum |value|, the maximum |a| + |b| of an adjacent pair, and the larger of the sums of
    squares of the even pairs and of the odd pairs.
    """

    def add_block(block: Value, maxima: Value, pair_maxima: Value, squares: Value) -> list[Value]:
        values = builder.load(_FLOAT_VECTOR, row.data, start, (block, LANE_COUNT))
        magnitudes = builder.apply_unary("fabs", values)
        pair_sums = builder.fadd(
            magnitudes, builder.shuffle(magnitudes, [lane ^ 1 for lane in range(LANE_COUNT)])
        )
        return [
            builder.maximum(maxima, magnitudes),
            builder.maximum(pair_maxima, pair_sums),
            builder.multiply_add(values, values, squares),
        ]

    block_count = builder.ceil_divide(builder.sub(stop, start), LANE_COUNT)
    *maxima, squares = builder.emit_loop(block_count, add_block, *[_FLOAT_VECTOR(None)] * 3)
    lane_groups = ([lane for lane in range(LANE_COUNT) if lane // 2 % 2 == parity] for parity in (0, 1))
    square_sums = [builder.reduce(builder.shuffle(squares, lanes), builder.fadd) for lanes in lane_groups]
    return *(builder.reduce(vector, builder.maximum) for vector in maxima), builder.maximum(*square_sums)


@vector_intrinsic("int64")
def find_lowest_bit(builder: VectorBuilder, mask: Value) -> Value:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""
    return builder.cttz(mask, ir.IntType(1)(1))


@vector_intrinsic("void")
def prefetch_row(builder: VectorBuilder, array: Value, row: Value, max_lines: Value) -> None:
    """Prefetch up to `max_lines` cache lines of ``array[row]``."""
    row_bytes = builder.extract_value(array.strides, 0)
    start = builder.advance(builder.bitcast(array.data, I8.as_pointer()), (row, row_bytes))

    def prefetch_line(line: Value) -> None:
        address = builder.advance(start, (line, _CACHE_LINE_BYTES))
        builder.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    line_count = builder.ceil_divide(builder.add(row_bytes, I64(_CACHE_LINE_BYTES - 1)), _CACHE_LINE_BYTES)
    builder.emit_loop(builder.minimum(max_lines, line_count), prefetch_line)
