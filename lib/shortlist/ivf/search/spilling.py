"""Spilling: a copy of the index with every item in two buckets, so that queries need far fewer probes.

It helps with high-dimensional embeddings, whose buckets overlap. It is built on demand, and never stored.
"""

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.kernels.parallel import map_in_threads
from shortlist.kernels.projection import MatrixMultiplier, as_readonly_array
from shortlist.kernels.quantisation import compute_norms, quantise_users
from shortlist.kernels.simd.operations import MASK_WIDTH, allocate_aligned, round_up
from shortlist.kernels.simd.scoring import USER_GROUP_SIZE
from shortlist.kernels.topk.spilling import NearCentroids, choose_second_buckets

_BATCH_BUCKETS = 48  # Per task of a thread.
_NEAR_CENTROIDS = 160  # An item's second bucket is among these. More save hardly any probes.
_SPILL_WORK = 1_100  # Per coordinate of an item: to choose its second bucket, and to pack it twice.


def estimate_spill_work(index: PackedIndex) -> float:
    """Estimate the cost of `build_spilled_index`, in the units of `count_work`."""
    return float(len(index) * index.space.width * _SPILL_WORK)


def find_spill_buckets(index: PackedIndex, threads: int) -> np.ndarray:
    """Return a second bucket index for each position. `index` has at least two buckets."""
    arrays = index.arrays
    centroids = arrays.centroids - arrays.centroids.mean(axis=0)
    codes, steps, _ = quantise_users(centroids, index.space.word_count)
    score_centroids = MatrixMultiplier(centroids.T)
    squares = compute_norms(centroids) ** 2
    near_count = min(_NEAR_CENTROIDS, len(centroids))
    row_size = round_up(int(arrays.buckets["slots"].max()), MASK_WIDTH) + MASK_WIDTH
    second_buckets = np.empty(len(arrays.runs) - 1, np.int32)

    def assign_batch(start: int) -> None:
        batch = slice(start, start + _BATCH_BUCKETS)
        distances = squares[batch, None] + squares - 2 * score_centroids(centroids[batch])
        np.fill_diagonal(distances[:, start:], -np.inf)
        nearest = np.argsort(distances, axis=1, kind="stable")[:, :near_count]
        padded = np.pad(nearest, ((0, 0), (0, USER_GROUP_SIZE)))
        near = NearCentroids(padded, np.take_along_axis(distances, nearest, axis=1), codes, steps)
        scores = allocate_aligned((USER_GROUP_SIZE + 2, row_size), np.float32)
        max_scores = np.empty(USER_GROUP_SIZE, np.float32)
        buckets = as_readonly_array(arrays.buckets[batch])
        choose_second_buckets(
            as_readonly_array(arrays.tiles), buckets, near, scores, max_scores, second_buckets
        )

    map_in_threads(assign_batch, range(0, len(centroids), _BATCH_BUCKETS), threads)
    return np.repeat(second_buckets, np.diff(arrays.runs))


def build_spilled_index(index: PackedIndex, buckets: np.ndarray, threads: int) -> PackedIndex:
    """`buckets` is (2n,): the first bucket index of each position, and then the second of each."""
    order = np.argsort(buckets, kind="stable")
    labels = index.bucket_stats.labels[buckets[order]]
    return index.repack(order % len(index), labels, np.array([0, len(order)]), threads)
