"""The 1-bit loop that estimates the scores of a group of users against a block of items.

Each word of an item (four dimensions) is one byte, whose low bits are the four signs. A user has a table of
16 int8 entries for each word: its product with every pattern of signs. One byte shuffle then looks up a
register of items, which covers four times as many coordinates as a byte multiplication.

Each chunk of CHUNK_WORDS is accumulated in 8 bits. The tables are scaled so that no sum overflows.
"""

from typing import Any

from shortlist.kernels.simd.builder import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    Vector,
    VectorBuilder,
    vector_intrinsic,
)
from shortlist.kernels.simd.operations import LANE_COUNT
from shortlist.kernels.simd.primitives import PRIMITIVE, Primitive
from shortlist.kernels.simd.scoring import CHUNK_DIMENSIONS, CHUNK_WORDS, TILE_SIZE

SIGN_BLOCK_SIZE = 64  # Items per block.
TABLE_SIZE = 16
_MAX_CHUNK_SUM = 127 - CHUNK_WORDS / 2  # Rounding adds up to a half for each word.


@vector_intrinsic("void")
def encode_tile(
    builder: VectorBuilder,
    tile: Value,  # (words + 1, TILE_SIZE · 4) uint8: int8 residuals, in units of `step`
    step: Value,
    inverse_spreads: Value,  # (padded width,) float32, as is `axis`
    axis: Value,
    signs: Value,  # Output: (words, SIGN_BLOCK_SIZE) uint8, from column `first_lane`
    factors: Value,  # Output: see `mask_estimates`
    first_lane: Value,
) -> None:
    int_type = Vector(I32, TILE_SIZE)
    float_type = Vector(F32, TILE_SIZE)

    def add_word(word: Value, squares: Value, magnitudes: Value, products: Value) -> list[Value]:
        words = builder.load(int_type, tile.data, (word, 4 * TILE_SIZE))
        patterns = int_type(None)
        for position in range(4):
            biased = builder.and_(builder.lshr(words, int_type(8 * position)), int_type(0xFF))
            patterns = builder.or_(
                patterns, builder.shl(builder.lshr(biased, int_type(7)), int_type(position))
            )
            values = builder.sitofp(builder.sub(biased, int_type(128)), float_type)
            scale, weight = (
                builder.splat(builder.load(F32, array.data, (word, 4), position), TILE_SIZE)
                for array in (inverse_spreads, axis)
            )
            scaled = builder.apply_unary("fabs", builder.fmul(values, scale))
            squares = builder.multiply_add(scaled, scaled, squares)
            magnitudes = builder.fadd(magnitudes, scaled)
            products = builder.multiply_add(values, weight, products)
        builder.store(
            builder.trunc(patterns, Vector(I8, TILE_SIZE)), signs.data, (word, SIGN_BLOCK_SIZE), first_lane
        )
        return [squares, magnitudes, products]

    squares, magnitudes, products = builder.emit_loop(
        builder.get_length(signs), add_word, *[float_type(None)] * 3
    )
    scales = builder.fdiv(squares, builder.maximum(magnitudes, float_type(1e-9)))
    for row, values in enumerate((scales, products)):
        builder.store(
            builder.fmul(values, builder.splat(step, TILE_SIZE)),
            factors.data,
            row * SIGN_BLOCK_SIZE,
            first_lane,
        )


@vector_intrinsic("float32")
def write_tables(builder: VectorBuilder, point: Value, tables: Value) -> Value:
    """Fill the (words · TABLE_SIZE,) int8 `tables` for a float32 `point` times a scale. Return the scale."""
    block_type = Vector(F32, LANE_COUNT)
    table_type = Vector(F32, TABLE_SIZE)
    width = builder.get_length(point)

    def update_maximum(chunk: Value, maximum: Value) -> list[Value]:
        start = builder.mul(chunk, I64(CHUNK_DIMENSIONS))

        def add_block(block: Value, totals: Value) -> list[Value]:
            values = builder.load(block_type, point.data, start, (block, LANE_COUNT))
            return [builder.fadd(totals, builder.apply_unary("fabs", values))]

        count = builder.ceil_divide(
            builder.minimum(builder.sub(width, start), I64(CHUNK_DIMENSIONS)), LANE_COUNT
        )
        [totals] = builder.emit_loop(count, add_block, block_type(None))
        return [builder.maximum(maximum, builder.reduce(totals, builder.fadd))]

    [max_sum] = builder.emit_loop(builder.ceil_divide(width, CHUNK_DIMENSIONS), update_maximum, F32(1e-18))
    scale = builder.fdiv(F32(_MAX_CHUNK_SUM), max_sum)

    def write_table(word: Value) -> None:
        entries = table_type(None)
        for position in range(4):
            value = builder.fmul(builder.load(F32, point.data, (word, 4), position), scale)
            signs = table_type([2.0 * (pattern >> position & 1) - 1 for pattern in range(TABLE_SIZE)])
            entries = builder.multiply_add(builder.splat(value, TABLE_SIZE), signs, entries)
        rounded = builder.fptosi(builder.apply_unary("rint", entries), Vector(I8, TABLE_SIZE))
        builder.store(rounded, tables.data, (word, TABLE_SIZE))

    builder.emit_loop(builder.ceil_divide(builder.get_length(tables), TABLE_SIZE), write_table)
    return scale


