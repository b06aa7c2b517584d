"""Probing strategies: scan each user's best buckets, then those whose priority reaches its k-th score.

Both predict a plan from the tuning set's `Neighbours`. A neighbour is found if its bucket is among the user's
probes, or if the radius weight for that user and bucket reaches its `required_weights`.
"""

from dataclasses import replace

import numpy as np

from shortlist.ivf.search.request import Plan
from shortlist.ivf.tuning.neighbours import Neighbours, compute_quantile
from shortlist.ivf.tuning.samples import Sample
from shortlist.ivf.tuning.scan_options import choose_scan_options
from shortlist.ivf.tuning.strategy import Curve, Strategy

_OPTION_USERS = 512  # Enough to choose the `scan_options`.
_MIN_PROBES = 2  # A user's neighbours are often split across one boundary.
# `Plan.min_signal` is `_SIGNAL_SHARE` of the `_SIGNAL_QUANTILE` of the sample's signals, so few typical users
# are below it.
_SIGNAL_SHARE = 0.5
_SIGNAL_QUANTILE = 0.02
# `Plan.min_weight` protects users with many exclusions. It is set from the last items of the deep sample's
# lists, of which it may miss this multiple of the allowed loss.
_DEEP_NEIGHBOURS = 48
_DEEP_LOSS_FACTOR = 1.5
# A bucket gets its own weight if it loses this fraction of all neighbours, times the allowed loss cubed:
# 1 in 20,000 at a target of 0.99. The cube disables it at low targets, where every bucket has misses.
_BUCKET_LOSS_FACTOR = 50
_BUCKET_WEIGHT_MARGIN = 0.05  # Users outside the sample need slightly more than those in it.
_CURVE_LOSSES = (0.5, 0.25, 0.1, 0.04, 0.012, 0.003)

# Of the probes that alone would reach the target, a plan keeps `_BASE_PROBES` plus `_PROBE_SHARE`. The
# adaptive phase then spends the saved work on the users who need it.
_BASE_PROBES = 5
_PROBE_SHARE = 0.5
_MIN_WEIGHT_MARGIN = -0.1  # A lower one would stop users whose measured weight is noisy.
# Bucket weights also cover the next few neighbours of users who have excluded this many of their best items.
_SIMULATED_EXCLUSIONS = (20, 50, 100, 200, 500)
_SIMULATED_K = 10

# In the sharded join one weight serves all users. It covers all but this multiple of the allowed loss.
_SHARD_LOSS_FACTOR = 5


def compute_min_signal(neighbours: Neighbours) -> float:
    return _SIGNAL_SHARE * compute_quantile(neighbours.signals, _SIGNAL_QUANTILE)


