"""The int8 loop that scores a group of users against tiles of items.

docs/architecture.md ("The tile layout") defines tiles and words. A user's code is a row of int32: its words
of four signed bytes, followed by the trailer fields below.

CPUs without a byte dot product accumulate each chunk of CHUNK_DIMENSIONS in 16 bits, which doubles their
throughput. Intermediate sums may wrap around; quantisation selects scales at which the final sums fit.

CPUs with more adders than multipliers compute two of every three words by Winograd's identity:

    x₁·y₁ + x₂·y₂ = (y₁ + x₂)·(y₂ + x₁) − y₁·y₂ − x₁·x₂

The last two terms are precomputed: the item's is in the last row of its tile, and the user's in its trailer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import cycle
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
from shortlist.kernels.simd.primitives import PRIMITIVE, Primitive, remove_bias

TILE_SIZE = 16  # Items per tile.
CHUNK_DIMENSIONS = 128
CHUNK_WORDS = CHUNK_DIMENSIONS // 4
_TILE_ROW_BYTES = TILE_SIZE * 4

# Offsets in a user's trailer. An accumulator's initial value cancels the bias of the item bytes.
WINOGRAD_FLAG = 0  # 1 if the sum of a user byte and an item byte cannot overflow.
INITIAL_SUM = 1
INITIAL_WINOGRAD_SUM = 2
INITIAL_CHUNK_SUMS = 3  # One per chunk, as two 16-bit halves.


class _BlockEmitter:
    """Emits the int32 dot products of a group of users with one block of `primitive.tile_count` tiles.

    `users` has a pointer to each user's code. Lists of sums have one vector per (user, item register).
    """

    def __init__(
        self, builder: VectorBuilder, primitive: Primitive, block: Value, tile_rows: Value, users: list[Value]
    ) -> None:
        self._builder = builder
        self._primitive = primitive
        self._users = users
        self._word_count = builder.sub(tile_rows, I64(1))
        self._int32_type = Vector(I32, primitive.register_bytes // 4)
        self._byte_type = Vector(I8, primitive.register_bytes)
        self._item_pointers = [
            builder.advance(block, (tile_rows, tile * _TILE_ROW_BYTES), offset)
            for tile in range(primitive.tile_count)
            for offset in range(0, _TILE_ROW_BYTES, primitive.register_bytes)
        ]

    def emit_sums(self) -> list[Value]:
        if self._primitive.int16_sums:
            return self._emit_chunked_sums()
        if self._primitive.winograd:
            return self._emit_winograd_sums()
        sums = self._load_initial_sums(I64(INITIAL_SUM), self._int32_type)
        if self._primitive.removes_bias:
            sums = [self._int32_type(None)] * len(sums)
        return self._add_words(sums, I64(0), self._word_count)

    def _emit_chunked_sums(self) -> list[Value]:
        builder = self._builder
        int16_type = Vector(I16, self._primitive.register_bytes // 2)

        def sum_chunk(chunk: Value) -> list[Value]:
            start = builder.mul(chunk, I64(CHUNK_WORDS))
            sums = self._load_initial_sums(builder.add(chunk, I64(INITIAL_CHUNK_SUMS)), int16_type)
            count = builder.minimum(builder.sub(self._word_count, start), I64(CHUNK_WORDS))
            return [self._add_adjacent_lanes(total) for total in self._add_words(sums, start, count)]

        def add_next_chunk(chunk: Value, *sums: Value) -> list[Value]:
            return list(map(builder.add, sums, sum_chunk(builder.add(chunk, I64(1)))))

        remaining_chunks = builder.sub(builder.ceil_divide(self._word_count, CHUNK_WORDS), I64(1))
        return builder.emit_loop(remaining_chunks, add_next_chunk, *sum_chunk(I64(0)))

    def _add_adjacent_lanes(self, sums: Value) -> Value:
        """Add pairs of 16-bit lanes into 32 bits. On x86, LLVM compiles this to one `pmaddwd`."""
        builder = self._builder
        count = sums.type.count
        widened = builder.sext(sums, Vector(I32, count))
        return builder.add(*(builder.shuffle(widened, range(parity, count, 2)) for parity in (0, 1)))

    def _emit_winograd_sums(self) -> list[Value]:
        """Three words take two multiplications and two additions, which execute in parallel."""
        builder = self._builder
        byte_type = self._byte_type

        def add_triple(triple: Value, *sums: Value) -> list[Value]:
            first, second, third = (builder.add(builder.mul(triple, I64(3)), I64(n)) for n in range(3))
            second_items = [remove_bias(builder, items) for items in self._load_items(second, byte_type)]
            items = list(zip(self._load_items(first, byte_type), second_items, strict=True))
            users = ([self._splat_word(user, n, byte_type) for n in (first, second)] for user in self._users)
            factors = ((builder.add(y1, x2), builder.add(y2, x1)) for x1, x2 in users for y1, y2 in items)
            return self._accumulate(self._add_word(sums, third), factors)

        user_terms = self._load_initial_sums(I64(INITIAL_WINOGRAD_SUM), self._int32_type)
        item_terms = self._load_items(self._word_count, self._int32_type)
        sums = list(map(builder.add, user_terms, cycle(item_terms)))
        sums = builder.emit_loop(builder.udiv(self._word_count, I64(3)), add_triple, *sums)
        remainder = builder.urem(self._word_count, I64(3))
        return self._add_words(sums, builder.sub(self._word_count, remainder), remainder)

    def _add_words(self, sums: list[Value], start: Value, count: Value) -> list[Value]:
        def add_word(offset: Value, *sums: Value) -> list[Value]:
            return self._add_word(sums, self._builder.add(start, offset))

        return self._builder.emit_loop(count, add_word, *sums)

    def _add_word(self, sums: Sequence[Value], word: Value) -> list[Value]:
        items = self._load_items(word, self._byte_type)
        users = (self._splat_word(user, word, self._byte_type) for user in self._users)
        return self._accumulate(sums, ((register, user) for user in users for register in items))

    def _accumulate(self, sums: Sequence[Value], factors: Iterable[tuple[Value, Value]]) -> list[Value]:
        operands = zip(sums, factors, strict=True)
        return [self._primitive.accumulate(self._builder, total, *pair) for total, pair in operands]

    def _load_initial_sums(self, trailer_offset: Value, vector_type: Any) -> list[Value]:
        word = self._builder.add(self._word_count, trailer_offset)
        sums = [self._splat_word(user, word, vector_type) for user in self._users]
        return [total for total in sums for _ in self._item_pointers]

    def _load_items(self, word: Value, vector_type: Any) -> list[Value]:
        offset = (word, _TILE_ROW_BYTES)
        return [self._builder.load(vector_type, pointer, offset) for pointer in self._item_pointers]

    def _splat_word(self, user: Value, word: Value, vector_type: Any) -> Value:
        builder = self._builder
        return builder.bitcast(
            builder.splat(builder.load(I32, user, word), self._int32_type.count), vector_type
        )


def emit_scores(
    builder: VectorBuilder,
    primitive: Primitive,
    tiles: Value,
    item_count: Value,
    tile_rows: Value,
    users: list[Value],
    outputs: list[Value],
) -> list[Value]:
    """Emit the loop that writes each user's float32 scores to its output, and return each user's maximum.

    `tiles` and the elements of `users` and `outputs` are pointers. `tile_rows` is the word count plus 1.
    """
    block_items = primitive.tile_count * TILE_SIZE
    score_type = Vector(F32, primitive.register_bytes // 4)

    def score_block(index: Value, *previous_maxima: Value) -> list[Value]:
        maxima = list(previous_maxima)
        block = builder.advance(tiles, (builder.mul(index, tile_rows), block_items * 4))
        for position, total in enumerate(
            _BlockEmitter(builder, primitive, block, tile_rows, users).emit_sums()
        ):
            user, register = divmod(position, block_items // score_type.count)
            scores = builder.sitofp(total, score_type)
            builder.store(scores, outputs[user], (index, block_items), register * score_type.count)
            maxima[user] = builder.maximum(maxima[user], scores)
        return maxima

    initial_maxima = [score_type([float("-inf")] * score_type.count)] * len(users)
    maxima = builder.emit_loop(builder.ceil_divide(item_count, block_items), score_block, *initial_maxima)
    return [builder.reduce(vector, builder.maximum) for vector in maxima]


def create_group_scorer(primitive: Primitive) -> Any:
    """Create the intrinsic that scores `primitive.user_count` users at a time."""

    @vector_intrinsic("void")
    def score_users(
        builder: VectorBuilder,
        tiles: Value,  # (tile count, words + 1, TILE_SIZE · 4) uint8
        first_tile: Value,
        item_count: Value,
        codes: Value,  # (users, words + trailer) int32
        user_indices: Value,  # (≥ user_count,) int64: rows of `codes`
        scores: Value,  # Output: (≥ user_count, ≥ item_count + MASK_WIDTH) float32
        max_scores: Value,  # Output: (user_count,) float32
    ) -> None:
        """Whole blocks are scored, so `tiles` needs one padding tile, and `max_scores` are upper bounds."""
        tile_rows = builder.get_length(tiles, 1)
        slots = range(primitive.user_count)
        rows = (builder.load(I64, user_indices.data, slot) for slot in slots)
        users = [builder.advance(codes.data, (row, builder.get_length(codes, 1))) for row in rows]
        outputs = [builder.advance(scores.data, (builder.get_length(scores, 1), slot)) for slot in slots]
        start = builder.advance(tiles.data, (builder.mul(first_tile, tile_rows), _TILE_ROW_BYTES))

        def emit_variant(winograd: bool) -> None:
            variant = replace(primitive, winograd=winograd)
            maxima = emit_scores(builder, variant, start, item_count, tile_rows, users, outputs)
            for slot, maximum in enumerate(maxima):
                builder.store(maximum, max_scores.data, slot)

        if primitive.winograd:
            flags = (builder.load(I32, user, tile_rows, -1, WINOGRAD_FLAG) for user in users)
            all_flags_set = builder.icmp_signed(">", reduce(builder.and_, flags), I32(0))
            with builder.if_else(all_flags_set) as (then_branch, else_branch):
                with then_branch:
                    emit_variant(winograd=True)
                with else_branch:
                    emit_variant(winograd=False)
        else:
            emit_variant(winograd=False)

    return score_users


USER_GROUP_SIZE = PRIMITIVE.user_count
score_user_group = create_group_scorer(PRIMITIVE)
score_user_group_tile = create_group_scorer(replace(PRIMITIVE, tile_count=1))  # For a single tile.
