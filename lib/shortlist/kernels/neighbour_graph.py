"""Kernels that build a k-nearest-neighbour graph of int8 points, by squared Euclidean distance.

An *edge* is an int64 with the float32 bits of a squared distance above the target's position, so edges order
by distance and then by position. An edge list is sorted, and padded with NO_EDGE. Distances are those between
the quantised points, from exact integer products, so a pair has the same one in both directions.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.selection import estimate_top_k_threshold
from shortlist.kernels.simd.operations import MASK_WIDTH, find_lowest_bit, find_min_max, mask_at_least
from shortlist.kernels.simd.scoring import USER_GROUP_SIZE, score_user_group

POSITION_MASK = (1 << 31) - 1
NO_EDGE = 0x7F800000 << 32 | POSITION_MASK  # At an infinite distance.
LINE_WORDS = 16  # In a cache line.
# The last two words of a row of codes repeat the point's float32 step and squared norm, to save cache misses.
STEP_WORD = -2
SQUARED_NORM_WORD = -1


class QuantisedPoints(NamedTuple):
    """n points in b cells. Point i is ``steps[i]`` times its bytes, which `codes` and `tiles` both hold."""

    codes: np.ndarray  # (n, a multiple of LINE_WORDS) int32: see `scoring`, and STEP_WORD
    tiles: np.ndarray
    steps: np.ndarray  # (n,) float32
    squared_norms: np.ndarray  # (n,) float32
    offsets: np.ndarray  # (b + 1,): each cell's range of positions
    first_tiles: np.ndarray  # (b + 1,)


@inner
def _make_edge(distance: float, target: int) -> np.int64:
    return np.int64(np.float32(distance if distance > 0 else 0).view(np.int32)) << 32 | target


@inner
def _get_distance(edge: int) -> np.float32:
    return np.int32(edge >> 32).view(np.float32)


@inner
def _insert_edge(edges: np.ndarray, length: int, edge: np.int64) -> int:
    """Insert `edge` into the sorted ``edges[:length]`` in place of the last, and return its index."""
    index = length - 1
    while index and edges[index - 1] > edge:
        edges[index] = edges[index - 1]
        index -= 1
    edges[index] = edge
    return index


@kernel
def compute_squared_norms(values: np.ndarray, width: int, steps: np.ndarray, out: np.ndarray) -> None:
    """`values` is the int8 view of (n, words + trailer) codes."""
    for row in range(len(values)):
        total = np.int32(0)
        for axis in range(width):
            total = np.int32(total + np.int32(values[row, axis]) * np.int32(values[row, axis]))
        out[row] = steps[row] * steps[row] * np.float32(total)


@kernel
def scan_cells(
    sources: QuantisedPoints,
    first_source: int,  # The position of the first source in `targets`, or -1 if they are other points.
    targets: QuantisedPoints,
    visit_offsets: np.ndarray,  # (cells of `targets` + 1,): each cell's range of `source_positions`
    source_positions: np.ndarray,  # Positions in `sources`.
    max_ratio: float,  # If not 0, points beyond this multiple of a cell's lowest distance are skipped.
    group: np.ndarray,  # Scratch: (USER_GROUP_SIZE,) int64
    scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE + 1, largest cell + padding) float32
    max_scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE,) float32
    edges: np.ndarray,  # (sources, degree): each source's list is updated with the points of the cell
) -> None:
    degree = edges.shape[1]
    for cell in range(len(visit_offsets) - 1):
        first = targets.offsets[cell]
        size = targets.offsets[cell + 1] - first
        steps = targets.steps[first:]
        squared_norms = targets.squared_norms[first:]
        visit_stop = visit_offsets[cell + 1]
        for visit in range(visit_offsets[cell], visit_stop, USER_GROUP_SIZE):
            for slot in range(USER_GROUP_SIZE):
                group[slot] = source_positions[min(visit + slot, visit_stop - 1)]
            score_user_group(
                targets.tiles, targets.first_tiles[cell], size, sources.codes, group, scores, max_scores
            )
            for slot in range(min(USER_GROUP_SIZE, visit_stop - visit)):
                source = group[slot]
                row = scores[slot]
                step = np.float32(2) * sources.steps[source]
                squared_norm = sources.squared_norms[source]
                for index in range(size):  # Negated distances.
                    row[index] = step * steps[index] * row[index] - (squared_norm + squared_norms[index])
                best = edges[source]
                own_position = first_source + source if first_source >= 0 else -1
                threshold = -_get_distance(best[degree - 1])
                if best[degree - 1] == NO_EDGE and size > degree:
                    threshold = estimate_top_k_threshold(row, size, degree + 1, scores[USER_GROUP_SIZE])
                if max_ratio:
                    nearest = find_min_max(row, size)[1]
                    threshold = max(threshold, min(nearest, np.float32(max_ratio) * nearest))
                for start in range(0, size, MASK_WIDTH):
                    mask = mask_at_least(row, start, size, threshold)
                    while mask:
                        index = start + find_lowest_bit(mask)
                        mask &= mask - np.uint64(1)
                        edge = _make_edge(-row[index], first + index)
                        if edge < best[degree - 1] and first + index != own_position:
                            _insert_edge(best, degree, edge)


@kernel
def add_reverse_edges(edges: np.ndarray, start: int, merged: np.ndarray, neighbours: np.ndarray) -> None:
    """Merge the (n, degree) `edges` of the m points from position `start` with the reverses of all edges.

    `merged` is (m, length) int64 scratch. The int32 `neighbours`, of the same shape, gets each point's
    nearest targets, padded with its own position.
    """
    degree = edges.shape[1]
    count, length = merged.shape
    for row in range(count):
        for index in range(length):
            merged[row, index] = edges[start + row, index] if index < degree else NO_EDGE
    for source in range(len(edges)):
        for edge in edges[source]:
            target = edge & POSITION_MASK
            if start <= target < start + count:
                reverse = edge - target + source
                best = merged[target - start]
                if reverse < best[length - 1]:
                    is_new = True
                    for index in range(degree):
                        is_new &= edges[target, index] != reverse
                    if is_new:
                        _insert_edge(best, length, reverse)
    for row in range(count):
        for index in range(length):
            edge = merged[row, index]
            neighbours[row, index] = start + row if edge == NO_EDGE else edge & POSITION_MASK
