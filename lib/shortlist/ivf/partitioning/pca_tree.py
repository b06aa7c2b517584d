"""The PCA-tree of Bachrach et al.: median splits along the principal axes of the augmented items."""

from dataclasses import dataclass

import numpy as np

from shortlist.kernels.projection import multiply_matrices


@dataclass(frozen=True, eq=False)
class PcaTree:
    """Level j splits each node at its median along axis j, so the 2^depth leaves are evenly filled.

    A leaf's number is its path: the root's decision is the highest bit, and 1 means above the median.
    """

    axes: np.ndarray  # (d, depth) float32. A tree deeper than d reuses the axes.
    medians: np.ndarray  # (2^depth,) float32. The root is node 1; node i has children 2i and 2i + 1.

    @classmethod
    def fit(cls, sample: np.ndarray, depth: int) -> "PcaTree":
        """Fit to (n, d) vectors, n ≥ 1. The medians absorb the mean, so nothing is centred later."""
        sample = np.ascontiguousarray(sample, np.float32)
        centred = sample - sample.mean(axis=0, dtype=np.float64)
        principal = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]
        axes = np.ascontiguousarray(principal[:, np.arange(depth) % sample.shape[1]], np.float32)
        medians = np.zeros(1 << depth, np.float32)
        nodes = np.ones(len(sample), np.int64)
        for coordinate in multiply_matrices(sample, axes).T:
            order = np.lexsort((coordinate, nodes))
            nonempty, starts, sizes = np.unique(nodes[order], return_index=True, return_counts=True)
            medians[nonempty] = coordinate[order[starts + (sizes - 1) // 2]]
            nodes = 2 * nodes + (coordinate > medians[nodes])
        return cls(axes, medians)

    @property
    def depth(self) -> int:
        return int(self.axes.shape[1])

    def find_leaves(self, vectors: np.ndarray) -> np.ndarray:
        """(n, d) -> (n,) int64 in [0, 2^depth)."""
        nodes = np.ones(len(vectors), np.int64)
        for coordinate in multiply_matrices(np.ascontiguousarray(vectors, np.float32), self.axes).T:
            nodes = 2 * nodes + (coordinate > self.medians[nodes])
        return nodes - (1 << self.depth)

    def find_boosted_leaves(self, queries: np.ndarray) -> np.ndarray:
        """Neighbourhood boosting: each query's leaf, then the leaves that differ from it in one bit.

        (m, d) queries, with the items' norm -> (m, depth + 1) int64, the deepest decision flipped first.
        """
        return self.find_leaves(queries)[:, None] ^ np.append(0, 1 << np.arange(self.depth))
