"""The two steps of k-means: assigning each point to a centroid, and summing the points of each cluster."""

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.quantisation import allocate_tiles, compute_min_steps, fill_tiles, quantise_users
from shortlist.kernels.simd.operations import (
    MASK_WIDTH,
    allocate_aligned,
    find_lowest_bit,
    mask_at_least,
    round_up,
)
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE, score_user_group

_BLOCK_BYTES = 1 << 17  # A block of centroids stays in the CPU cache while all points are scored against it.


def quantise_points(points: np.ndarray, word_count: int) -> np.ndarray:
    """Quantise (n, padded width) float32 `points` to the (n, word_count + trailer) codes of `scoring`."""
    return quantise_users(points, word_count)[0]


class QuantisedCentroids:
    """(clusters, padded width) centroids in int8, which is four times as fast to score as float32."""

    def __init__(self, centroids: np.ndarray, word_count: int) -> None:
        # Subtracting the mean changes no ranking, and reduces the quantisation error. The scoring loop reads
        # pairs of tiles, so the last pair is padded with duplicates, which lose ties to the originals.
        self._count = round_up(len(centroids), 2 * TILE_SIZE)
        self.shared = centroids.mean(axis=0)
        residuals = np.resize(centroids - self.shared, (self._count, centroids.shape[1]))
        step = compute_min_steps(residuals, word_count).max()
        self._tiles = allocate_tiles(self._count // TILE_SIZE, word_count)
        fill_tiles(self._tiles, np.arange(self._count), residuals, np.full(self._count, step))
        self._block_size = round_up(_BLOCK_BYTES // (4 * word_count), MASK_WIDTH)

    def assign_points(self, codes: np.ndarray) -> np.ndarray:
        """Return the (n,) index of the first centroid with the maximum dot product, for n `codes`."""
        labels = np.zeros(len(codes), np.int64)
        products = np.full(len(codes), -np.inf, np.float32)
        scores = allocate_aligned(
            (USER_GROUP_SIZE, min(self._block_size, self._count) + MASK_WIDTH + TILE_SIZE), np.float32
        )
        scratch = (np.empty(USER_GROUP_SIZE, np.int64), scores, np.empty(USER_GROUP_SIZE, np.float32))
        _assign_points(
            as_readonly_array(self._tiles), self._count, self._block_size, codes, *scratch, products, labels
        )
        return labels


@kernel
def _assign_points(
    tiles: np.ndarray,
    centroid_count: int,
    block_size: int,
    codes: np.ndarray,  # (n, words + trailer) int32
    point_indices: np.ndarray,  # Scratch: (USER_GROUP_SIZE,) int64
    scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE, block_size + padding) float32
    max_scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE,) float32
    products: np.ndarray,  # Output: (n,) float32, initially -inf
    labels: np.ndarray,  # Output: (n,) int64
) -> None:
    for block_start in range(0, centroid_count, block_size):
        count = min(block_size, centroid_count - block_start)
        for group_start in range(0, len(codes), USER_GROUP_SIZE):
            for slot in range(USER_GROUP_SIZE):
                point_indices[slot] = min(group_start + slot, len(codes) - 1)
            score_user_group(tiles, block_start // TILE_SIZE, count, codes, point_indices, scores, max_scores)
            for slot in range(USER_GROUP_SIZE):
                point = point_indices[slot]
                max_score = max_scores[slot]
                if max_score > products[point]:
                    products[point] = max_score
                    for start in range(0, count, MASK_WIDTH):
                        mask = mask_at_least(scores[slot], start, count, max_score)
                        if mask:
                            labels[point] = block_start + start + find_lowest_bit(mask)
                            break


@kernel
def _add_rows(points: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(points)):
        point = points[row]
        total = sums[labels[row]]
        for axis in range(len(point)):
            total[axis] += point[axis]


def sum_clusters(points: np.ndarray, labels: np.ndarray, cluster_count: int) -> np.ndarray:
    """Sum (n, d) `points` by their (n,) `labels`, into a (cluster_count, d) float32 array."""
    sums = np.zeros((cluster_count, points.shape[1]), np.float32)
    _add_rows(points, labels, sums)
    return sums