def emit_sign_sums(
    builder: VectorBuilder,
    primitive: Primitive,
    block: Value,
    word_count: Value,
    tables: list[Value],
    out: Value,
) -> None:
    """Emit the loop that writes a row of SIGN_BLOCK_SIZE sums for each user's `tables` to the int16 `out`."""
    lane_count = primitive.register_bytes
    offsets = range(0, SIGN_BLOCK_SIZE, lane_count)
    out_offsets = range(0, len(tables) * SIGN_BLOCK_SIZE, lane_count)
    byte_type = Vector(I8, lane_count)
    total_type = Vector(I16, lane_count)

    def load_table(pointer: Value, word: Value) -> Value:
        table = builder.load(Vector(I8, TABLE_SIZE), pointer, (word, TABLE_SIZE))
        return builder.shuffle(table, [lane % TABLE_SIZE for lane in range(lane_count)])

    def add_chunk(chunk: Value) -> None:
        start = builder.mul(chunk, I64(CHUNK_WORDS))

        def add_word(offset: Value, *sums: Value) -> list[Value]:
            word = builder.add(start, offset)
            signs = [builder.load(byte_type, block, (word, SIGN_BLOCK_SIZE), lane) for lane in offsets]
            user_tables = (load_table(pointer, word) for pointer in tables)
            entries = (primitive.look_up(builder, table, row) for table in user_tables for row in signs)
            return list(map(builder.add, sums, entries))

        count = builder.minimum(builder.sub(word_count, start), I64(CHUNK_WORDS))
        chunk_sums = builder.emit_loop(count, add_word, *[byte_type(None)] * len(out_offsets))
        for offset, sums in zip(out_offsets, chunk_sums, strict=True):
            totals = builder.add(builder.load(total_type, out, offset), builder.sext(sums, total_type))
            builder.store(totals, out, offset)

    for offset in out_offsets:
        builder.store(total_type(None), out, offset)
    builder.emit_loop(builder.ceil_divide(word_count, CHUNK_WORDS), add_chunk)


def create_group_screener(primitive: Primitive) -> Any:
    """Create the intrinsic that screens `primitive.user_count` users at a time."""

    @vector_intrinsic("void")
    def sum_signs(
        builder: VectorBuilder,
        signs: Value,  # (blocks, words, SIGN_BLOCK_SIZE) uint8
        block: Value,
        tables: Value,  # (users, words · TABLE_SIZE) int8
        user_indices: Value,  # (≥ user_count,) int64: rows of `tables`
        sums: Value,  # Output: (≥ user_count, SIGN_BLOCK_SIZE) int16
    ) -> None:
        word_count = builder.get_length(signs, 1)
        rows = (builder.load(I64, user_indices.data, slot) for slot in range(primitive.user_count))
        pointers = [builder.advance(tables.data, (row, builder.get_length(tables, 1))) for row in rows]
        start = builder.advance(signs.data, (builder.mul(block, word_count), SIGN_BLOCK_SIZE))
        emit_sign_sums(builder, primitive, start, word_count, pointers, sums.data)

    return sum_signs


@vector_intrinsic("uint64")
def mask_estimates(
    builder: VectorBuilder,
    sums: Value,  # (SIGN_BLOCK_SIZE,) int16
    factors: Value,  # (2, SIGN_BLOCK_SIZE) float32: each item's scale and offset
    margin: Value,
    offset_weight: Value,
    minimum: Value,
) -> Value:
    """Return a bit for each item: whether ``scale · (sum + margin) + offset_weight · offset ≥ minimum``."""
    float_type = Vector(F32, SIGN_BLOCK_SIZE)
    scales, offsets = (builder.load(float_type, factors.data, row * SIGN_BLOCK_SIZE) for row in range(2))
    margins, weights, minima = (builder.splat(x, SIGN_BLOCK_SIZE) for x in (margin, offset_weight, minimum))
    values = builder.sitofp(builder.load(Vector(I16, SIGN_BLOCK_SIZE), sums.data), float_type)
    bounds = builder.multiply_add(scales, builder.fadd(values, margins), builder.fmul(weights, offsets))
    # An infinite margin times a zero scale is NaN, and the item must then pass.
    return builder.bitcast(builder.fcmp_unordered(">=", bounds, minima), I64)


SCREEN_GROUP_SIZE = PRIMITIVE.user_count
sum_user_group_signs = create_group_screener(PRIMITIVE)