class ProbeStrategy(Strategy):
    """Each user measures its own radius weight, to which the plan adds a margin."""

    def __init__(
        self, plan: Plan, sample: Sample, tuning_set: Sample, recall: float, spill_users: int
    ) -> None:
        plan = choose_scan_options(tuning_set.take(slice(_OPTION_USERS)), plan, recall, spill_users)
        self._sample = sample
        self._tuning_set = tuning_set
        self._allowed_loss = 1 - recall
        self._neighbours = tuning_set.locate_neighbours(plan)
        self._deep_sample = tuning_set.create_deep_sample()
        deep_columns = np.arange(self._deep_sample.k)[-_DEEP_NEIGHBOURS:]
        self._deep_neighbours = self._deep_sample.locate_neighbours(plan, deep_columns)
        self._base_plan = replace(plan, min_signal=compute_min_signal(self._neighbours))
        override = plan.probe_override
        self._min_probes = override(sample.users.vectors[:1]).shape[1] if override else _MIN_PROBES

    def create_plan(self, nominal_loss: float, allowed_loss: float | None = None) -> Plan:
        allowed_loss = allowed_loss or self._allowed_loss
        plan = self._predict_plan(nominal_loss, min(nominal_loss, allowed_loss))
        return self._raise_bucket_weights(plan, self._neighbours, allowed_loss)

    def measure_loss(self, nominal_loss: float) -> float:
        return self._tuning_set.measure_loss(self.create_plan(nominal_loss))

    def finalize_plan(self, plan: Plan) -> Plan:
        plan = self._raise_bucket_weights(plan, self._sample.locate_neighbours(plan), self._allowed_loss)
        deep = self._deep_sample
        counts = [count for count in _SIMULATED_EXCLUSIONS if count + _SIMULATED_K <= deep.k]
        if not counts:
            return plan
        columns = np.repeat(counts, len(deep))[:, None] + np.arange(_SIMULATED_K)
        simulated = deep.take(np.tile(np.arange(len(deep)), len(counts))).take_ranks(columns)
        return self._raise_bucket_weights(plan, simulated.locate_neighbours(plan), self._allowed_loss)

    def compute_curve(self) -> Curve:
        plans = [self.create_plan(loss, loss) for loss in _CURVE_LOSSES]
        return [(recall, *cost) for recall, cost in self._tuning_set.measure_plans(plans)]

    def _predict_plan(self, loss: float, group_loss: float) -> Plan:
        """A plan that should lose `loss` on average.

        `group_loss`, which sets `min_weight`, is the loss allowed for users with many exclusions.
        """
        neighbours = self._neighbours
        probes = neighbours.count_probes(1 - loss)
        probes = max(min(round(_BASE_PROBES + _PROBE_SHARE * probes), probes), self._min_probes)
        min_weight = self._deep_neighbours.find_weight(_DEEP_LOSS_FACTOR * group_loss)
        plan = replace(self._base_plan, probes=probes, min_weight=min_weight)
        margins = neighbours.required_weights - neighbours.predict_user_weights(min_weight)
        margins = np.where(neighbours.predict_found(plan), _MIN_WEIGHT_MARGIN, margins)[neighbours.is_valid]
        return replace(plan, weight_margin=max(compute_quantile(margins, 1 - loss), _MIN_WEIGHT_MARGIN))

    def _predict_missed(self, plan: Plan, neighbours: Neighbours) -> np.ndarray:
        user_weights = neighbours.predict_user_weights(plan.min_weight or 0) + plan.weight_margin
        return ~neighbours.predict_found(plan) & (neighbours.required_weights > user_weights)

    def _raise_bucket_weights(self, plan: Plan, neighbours: Neighbours, allowed_loss: float) -> Plan:
        """`plan` with a higher weight for each bucket in which it would miss many `neighbours`.

        An item far from its centroid is missed by all of its users, who are similar. That hardly moves the
        mean recall, but it lowers their group's.
        """
        missed = neighbours.is_valid & self._predict_missed(plan, neighbours)
        buckets = neighbours.buckets[missed]
        required = neighbours.required_weights[missed]
        max_misses = int(_BUCKET_LOSS_FACTOR * allowed_loss**3 * np.count_nonzero(neighbours.is_valid))
        weights = dict(plan.bucket_weights)
        for bucket in np.flatnonzero(np.bincount(buckets) > max(max_misses, 1)):
            label = int(neighbours.router.labels[bucket])
            weight = float(np.sort(required[buckets == bucket])[-1 - max_misses // 2])
            weights[label] = weight + _BUCKET_WEIGHT_MARGIN * abs(weight)
        return replace(plan, bucket_weights=tuple(sorted(weights.items())))


class ShardedProbeStrategy(ProbeStrategy):
    """For the sharded join, which selects a user's shards before the user can measure a weight in them."""

    def _predict_missed(self, plan: Plan, neighbours: Neighbours) -> np.ndarray:
        return ~neighbours.predict_found(plan)

    def _predict_plan(self, loss: float, group_loss: float) -> Plan:
        neighbours = self._neighbours
        required = neighbours.required_weights
        # Where the first probes find nearly everything, as in tight clusters, a lower weight is sufficient.
        beyond_probes = np.where(neighbours.ranks < self._min_probes, 0, required)[neighbours.is_valid]
        sufficient_weight = compute_quantile(beyond_probes, 1 - group_loss / 2)
        min_weight = max(
            self._deep_neighbours.find_weight(_DEEP_LOSS_FACTOR * group_loss),
            min(neighbours.find_weight(_SHARD_LOSS_FACTOR * group_loss), sufficient_weight),
        )
        probes = neighbours.count_probes(1 - loss, np.where(required <= min_weight, 0, neighbours.ranks))
        return replace(self._base_plan, probes=max(probes, self._min_probes), min_weight=min_weight)
