"""The pool strategy: how long the `pools` are, and which users they pass on to a fallback plan.

Recall is predicted by leave-one-out: a sampled user finds the items that would be in its cluster's pool
without its own `votes`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shortlist.ivf.search.pools import select_ranks
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan, PoolLimits, Pools, RaggedArray
from shortlist.ivf.search.signals import find_minor_axes
from shortlist.ivf.search.work import count_work
from shortlist.ivf.tuning.recall import compute_loss, get_kth_scores
from shortlist.ivf.tuning.samples import COST_USERS, Cost, SearchSample
from shortlist.ivf.tuning.scan_options import choose_probe_weight
from shortlist.ivf.tuning.strategy import Curve, Strategy
from shortlist.ivf.tuning.votes import Votes

_MIN_USERS = 512  # Fewer cast too few votes.
_MIN_SHARED_FRACTION = 0.85  # Of true neighbours, those that are in another user's true list too.
# Beyond this k, or this many distinct items in the true lists, the votes take too much time and memory.
_MAX_K = 1_000
_MAX_DISTINCT_ITEMS = 40_000
_SCORE_QUANTILES = (0.015, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3)  # Candidates for `PoolLimits.min_score`.
_RARITY_QUANTILE = 0.98  # `PoolLimits.max_rarity`. It protects users at the edge of a pool, and heavy users.
# `PoolLimits.max_residual` protects users unlike the sample. It is well above the sample's own residuals,
# which are biased low since the axes were fitted to them, and above 0 for a sample of low rank.
_MINOR_AXES = 15
_RESIDUAL_QUANTILE = 0.99
_RESIDUAL_FACTOR = 1.25
_MIN_RESIDUAL = 0.01
# Groups too small for a sample to show lose several times the mean in pools. So below this allowed loss,
# pools use only part of it: under half at a target of 0.99.
_STRICT_LOSS = 0.05
_CURVE_STRIDE = 4  # Pool lengths between points of the curve.


def is_pooling_feasible(tuning_set: SearchSample) -> bool:
    """Whether users share enough of their best items to tune pools."""
    if len(tuning_set) < _MIN_USERS or tuning_set.k > _MAX_K or not tuning_set.searcher.supports_copies:
        return False
    rows = tuning_set.truth.rows
    counts = np.bincount(rows[rows >= 0])
    shared_fraction = counts[counts > 1].sum() / counts.sum()
    return bool(np.count_nonzero(counts) <= _MAX_DISTINCT_ITEMS and shared_fraction >= _MIN_SHARED_FRACTION)


class _OperatingPoint(NamedTuple):
    min_share: float  # Of its cluster's votes, that an item needs.
    limits: PoolLimits
    cost: Cost  # Of scanning the mean user's pool.
    recalls: np.ndarray  # (tuning users,), by leave-one-out
    is_served: np.ndarray  # (tuning users,): whether the list is within `limits`


class PoolModel:
    """The tuning set's votes, and an operating point for each pool length and each minimum score."""

    def __init__(self, tuning_set: SearchSample, recall: float) -> None:
        self.tuning_set = tuning_set
        k = tuning_set.k
        index = tuning_set.searcher.packed_index
        space = index.space.without_transforms()
        subset = tuning_set.take(slice(COST_USERS))
        plan = choose_probe_weight(subset, Plan(k, shrink=index.space.error_deviation), recall)
        self.probing_work = subset.estimate_cost(plan).work  # An estimate, for a search without pools.
        # Users also vote for the items after their k-th, which similar users may rank higher.
        plan = replace(plan, k=3 * k + 20, probes=2 * (plan.probes or 1), complete_short_lists=False)
        ranked_rows = tuning_set.search(plan).rows
        ranked_rows[:, :k] = tuning_set.truth.rows
        queries = EncodedQueries(space, tuning_set.users.vectors)
        self.votes = Votes(queries, ranked_rows, k)

        directions = queries.points.rows[:, : space.width]
        self.minor_axes = find_minor_axes(directions, _MINOR_AXES)
        residuals = np.linalg.norm(np.einsum("ij,jk->ik", directions, self.minor_axes), axis=1)
        max_residual = _RESIDUAL_FACTOR * float(np.quantile(residuals, _RESIDUAL_QUANTILE)) + _MIN_RESIDUAL
        scores = queries.convert_to_scan_units(get_kth_scores(tuning_set.truth.scores), index.scale)
        min_scores = np.quantile(scores, _SCORE_QUANTILES, method="lower").tolist()
        shares = self.votes.leave_one_out_shares
        is_valid = tuning_set.truth.rows[:, select_ranks(k)] >= 0
        self.points: list[_OperatingPoint] = []
        for min_share, length in self.votes.generate_cutoffs(2 * k):
            is_found = is_valid & (shares >= min_share)
            counts = is_found.sum(axis=1)
            recalls = counts / is_valid.sum(axis=1)
            rarities = (is_found * _compute_rarities(shares, min_share)).sum(axis=1) / np.maximum(counts, 1)
            max_rarity = float(np.quantile(rarities, _RARITY_QUANTILE))
            # A scan of one bucket takes and re-scores little more than k candidates.
            work = float(count_work(space, len(self.votes.centres), 1, length, 1.3 * k, 1.1 * k))
            for min_score in min_scores:
                limits = PoolLimits(min_score, max_rarity, max_residual)
                is_served = (scores >= min_score) & (rarities <= max_rarity) & (residuals <= max_residual)
                self.points.append(_OperatingPoint(min_share, limits, Cost(length, work), recalls, is_served))


