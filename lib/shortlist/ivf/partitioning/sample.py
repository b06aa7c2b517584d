"""Projects items into the form that bands and cells need."""

from typing import NamedTuple

import numpy as np

from shortlist.ivf.index.space import Points, VectorSpace
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.kernels.quantisation import compute_norms
from shortlist.kernels.simd.operations import LANE_COUNT, allocate_aligned, round_up


def compute_point_norms(points: Points) -> np.ndarray:
    """The float64 norms that decide bands."""
    return points.lengths * compute_norms(points.rows)


def make_cell_points(space: VectorSpace, points: Points) -> np.ndarray:
    """Return the points to cluster: unit directions, or scaled positions under the Euclidean metric."""
    if not space.is_euclidean:
        return points.rows
    return points.rows * np.minimum(points.lengths / space.query_constant, 1e12).astype(np.float32)[:, None]


class ProjectedSample(NamedTuple):
    """The sampled items, projected once for all steps of a fit."""

    points: np.ndarray  # See `make_cell_points`.
    norms: np.ndarray  # See `compute_point_norms`.
    lengths: np.ndarray  # Norms before PCA and balancing.

    @classmethod
    def from_vectors(cls, space: VectorSpace, vectors: np.ndarray, threads: int) -> "ProjectedSample":
        count = len(vectors)
        sample = cls(
            allocate_aligned((count, round_up(space.width, LANE_COUNT)), np.float32),
            np.empty(count),
            np.empty(count),
        )

        def project_block(block: slice) -> None:
            points = space.project_items(vectors[block])
            sample.points[block] = make_cell_points(space, points)
            sample.norms[block] = compute_point_norms(points)
            sample.lengths[block] = points.lengths

        map_in_threads(project_block, split_row_blocks(*vectors.shape), threads)
        return sample
