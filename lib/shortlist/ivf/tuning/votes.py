"""Clusters of sampled users, and each cluster's votes for its users' best items."""

from collections.abc import Iterator

import numpy as np

from shortlist.ivf.index.kmeans import cluster_directions
from shortlist.ivf.search.pools import select_ranks
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.kernels.projection import multiply_matrices

_MEAN_CLUSTER_SIZE = 32  # Smaller clusters have too few votes, and larger ones need longer pools.
# The weight of a user's votes in its three nearest clusters, and in all clusters together. Both smooth the
# counts, which shortens the pools for the same recall.
_CLUSTER_WEIGHTS = (1, 1 / 2, 1 / 3)
_GLOBAL_WEIGHT = 0.1
_STEPS_PER_DOUBLING = 8  # The resolution of a pool's minimum vote share.
_LENGTH_RATIO = 1.15  # Between consecutive candidate pool lengths.


class Votes:
    """`ranked_rows` is (users, more than k): each user's k true items, then its next ones, padded with -1."""

    def __init__(self, users: EncodedQueries, ranked_rows: np.ndarray, k: int) -> None:
        points = users.points.rows
        self.centres = cluster_directions(points, len(points) // _MEAN_CLUSTER_SIZE, users.space.word_count)
        cluster_count = len(self.centres)
        nearest_clusters = np.argsort(-multiply_matrices(points, self.centres.T), axis=1, kind="stable")
        self._cluster_sizes = np.bincount(nearest_clusters[:, 0], minlength=cluster_count)

        self.rows = np.flatnonzero(np.bincount(ranked_rows[ranked_rows >= 0]))  # The items with any vote.
        column_of_row = np.zeros(self.rows[-1] + 1, np.int64)
        column_of_row[self.rows] = np.arange(len(self.rows))
        columns = column_of_row[ranked_rows]
        weights = np.where(ranked_rows >= 0, 1 / (1 + (np.arange(ranked_rows.shape[1]) / k) ** 2), 0)
        global_weight = _GLOBAL_WEIGHT / cluster_count
        votes = np.tile(global_weight * np.bincount(columns.ravel(), weights.ravel()), (cluster_count, 1))
        voters = np.full(cluster_count, global_weight * len(users))
        for clusters, weight in zip(nearest_clusters.T, _CLUSTER_WEIGHTS, strict=False):
            cells = (clusters[:, None] * len(self.rows) + columns).ravel()
            votes += weight * np.bincount(cells, weights.ravel(), votes.size).reshape(votes.shape)
            voters += weight * np.bincount(clusters, minlength=cluster_count)
        self.shares = votes / voters[:, None]  # (clusters, items): votes, over the most possible.

        # (users, `select_ranks`): each true item's share in its user's cluster, without that user's vote.
        ranks = select_ranks(k)
        cluster = nearest_clusters[:, :1]
        own_votes = (1 + global_weight) * weights[:, ranks] / voters[cluster]
        self.leave_one_out_shares = self.shares[cluster, columns[:, ranks]] - own_votes

    def generate_cutoffs(self, min_length: float) -> Iterator[tuple[float, float]]:
        """Decreasing minimum shares, each with the length of the mean user's pool."""
        steps = np.ceil(np.maximum(-_STEPS_PER_DOUBLING * np.log2(self.shares), 0)).astype(np.int64)
        user_fractions = self._cluster_sizes / self._cluster_sizes.sum()
        lengths = np.cumsum(np.bincount(steps.ravel(), np.repeat(user_fractions, steps.shape[1])))
        for step, length in enumerate(lengths.tolist()):
            if length >= min_length or step == len(lengths) - 1:
                yield 2 ** (-step / _STEPS_PER_DOUBLING), length
                min_length = _LENGTH_RATIO * length
