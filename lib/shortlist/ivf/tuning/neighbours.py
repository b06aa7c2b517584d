"""The buckets of a sample's true neighbours, from which a plan's recall is predicted without a search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan
from shortlist.ivf.search.router import Router
from shortlist.ivf.tuning.recall import get_kth_scores
from shortlist.kernels.topk.routing import UNRANKED

_MAX_WEIGHT = 4  # In radii. The scan ignores larger weights too: they come from buckets of near-duplicates.
_MIN_WEIGHT_QUANTILE = 0.3  # Keeps `find_weight` meaningful for a very low recall target.


@dataclass
class Neighbours:
    """Some true neighbours of each query. Arrays are (users, neighbours)."""

    router: Router
    queries: EncodedQueries
    labels: np.ndarray  # Of their buckets, padded with -1.
    ranks: np.ndarray  # Of those buckets, in the user's probe order.
    scores: np.ndarray  # Padded with NaN.

    def __post_init__(self) -> None:
        self.is_valid = self.labels >= 0
        self.buckets = np.maximum(np.searchsorted(self.router.labels, self.labels, "right") - 1, 0)

    @cached_property
    def item_weights(self) -> np.ndarray:
        """The radius weight at which a bucket's priority equals the neighbour's score."""
        return self._convert_to_weights(self.scores.T)

    @cached_property
    def required_weights(self) -> np.ndarray:
        """The weight at which it equals the user's k-th score, so that the user scans the bucket."""
        return self._convert_to_weights(get_kth_scores(self.scores))

    @cached_property
    def signals(self) -> np.ndarray:
        return self.router.compute_signals(self.queries)

    def find_weight(self, loss: float) -> float:
        """The weight that covers the `item_weights` of all but a fraction `loss` of the neighbours."""
        if not self.is_valid.any():
            return 0.0
        return compute_quantile(self.item_weights[self.is_valid], max(1 - loss, _MIN_WEIGHT_QUANTILE))

    def count_probes(self, recall: float, ranks: np.ndarray | None = None) -> int:
        """The number of probes that alone reaches `recall`, with the neighbours' ranks or these others."""
        ranks = (self.ranks if ranks is None else ranks)[self.is_valid]
        return int(min(compute_quantile(ranks, recall), ranks[ranks != UNRANKED].max(initial=0))) + 1

    def predict_found(self, plan: Plan) -> np.ndarray:
        """Which neighbours' buckets `plan` scans, whatever weight each user measures for itself."""
        min_weight = np.float64(-np.inf if plan.min_weight is None else plan.min_weight)
        weights = np.maximum(self.router.expand_bucket_weights(plan), min_weight)[self.buckets]
        is_exact = self.signals[:, None] < plan.min_signal
        return (self.ranks < (plan.probes or 0)) | (self.required_weights <= weights) | is_exact

    def predict_user_weights(self, min_weight: float) -> np.ndarray:
        """(users, 1): the weight that the scan would measure from each user's true list."""
        totals = (self.item_weights * self.is_valid).sum(axis=1, keepdims=True)
        return (min_weight + totals) / (1 + self.is_valid.sum(axis=1, keepdims=True))

    def _convert_to_weights(self, scores: np.ndarray) -> np.ndarray:
        """Solve ``x·centroid + weight·|x|·radius = score``. The last axis of `scores` goes by user."""
        stats = self.router.bucket_stats
        points = self.queries.points.rows
        products = np.array([np.einsum("ij,ij->i", points, stats.centroids[b]) for b in self.buckets.T])
        radii = self.queries.norms * stats.buckets["radius"][self.buckets.T].astype(np.float64)
        with np.errstate(over="ignore"):
            weights = (self.queries.convert_to_scan_units(scores, stats.scale) - products) / np.maximum(
                radii, 1e-300
            )
        return np.clip(weights, -_MAX_WEIGHT, _MAX_WEIGHT).T


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    return float(np.quantile(values, np.clip(fraction, 0, 1), method="inverted_cdf"))
