"""Packs buckets: their statistics, and their items' residuals as int8 tiles."""

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.points import Points
from shortlist.kernels.quantisation import clear_tile, compute_min_step, count_triples, write_item
from shortlist.kernels.simd.operations import compute_dot32
from shortlist.kernels.simd.scoring import TILE_SIZE


@inner
def _compute_centroid(
    points: Points, indices: np.ndarray, scale: float, bucket: np.void, centroid: np.ndarray
) -> None:
    """Multiply the rows by their lengths, and compute their mean and their bucket's maximum norms."""
    for axis in range(len(centroid)):
        centroid[axis] = 0
    for index in indices:
        point = points.rows[index]
        length = np.float32(points.lengths[index] / scale)
        for axis in range(len(point)):
            point[axis] *= length
            centroid[axis] += point[axis]
        bucket["norm"] = max(bucket["norm"], np.sqrt(compute_dot32(point, point)))
        bucket["truncated_norm"] = max(bucket["truncated_norm"], points.truncated_norms[index] * length)
        bucket["length"] = max(bucket["length"], length)
    for axis in range(len(centroid)):
        centroid[axis] /= np.float32(len(indices))


@inner
def _compute_residuals(
    rows: np.ndarray, indices: np.ndarray, centroid: np.ndarray, winograd: bool, bucket: np.void
) -> None:
    """Subtract `centroid` from the rows, and compute the bucket's statistics of those residuals."""
    square_sum = 0.0
    for index in indices:
        residual = rows[index]
        for axis in range(len(residual)):
            residual[axis] -= centroid[axis]
        squared_norm = compute_dot32(residual, residual)
        square_sum += squared_norm
        bucket["max_radius"] = max(bucket["max_radius"], np.sqrt(squared_norm))
        bucket["step"] = max(bucket["step"], np.float32(compute_min_step(residual, False, winograd)))
    bucket["radius"] = np.sqrt(square_sum / len(indices))


@kernel
def pack_buckets(
    points: Points,  # Its rows are overwritten.
    indices: np.ndarray,  # (slots of all buckets,) int64: the point of each slot
    scale: float,  # The unit of the packed norms.
    buckets: np.ndarray,  # (b,) BUCKET. Its float fields are outputs, initially 0.
    centroids: np.ndarray,  # Output: (b, padded width) float32
    tiles: np.ndarray,  # Output: the int32 view of the whole index's tiles
    words: np.ndarray,  # Scratch: see `quantisation`
) -> None:
    start = 0
    for bucket_index in range(len(buckets)):
        bucket = buckets[bucket_index]
        members = indices[start : start + bucket.slots]
        start += bucket.slots
        _compute_centroid(points, members, scale, bucket, centroids[bucket_index])
        winograd = count_triples(tiles.shape[1] - 1) > 0
        _compute_residuals(points.rows, members, centroids[bucket_index], winograd, bucket)
        # Duplicates share a slot, so the bucket can have several tiles that are not full.
        for tile in range(bucket.slots // TILE_SIZE, (bucket.size + TILE_SIZE - 1) // TILE_SIZE):
            clear_tile(tiles[bucket.first_tile + tile])
        for slot in range(bucket.slots):
            error = write_item(
                points.rows[members[slot]], bucket.step, words, tiles[bucket.first_tile :], slot
            )
            bucket.error = max(bucket.error, error)
