"""k-means: spherical in int8 if `word_count` is positive, and Euclidean in float32 if 0."""

from collections.abc import Callable
from functools import partial

import numpy as np

from shortlist.kernels.clustering import QuantisedCentroids, quantise_points, sum_clusters
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.kernels.projection import MatrixMultiplier
from shortlist.kernels.quantisation import compute_norms

_BLOCK_SCORES = 1 << 18  # A block's score matrix stays in the cache.
_MIN_BLOCK_ROWS = 384  # Amortises reading the centres.
_MIN_THREAD_PRODUCTS = 1 << 26  # Amortises starting a thread.
_SMALL_CLUSTER_FACTOR = 6  # A cluster this many times smaller than the mean is reseeded...
_SETTLING_ITERATIONS = 2  # ...except in this many final iterations.
_SMALL_SAMPLE_SCHEDULE = (16, 32, 32, 32)

Assigner = Callable[[np.ndarray], np.ndarray]  # Maps the output of `encode_points` to centre indices.


def encode_points(points: np.ndarray, word_count: int) -> np.ndarray:
    return quantise_points(points, word_count) if word_count else points


def compute_biases(centres: np.ndarray, word_count: int) -> np.ndarray:
    """Return the biases with which the nearest centre maximises ``point·centre + bias``."""
    return np.zeros(len(centres), np.float32) if word_count else compute_norms(centres) ** 2 / -2


def make_assigner(centres: np.ndarray, biases: np.ndarray, word_count: int) -> Assigner:
    if word_count:
        return QuantisedCentroids(centres, word_count).assign_points
    return partial(_assign_float_points, MatrixMultiplier(centres.T), biases)


def _assign_float_points(multiply: MatrixMultiplier, biases: np.ndarray, points: np.ndarray) -> np.ndarray:
    clusters = np.empty(len(points), np.int64)
    block_size = max(_BLOCK_SCORES // len(biases), _MIN_BLOCK_ROWS)
    for start in range(0, len(points), block_size):
        scores = multiply(points[start : start + block_size])
        scores += biases
        clusters[start : start + block_size] = scores.argmax(axis=1)
    return clusters


def fit_kmeans(
    points: np.ndarray,
    count: int,
    word_count: int,
    schedule: tuple[int, ...],
    rng: np.random.Generator,
    threads: int,
) -> np.ndarray:
    """Fit `count` centres to shuffled (n, padded width) `points`. Iteration i uses `schedule[i]` each."""

    def normalise(centres: np.ndarray) -> np.ndarray:
        return centres / np.maximum(compute_norms(centres), 1e-18)[:, None] if word_count else centres

    def map_blocks(function: Assigner, rows: np.ndarray) -> np.ndarray:
        blocks = [rows[block] for block in split_row_blocks(len(rows), points.shape[1])]
        return np.concatenate(map_in_threads(function, blocks, threads))

    threads = min(threads, points.size * count // _MIN_THREAD_PRODUCTS)
    centres = normalise(points[:count].copy())
    encoded = map_blocks(partial(encode_points, word_count=word_count), points)
    for iteration, points_per_centre in enumerate(schedule):
        point_count = min(count * points_per_centre, len(points))
        assigner = make_assigner(centres, compute_biases(centres, word_count), word_count)
        clusters = map_blocks(assigner, encoded[:point_count])
        sizes = np.bincount(clusters, minlength=count)[:, None]
        sums = sum_clusters(points[:point_count], clusters, count)
        np.divide(sums, sizes.astype(np.float32), centres, where=sizes > 0)
        if iteration < len(schedule) - _SETTLING_ITERATIONS:
            is_small = sizes[:, 0] < point_count / count / _SMALL_CLUSTER_FACTOR
            centres[is_small] = points[rng.integers(len(points), size=is_small.sum())]
        centres = normalise(centres)
    return centres


def cluster_directions(points: np.ndarray, count: int, word_count: int) -> np.ndarray:
    """Return (count, padded width) unit centres for a small sample of shuffled `points`."""
    return fit_kmeans(points, count, word_count, _SMALL_SAMPLE_SCHEDULE, np.random.default_rng(0), 1)
