"""Detects the queries for which centroids do not predict the top items.

A few items in directions that the other items do not use move no centroid, so no bucket ranking finds them.
Their queries have small products with all centroids, and a large norm along the centroids' minor axes.
"""

import numpy as np

from shortlist.ivf.index.packed_index import BucketStats
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.kernels.projection import MatrixMultiplier, multiply_matrices

_CENTROID_COUNT = 16  # Sampled evenly over the items. One SIMD vector of products, as is the next.
_MINOR_AXIS_COUNT = 16
_MAX_WIDTH = 512  # Above this, the eigendecomposition takes too long.
_MAX_SAMPLE_ROWS = 2_048  # Enough for second moments of `_MAX_WIDTH` dimensions.
_MINOR_NORM_OFFSET = 0.02  # Keeps the signal finite if the norm along the minor axes is 0.


def find_minor_axes(points: np.ndarray, max_count: int) -> np.ndarray:
    """Return (width, at most `max_count`) axes with the least second moment in (n, width) `points`."""
    width = points.shape[1]
    if width > _MAX_WIDTH:
        return np.zeros((width, 0))
    sample = points[:: len(points) // _MAX_SAMPLE_ROWS + 1]
    moments = multiply_matrices(sample.T, sample).astype(np.float64)
    return np.linalg.eigh(moments).eigenvectors[:, : min(max_count, width // 3)]


class SignalEstimator:
    """A query's *signal* is the upper quartile of its |cosine| with centroids, over its minor-axis norm."""

    def __init__(self, space: VectorSpace, stats: BucketStats) -> None:
        directions = stats.centroids[:, : space.width] / np.maximum(stats.buckets["norm"], 1e-18)[:, None]
        ends = np.cumsum(stats.sizes)
        sampled = np.searchsorted(ends, (np.arange(_CENTROID_COUNT) + 0.5) / _CENTROID_COUNT * ends[-1])
        minor_axes = find_minor_axes(directions, _MINOR_AXIS_COUNT)
        self._project = MatrixMultiplier(np.hstack([directions[sampled].T, minor_axes]))

    def __call__(self, queries: EncodedQueries) -> np.ndarray:
        space = queries.space
        products = self._project(queries.points.rows)
        if space.is_euclidean:  # The reduction is affine, so subtract the image of the zero vector.
            zero = space.project_queries(np.zeros((1, space.dimension)))
            products = products * queries.points.lengths[:, None] - self._project(zero.rows) * zero.lengths
            products /= np.maximum(
                np.linalg.norm(queries.vectors.astype(np.float64), axis=1)[:, None], 1e-300
            )
        upper_quartiles = np.sort(np.abs(products[:, :_CENTROID_COUNT]), axis=1)[:, -_CENTROID_COUNT // 4]
        minor = products[:, _CENTROID_COUNT:]
        return upper_quartiles / (np.sqrt(np.einsum("ij,ij->i", minor, minor)) + _MINOR_NORM_OFFSET)
