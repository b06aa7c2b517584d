"""Scalar quantisation of points to int8, in the layouts that `scoring` reads.

A point's step is the value of one int8 unit. It is the smallest at which no sum can overflow:

* ``255 · (|a| + |b|) ≤ 32767`` for each adjacent pair of a user's bytes, so `pmaddubsw` never saturates;
* ``|user| · |item| ≤ 32767`` over the even pairs of a chunk, and over its odd pairs, so by Cauchy–Schwarz
  each final 16-bit sum fits. Rounding 64 values adds at most 4 to a norm: (123 + 4) · (254 + 4) = 32766;
* for Winograd's identity, the sum of a user byte and an item byte fits a byte: 50 + 77 = 127.

Throughout, `points` is (n, padded width) float32, `steps` and `errors` are (n,) float32, `words` is a
(padded width / 4,) int32 scratch row, and `tiles` has the tile layout of docs/architecture.md.
"""

from functools import reduce

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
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
from shortlist.kernels.simd.operations import (
    LANE_COUNT,
    allocate_aligned,
    compute_dot32,
    compute_magnitudes,
    round_up,
)
from shortlist.kernels.simd.scoring import (
    CHUNK_DIMENSIONS,
    CHUNK_WORDS,
    INITIAL_CHUNK_SUMS,
    INITIAL_SUM,
    INITIAL_WINOGRAD_SUM,
    TILE_SIZE,
    WINOGRAD_FLAG,
)

_MAX_USER_NORM = 122.9
_MAX_ITEM_NORM = 253.9
_MAX_MAGNITUDE = 126.9
_MAX_WINOGRAD_USER_BYTE = 50
_MAX_WINOGRAD_ITEM_BYTE = 77
# Beyond these two limits, the larger quantisation error costs more than Winograd's identity saves.
_MIN_WINOGRAD_WORDS = 32
_MAX_WINOGRAD_STEP_RATIO = 1.75
_MIN_STEP = 1e-18  # Below this, float32 squares underflow and norms would be underestimated.


@inner
def count_triples(word_count: int) -> int:
    """Count the groups of three words to which Winograd's identity may be applied."""
    return word_count // 3 if word_count >= _MIN_WINOGRAD_WORDS else 0


@inner
def compute_min_step(point: np.ndarray, for_users: bool, winograd: bool) -> float:
    step = _MIN_STEP
    row_maximum = 0.0
    for start in range(0, len(point), CHUNK_DIMENSIONS):
        stop = min(start + CHUNK_DIMENSIONS, len(point))
        maximum, pair_maximum, square_sum = compute_magnitudes(point, start, stop)
        step = max(step, (pair_maximum if for_users else maximum) * (1 / _MAX_MAGNITUDE))
        step = max(step, np.sqrt(square_sum) * (1 / _MAX_USER_NORM if for_users else 1 / _MAX_ITEM_NORM))
        row_maximum = max(row_maximum, maximum)
    winograd_step = row_maximum * (1 / _MAX_WINOGRAD_USER_BYTE if for_users else 1 / _MAX_WINOGRAD_ITEM_BYTE)
    if winograd and not (for_users and winograd_step > _MAX_WINOGRAD_STEP_RATIO * step):
        step = max(step, winograd_step)
    return step


@kernel
def _compute_steps(points: np.ndarray, for_users: bool, winograd: bool, steps: np.ndarray) -> None:
    for row in range(len(points)):
        steps[row] = compute_min_step(points[row], for_users, winograd)


