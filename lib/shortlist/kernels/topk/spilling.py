"""Assigns each item a secondary bucket, by the loss of SOAR (Sun et al., NeurIPS 2023).

Queries parallel to an item's residual r tend to miss it. So its secondary bucket is a near one in which its
residual r′ is nearly orthogonal to r: the minimum of ``|r′|² + λ·(r′·r / |r|)²``. With δ = r′ − r the
difference of the two centroids, and s = r·δ, that is ``|δ|² + (2 + 2λ)·s + λ·s² / |r|²`` plus a constant.
The packed residuals give s, and the bucket's radius approximates |r|.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE, score_user_group

_SOAR_LAMBDA = 2.0


class NearCentroids(NamedTuple):
    """For each of b buckets, its own index and then those of the n − 1 nearest centroids."""

    indices: np.ndarray  # (b, n + USER_GROUP_SIZE) int64, padded with valid indices
    squared_distances: np.ndarray  # (b, n) float32
    codes: np.ndarray  # All centroids, less their mean, quantised as queries.
    steps: np.ndarray


@kernel
def choose_second_buckets(
    tiles: np.ndarray,
    buckets: np.ndarray,  # (b,) BUCKET
    near: NearCentroids,
    scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE + 2, max slots + padding) float32
    max_scores: np.ndarray,  # Scratch: (USER_GROUP_SIZE,) float32
    second_buckets: np.ndarray,  # Output: (slots of all tiles,) int32
) -> None:
    own_products = scores[USER_GROUP_SIZE]
    min_losses = scores[USER_GROUP_SIZE + 1]
    near_count = near.squared_distances.shape[1]
    for index in range(len(buckets)):
        bucket = buckets[index]
        chosen = second_buckets[bucket.first_tile * TILE_SIZE :]
        curvature = np.float32(_SOAR_LAMBDA) / max(bucket.radius * bucket.radius, np.float32(1e-30))
        for first in range(0, near_count, USER_GROUP_SIZE):
            group = near.indices[index][first:]
            score_user_group(tiles, bucket.first_tile, bucket.slots, near.codes, group, scores, max_scores)
            for member in range(min(USER_GROUP_SIZE, near_count - first)):
                products = scores[member]
                step = near.steps[group[member]] * bucket.step
                if first + member == 0:
                    for slot in range(bucket.slots):
                        own_products[slot] = products[slot] * step
                        min_losses[slot] = np.inf
                        chosen[slot] = group[1]  # Kept if every loss overflows.
                    continue
                distance = near.squared_distances[index, first + member]
                other = np.int32(group[member])
                for slot in range(bucket.slots):
                    s = own_products[slot] - products[slot] * step
                    loss = distance + s * (np.float32(2 + 2 * _SOAR_LAMBDA) + curvature * s)
                    chosen[slot] = other if loss < min_losses[slot] else chosen[slot]
                    min_losses[slot] = min(loss, min_losses[slot])
