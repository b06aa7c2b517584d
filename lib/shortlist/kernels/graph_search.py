"""The kernel that searches a neighbour graph. A *score* is a negated squared distance between int8 points.

Targets are at random addresses, so they are scored from `QuantisedPoints.codes` instead of tiles.
The roles in `scoring` are swapped: the targets have a user's signed bytes, and the query an item's bias.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.neighbour_graph import LINE_WORDS, SQUARED_NORM_WORD, STEP_WORD, QuantisedPoints
from shortlist.kernels.selection import bound_kth_largest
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
from shortlist.kernels.simd.operations import MASK_WIDTH, find_lowest_bit, mask_at_least, prefetch_row
from shortlist.kernels.simd.primitives import PRIMITIVE
from shortlist.kernels.simd.scoring import INITIAL_SUM

_BATCH_SIZE = 4  # Targets that are scored together.
_PREFETCH_DISTANCE = 8  # In targets.
_PREFETCH_LINES = 16
_BEAM_SIZE = 256  # A point that ranks below this is not expanded, whatever the slack.
_MAX_SCORED_POINTS = 16_384  # In one search.
# In steps: 3.5 standard deviations of the error that rounding two points adds to the distance between them.
_ROUNDING_MARGIN = 1.5


class SearchScratch(NamedTuple):
    query: np.ndarray  # int32: the source's biased bytes, padded with bytes whose products are 0
    is_visited: np.ndarray  # (n,) uint8
    queue: np.ndarray  # int32: the visited points. Its other elements are valid positions too.
    scores: np.ndarray  # float32: those of `queue`
    near_positions: np.ndarray  # int32: the points that were within the search radius when they were scored
    near_scores: np.ndarray  # float32

    @classmethod
    def allocate(cls, points: QuantisedPoints) -> "SearchScratch":
        point_count, row_length = points.codes.shape
        buffers = (np.zeros(_MAX_SCORED_POINTS + MASK_WIDTH, dtype) for dtype in (np.int32, np.float32) * 2)
        query = np.full(4 * row_length, 128 if PRIMITIVE.removes_bias else 0, np.uint8).view(np.int32)
        return cls(query, np.zeros(point_count, np.uint8), *buffers)


def _emit_products(builder: VectorBuilder, total: Value, query: Value, code: Value) -> Value:
    """Add the products of two registers of bytes to the int32 vector `total`."""
    if not PRIMITIVE.int16_sums:
        return PRIMITIVE.accumulate(builder, total, query, code)
    count = 2 * total.type.count
    sums = PRIMITIVE.accumulate(builder, Vector(I16, count)(None), query, code)
    widened = builder.sext(sums, Vector(I32, count))
    halves = (builder.shuffle(widened, range(parity, count, 2)) for parity in (0, 1))
    return builder.add(total, builder.add(*halves))  # On x86, LLVM compiles this to `pmaddwd`.


def _emit_lane_sums(builder: VectorBuilder, vectors: list[Value]) -> Value:
    """Return one vector with the sum of each of four int32 `vectors`."""
    while len(vectors) > 1:  # These shuffles stay within 128 bits, as `phaddd` does.
        count = vectors[0].type.count
        even = [block + lane for block in range(0, count, 4) for lane in (0, 2, count, count + 2)]
        masks = [Vector(I32, count)([lane + parity for lane in even]) for parity in (0, 1)]
        vectors = [
            builder.add(*(builder.shuffle_vector(left, right, mask) for mask in masks))
            for left, right in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    blocks = range(0, vectors[0].type.count, 4)
    return reduce(builder.add, (builder.shuffle(vectors[0], range(block, block + 4)) for block in blocks))


@vector_intrinsic("void")
def _score_batch(
    builder: VectorBuilder,
    query: Value,  # See `SearchScratch`.
    step: Value,  # Twice the query's step.
    squared_norm: Value,
    codes: Value,
    word_count: Value,
    queue: Value,  # int32 positions, all valid
    start: Value,
    scores: Value,  # Output: like `queue`, in float32
) -> None:
    """Score ``queue[start:start + _BATCH_SIZE]``, and prefetch a later batch."""
    row_length = builder.get_length(codes, 1)
    lane_count = PRIMITIVE.register_bytes // 4
    byte_type = Vector(I8, PRIMITIVE.register_bytes)

    def get_rows(offset: int) -> list[Value]:
        positions = (builder.load(I32, queue.data, start, offset + slot) for slot in range(_BATCH_SIZE))
        return [builder.advance(codes.data, (builder.zext(each, I64), row_length)) for each in positions]

    rows = get_rows(0)
    later_rows = get_rows(_PREFETCH_DISTANCE)

    def prefetch_rows(*offset: Value) -> None:
        for row in later_rows:
            address = builder.bitcast(builder.advance(row, *offset), I8.as_pointer())
            builder.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def add_line(line: Value, *totals: Value) -> Sequence[Value]:
        prefetch_rows((line, LINE_WORDS))
        for word in range(0, LINE_WORDS, lane_count):
            factor, *factors = (
                builder.load(byte_type, row, (line, LINE_WORDS), word) for row in (query.data, *rows)
            )
            totals = tuple(map(partial(_emit_products, builder), totals, repeat(factor), factors))
        return totals

    def gather_field(value_type: Value, *offset: Value) -> Value:
        vector = Vector(value_type, _BATCH_SIZE)(None)
        for slot, row in enumerate(rows):
            vector = builder.insert_element(vector, builder.load(value_type, row, *offset), I32(slot))
        return vector

    prefetch_rows(row_length, -1)
    zeros = [Vector(I32, lane_count)(None)] * _BATCH_SIZE
    totals = builder.emit_loop(builder.ceil_divide(word_count, LINE_WORDS), add_line, *zeros)
    products = _emit_lane_sums(builder, totals)
    if not PRIMITIVE.removes_bias:
        products = builder.add(products, gather_field(I32, word_count, INITIAL_SUM))
    steps = builder.fmul(builder.splat(step, _BATCH_SIZE), gather_field(F32, row_length, STEP_WORD))
    squared_norms = builder.fadd(
        builder.splat(squared_norm, _BATCH_SIZE), gather_field(F32, row_length, SQUARED_NORM_WORD)
    )
    terms = builder.fmul(steps, builder.sitofp(products, steps.type))
    builder.store(builder.fsub(terms, squared_norms), scores.data, start)


@inner
def _queue_neighbours(neighbours: np.ndarray, is_visited: np.ndarray, queue: np.ndarray, count: int) -> int:
    """Append the unvisited `neighbours` to ``queue[:count]``, and return its new length."""
    for index in range(len(neighbours)):
        position = neighbours[index]
        queue[count] = position
        count += 1 - is_visited[position]
        is_visited[position] = 1
    return count


@kernel
def search_graph(
    points: QuantisedPoints,
    graph: np.ndarray,  # (n, degree) int32 positions. A row is padded with its own position.
    sources: np.ndarray,  # (m,) positions
    k: int,
    slack: float,
    scratch: SearchScratch,
    candidates: np.ndarray,  # Output: (m, width) int32, initially -1
    scored_counts: np.ndarray,  # Output: (m,)
) -> None:
    """Search level by level from each source. Points within `slack` times the k-th score are expanded.

    The candidates are the k nearest points found, and any others that rounding could have displaced. A whole
    level is queued before any of it is scored, so that its cache misses overlap.
    """
    query, is_visited, queue, scores, near_positions, near_scores = scratch
    codes = points.codes
    word_count = points.tiles.shape[1] - 1
    max_count = _MAX_SCORED_POINTS - graph.shape[1]
    for row in range(len(sources)):
        source = sources[row]
        for word in range(word_count):
            query[word] = codes[source, word] ^ 0x80808080
        step = np.float32(2) * points.steps[source]
        squared_norm = points.squared_norms[source]
        margin = np.float32(_ROUNDING_MARGIN) * points.steps[source]
        min_score = min_candidate_score = np.float32(-np.inf)
        queue[0] = source
        is_visited[source] = 1
        first = 1
        count = _queue_neighbours(graph[source], is_visited, queue, first)
        near_count = 0
        while first < count:
            level_start = near_count
            for index in range(first, min(first + _PREFETCH_DISTANCE, count)):
                prefetch_row(codes, queue[index], _PREFETCH_LINES)
            for index in range(first, count, _BATCH_SIZE):
                _score_batch(query, step, squared_norm, codes, word_count, queue, index, scores)
            for start in range(first, count, MASK_WIDTH):
                mask = mask_at_least(scores, start, count, min_score)
                while mask:
                    index = start + find_lowest_bit(mask)
                    mask &= mask - np.uint64(1)
                    near_positions[near_count] = queue[index]
                    near_scores[near_count] = scores[index]
                    near_count += 1
            for index in range(level_start, near_count):
                prefetch_row(graph, near_positions[index], _PREFETCH_LINES)
            if near_count >= k and near_count > level_start:
                kth_score = min(bound_kth_largest(near_scores, near_count, k, 0)[0], np.float32(0))
                radius = np.sqrt(-kth_score) + margin
                min_candidate_score = -radius * radius
                min_score = np.float32(slack) * kth_score
                if near_count > _BEAM_SIZE:
                    beam_score = bound_kth_largest(near_scores, near_count, _BEAM_SIZE, _BEAM_SIZE >> 3)[0]
                    min_score = max(min_score, beam_score)
                min_score = min(min_score, min_candidate_score)
            first = count
            for index in range(level_start, near_count):
                if near_scores[index] >= min_score and count < max_count:
                    count = _queue_neighbours(graph[near_positions[index]], is_visited, queue, count)
        candidate_count = 0
        for index in range(near_count):
            if near_scores[index] >= min_candidate_score and candidate_count < candidates.shape[1]:
                candidates[row, candidate_count] = near_positions[index]
                candidate_count += 1
        for index in range(count):
            is_visited[queue[index]] = 0
        scored_counts[row] = count