@vector_intrinsic("float32")
def round_point(builder: VectorBuilder, point: Value, step: Value, words: Value) -> Value:
    """Write ``point / step``, rounded, to the bytes of `words`. Return the norm of the rounding error."""
    float_type = Vector(F32, LANE_COUNT)
    steps = builder.splat(step, LANE_COUNT)
    inverse_steps = builder.splat(builder.fdiv(F32(1), step), LANE_COUNT)

    def round_block(block: Value, squares: Value) -> list[Value]:
        values = builder.load(float_type, point.data, (block, LANE_COUNT))
        units = builder.apply_unary("rint", builder.fmul(values, inverse_steps))
        builder.store(builder.fptosi(units, Vector(I8, LANE_COUNT)), words.data, (block, LANE_COUNT // 4))
        errors = builder.fsub(values, builder.fmul(units, steps))
        return [builder.multiply_add(errors, errors, squares)]

    block_count = builder.ceil_divide(builder.get_length(point), LANE_COUNT)
    [squares] = builder.emit_loop(block_count, round_block, float_type(None))
    return builder.apply_unary("sqrt", builder.reduce(squares, builder.fadd))


@vector_intrinsic("UniTuple(int64, 3)")
def _sum_winograd_terms(builder: VectorBuilder, words: Value, triple_count: Value) -> tuple[Value, ...]:
    """Return Σ a·b, Σ b and the maximum magnitude, over the triples (a, b, c) of a row of `words`."""
    sum_type = Vector(I32, 4)

    def add_triple(triple: Value, products: Value, seconds: Value, maxima: Value) -> list[Value]:
        a, b, c = (
            builder.sext(builder.load(Vector(I8, 4), words.data, (triple, 3), index), sum_type)
            for index in range(3)
        )
        magnitudes = (builder.maximum(word, builder.neg(word)) for word in (a, b, c))
        maxima = reduce(builder.maximum, magnitudes, maxima)
        return [builder.add(products, builder.mul(a, b)), builder.add(seconds, b), maxima]

    totals = builder.emit_loop(triple_count, add_triple, *[sum_type(None)] * 3)
    operations = (builder.add, builder.add, builder.maximum)
    return tuple(builder.sext(builder.reduce(*pair), I64) for pair in zip(totals, operations, strict=True))


@vector_intrinsic("UniTuple(int64, 2)")
def _sum_byte_pairs(builder: VectorBuilder, words: Value) -> tuple[Value, ...]:
    """Return the sums of the first two and of the last two bytes of `words`, a multiple of 4 words."""
    sum_type = Vector(I16, 16)

    def add_block(block: Value, totals: Value) -> list[Value]:
        return [
            builder.add(totals, builder.sext(builder.load(Vector(I8, 16), words.data, (block, 4)), sum_type))
        ]

    [totals] = builder.emit_loop(builder.ceil_divide(builder.get_length(words), 4), add_block, sum_type(None))
    lane_groups = ([lane for lane in range(16) if lane // 2 % 2 == parity] for parity in (0, 1))
    return tuple(
        builder.sext(builder.reduce(builder.shuffle(totals, lanes), builder.add), I64)
        for lanes in lane_groups
    )


@kernel
def _quantise_users(
    points: np.ndarray,
    steps: np.ndarray,
    word_count: int,
    words: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Fill `errors` and the (n, word_count + trailer) int32 `codes`."""
    triple_count = count_triples(word_count)
    for row in range(len(points)):
        errors[row] = round_point(points[row], steps[row], words)
        code = codes[row]
        for index in range(word_count):
            code[index] = words[index]
        byte_sum = 0
        for chunk in range((word_count + CHUNK_WORDS - 1) // CHUNK_WORDS):
            even_sum, odd_sum = _sum_byte_pairs(words[chunk * CHUNK_WORDS : (chunk + 1) * CHUNK_WORDS])
            code[word_count + INITIAL_CHUNK_SUMS + chunk] = -128 * odd_sum << 16 | -128 * even_sum & 0xFFFF
            byte_sum += even_sum + odd_sum
        product_sum, second_sum, max_magnitude = _sum_winograd_terms(words, triple_count)
        code[word_count + WINOGRAD_FLAG] = triple_count > 0 and max_magnitude <= _MAX_WINOGRAD_USER_BYTE
        code[word_count + INITIAL_SUM] = -128 * byte_sum
        code[word_count + INITIAL_WINOGRAD_SUM] = -128 * (byte_sum - second_sum) - product_sum


@inner
def write_item(point: np.ndarray, step: float, words: np.ndarray, tiles: np.ndarray, slot: int) -> np.float32:
    """Quantise `point` into a slot of the int32 view `tiles`. Return the norm of the rounding error."""
    error = round_point(point, step, words)
    word_count = tiles.shape[1] - 1
    tile = tiles[slot // TILE_SIZE]
    lane = slot % TILE_SIZE
    for index in range(word_count):
        tile[index, lane] = words[index] ^ 0x80808080
    product_sum, second_sum, _ = _sum_winograd_terms(words, count_triples(word_count))
    tile[word_count, lane] = -128 * second_sum - product_sum
    return error


@inner
def clear_tile(tile: np.ndarray) -> None:
    """Set every item of one tile's int32 view to the zero vector."""
    for index in range(len(tile)):
        for lane in range(TILE_SIZE):
            tile[index, lane] = 0x80808080 if index < len(tile) - 1 else 0


@kernel
def _fill_tiles(
    tiles: np.ndarray, slots: np.ndarray, points: np.ndarray, steps: np.ndarray, words: np.ndarray
) -> None:
    for tile in range(len(tiles)):
        clear_tile(tiles[tile])
    for row in range(len(points)):
        write_item(points[row], steps[row], words, tiles, slots[row])


@kernel
def _compute_norms(points: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(points)):
        out[row] = np.sqrt(compute_dot32(points[row], points[row]))


def compute_norms(points: np.ndarray) -> np.ndarray:
    """Return the (n,) float32 norms of `points`."""
    out = np.empty(len(points), np.float32)
    _compute_norms(points, out)
    return out


def compute_min_steps(points: np.ndarray, word_count: int, *, for_users: bool = False) -> np.ndarray:
    """Return the smallest step of each point at which no sum overflows."""
    steps = np.empty(len(points), np.float32)
    _compute_steps(points, for_users, word_count >= _MIN_WINOGRAD_WORDS, steps)
    return steps


def allocate_words(points: np.ndarray) -> np.ndarray:
    return np.empty(points.shape[1] // 4, np.int32)


def quantise_users(
    points: np.ndarray, word_count: int, steps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (n, word_count + trailer) int32 codes, the steps and the norms of the rounding errors."""
    steps = compute_min_steps(points, word_count, for_users=True) if steps is None else steps
    chunk_count = round_up(word_count, CHUNK_WORDS) // CHUNK_WORDS
    codes = np.empty((len(points), word_count + INITIAL_CHUNK_SUMS + chunk_count), np.int32)
    errors = np.empty(len(points), np.float32)
    _quantise_users(points, steps, word_count, allocate_words(points), codes, errors)
    return codes, steps, errors


def allocate_tiles(tile_count: int, word_count: int) -> np.ndarray:
    """Allocate uninitialised uint8 tiles, and one more of zero vectors as padding."""
    tiles = allocate_aligned((tile_count + 1, word_count + 1, TILE_SIZE * 4), np.uint8)
    tiles[-1, :-1] = 0x80
    tiles[-1, -1] = 0
    return tiles


def fill_tiles(tiles: np.ndarray, slots: np.ndarray, points: np.ndarray, steps: np.ndarray) -> None:
    """Write `points` to the (n,) int64 `slots` of `tiles`, and zeros to the other slots."""
    _fill_tiles(tiles.view(np.int32), slots, points, steps, allocate_words(points))