class PoolStrategy(Strategy):
    """Pools that cost less than `max_work`, with `fallback` for the users that they do not serve."""

    def __init__(self, model: PoolModel, fallback: Plan, recall: float, max_work: float) -> None:
        self._model = model
        self._fallback = fallback
        sample = model.tuning_set
        is_served = np.array([point.is_served for point in model.points])
        fallback_works = np.einsum("pu,u->p", ~is_served, sample.search(fallback).work) / len(sample)
        self._fallback_work = dict(zip((point.limits for point in model.points), fallback_works, strict=True))
        works = fallback_works + [point.cost.work for point in model.points]
        order = np.argsort(works, kind="stable")[: np.count_nonzero(works < max_work)]
        self._points = [model.points[index] for index in order]  # Cheapest first.
        pool_recalls = np.reshape([point.recalls for point in self._points], (-1, len(sample)))
        recalls = np.where(is_served[order], pool_recalls, sample.measure_recalls(fallback))
        self._losses = compute_loss(recalls, sample.truth.scores) / min((1 - recall) / _STRICT_LOSS, 1) ** 0.5

    def create_plan(self, nominal_loss: float) -> Plan:
        """The cheapest operating point whose loss is within `nominal_loss`, or else the fallback alone."""
        if not (is_within := self._losses <= nominal_loss).any():
            return self._fallback
        point = self._points[is_within.argmax()]
        votes = self._model.votes
        is_pooled = votes.shares >= point.min_share
        is_pooled[np.arange(len(is_pooled)), votes.shares.argmax(axis=1)] = True
        rows = RaggedArray.from_sizes(is_pooled.sum(axis=1), votes.rows[np.nonzero(is_pooled)[1]])
        rarities = _compute_rarities(votes.shares[is_pooled], point.min_share)
        pools = Pools(self._fallback.k, votes.centres, rows, rarities, self._model.minor_axes, point.limits)
        return replace(self._fallback, pools=pools)

    def measure_loss(self, nominal_loss: float) -> float:
        """A leave-one-out prediction, rescaled so that pools use only part of a small allowed loss."""
        return next(iter(self._losses[self._losses <= nominal_loss]), 0.0)  # The fallback has already passed.

    def compute_curve(self) -> Curve:
        points = self._model.points[:: _CURVE_STRIDE * len(_SCORE_QUANTILES)]
        return [(float(point.recalls.mean()), *point.cost) for point in points]

    def get_fallback_work(self, pools: Pools) -> float:
        """The part of the mean work that goes to users whom `pools` do not serve."""
        return self._fallback_work[pools.limits]


def _compute_rarities(shares: np.ndarray, min_share: float) -> np.ndarray:
    return np.sqrt(min_share / np.maximum(shares, min_share), dtype=np.float32)
