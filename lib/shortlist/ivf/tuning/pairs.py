"""Planning a range search: the estimated number of pairs, and the probes that meet a recall of pairs.

A *gain* is a score, or a negated distance, so that higher is better under every metric.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shortlist.ivf.search.pairs import DEPTH_GROWTH, MAX_BLOCK_ENTRIES, search_pairs
from shortlist.ivf.search.request import ANY_LABEL, Plan, QueryBatch, SearchResult
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.search.work import count_work
from shortlist.ivf.tuning.neighbours import compute_quantile
from shortlist.ivf.tuning.planner import MAX_WORK_RATIO, PlanOptions
from shortlist.ivf.tuning.probes import compute_min_signal
from shortlist.ivf.tuning.samples import COST_USERS, SearchSample, search_in_parallel
from shortlist.ivf.tuning.scan_options import choose_scan_options
from shortlist.kernels.topk.routing import UNRANKED

FIRST_DEPTH = 32  # The k of a range search's first pass.
# A group of queries is large enough to expect this many misses at the allowed loss. With the criterion's
# margin, a group that expects fewer could pass only with no miss at all.
_MIN_GROUP_MISSES = 6
_MIN_GROUP_QUERIES = 200
_MAX_TEST_PAIRS = 20_000  # Bounds the cost of measuring the recall of all pairs.
_OPTION_QUERIES = 512  # Enough to choose the `scan_options`.
_PROBE_GROWTH = 1.25  # Between trials.
_MIN_SCREEN = 3.3  # Drops 1 in 2,000 of the pairs that are exactly at the threshold.
_MIN_DEEP_QUERIES = 4  # Of the estimate, at any depth.
_MAX_TIE_WORK_RATIO = 2  # To a scan of all items. Only re-scoring ties makes a search cost more.
_NEGLIGIBLE_QUERY_WORK = 5e6  # The whole sample then takes about 0.1 s.


class SampledPairs(NamedTuple):
    """True pairs. Pair i represents `weights[i]` pairs."""

    query_indices: np.ndarray
    rows: np.ndarray
    gains: np.ndarray
    weights: np.ndarray

    def take(self, indices: np.ndarray | slice) -> "SampledPairs":
        return SampledPairs(*(column[indices] for column in self))

    @classmethod
    def concatenate(cls, parts: list["SampledPairs"]) -> "SampledPairs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class PairPlan(NamedTuple):
    plan: Plan
    reason: str
    true_pairs: float = 0  # Of the sample on which an approximate plan was measured.
    found_pairs: float = 0


@dataclass(frozen=True)
class PairSample:
    """`queries` in random order. All have `threshold`, a score or a distance, in their `thresholds`.

    `query_rows` has each query's own item row, if the join keeps a pair that either of its rows finds.
    """

    searcher: Searcher
    queries: QueryBatch
    threshold: float
    query_rows: np.ndarray | None = None
    threads: int = 1

    @property
    def _sign(self) -> int:
        return -1 if self.searcher.packed_index.space.is_euclidean else 1

    @cached_property
    def _nearest(self) -> SearchResult:
        """Each query's exact top `FIRST_DEPTH`, including items that fail the threshold."""
        queries = replace(self.queries, thresholds=None)
        return search_in_parallel(self.searcher, queries, Plan.exact(FIRST_DEPTH), self.threads)

    @property
    def has_many_ties(self) -> bool:
        """Whether most of the work is re-scoring items that int8 scores cannot tell apart, such as copies."""
        index = self.searcher.packed_index
        scan_work = count_work(index.space, 0, len(index.bucket_stats), len(index), 0, FIRST_DEPTH)
        max_work = max(_MAX_TIE_WORK_RATIO * float(scan_work), _NEGLIGIBLE_QUERY_WORK)
        return bool(self._nearest.work.sum() > max_work * len(self.queries))

    @cached_property
    def pairs(self) -> SampledPairs:
        """Each deeper search takes a subsample of the full lists, so the cost is bounded at any threshold."""
        item_count = len(self.searcher.packed_index)
        indices = np.arange(len(self.queries))
        result = self._nearest
        parts = []
        weight = 1.0
        counted_depth = 0
        while True:
            pairs = self._select_pairs(result, self.threshold, counted_depth)
            parts.append(
                pairs._replace(query_indices=indices[pairs.query_indices], weights=weight * pairs.weights)
            )
            counted_depth = result.rows.shape[1]
            full_indices = indices[self._sign * result.scores[:, -1] >= self._sign * self.threshold]
            if not len(full_indices) or counted_depth >= item_count:
                return SampledPairs.concatenate(parts)
            depth = min(DEPTH_GROWTH * counted_depth, item_count)
            indices = full_indices[: max(MAX_BLOCK_ENTRIES // depth, _MIN_DEEP_QUERIES)]
            weight *= len(full_indices) / len(indices)
            queries = self.queries.take(indices)
            result = search_in_parallel(self.searcher, queries, Plan.exact(depth), self.threads)

    def choose_plan(self, options: PlanOptions) -> PairPlan:
        """The fewest probes that meet `options.recall` on each of `_select_test_pairs`."""
        exact = Plan.exact(FIRST_DEPTH)
        if options.exact_reason:
            return PairPlan(exact, options.exact_reason)
        allowed_loss = 1 - options.recall
        group_size = max(round(_MIN_GROUP_MISSES / allowed_loss), _MIN_GROUP_QUERIES)
        best_gains = self._sign * self._nearest.scores[:, 0]
        best_gains = best_gains[~np.isnan(best_gains)]
        if len(best_gains) < group_size:
            return PairPlan(exact, "The sample is too small to measure the target recall.")
        # Where pairs are rare, the plan is tuned at a weaker threshold, whose pairs are harder to find.
        threshold = self._sign * min(self._sign * self.threshold, np.sort(best_gains)[-group_size])
        groups = self._select_test_pairs(threshold, group_size)
        plan = self._create_initial_plan(groups[0], threshold, options)
        cost_queries = self.queries.take(slice(COST_USERS))
        exact_work = self.searcher.search(cost_queries, exact).work.sum()
        probes = plan.probes or 1
        while probes < len(self.searcher.packed_index.bucket_stats):
            plan = replace(plan, probes=probes)
            work_ratio = self.searcher.search(cost_queries, plan).work.sum() / max(exact_work, 1)
            if work_ratio >= MAX_WORK_RATIO and options.search != "buckets":
                break
            is_found = self._flag_found_pairs(SampledPairs.concatenate(groups), threshold, plan)
            masks = np.split(is_found, [group_size, 2 * group_size])
            if max(map(_bound_loss, groups, masks)) <= allowed_loss:
                reason = f"{probes} probes meet the target, for {work_ratio:.0%} of the work of exact search."
                if threshold != self.threshold:
                    reason += f" Pairs are rare, so recall was measured at the threshold {threshold:.4g}."
                weights = groups[-1].weights
                return PairPlan(plan, reason, float(weights.sum()), float(weights[masks[-1]].sum()))
            probes = math.ceil(_PROBE_GROWTH * probes)
        return PairPlan(exact, "Meeting the target with probes would save no work.")

    def _select_test_pairs(self, threshold: float, group_size: int) -> list[SampledPairs]:
        """The best and the weakest pair of the `group_size` queries whose best is weakest, and all pairs.

        A mean over all pairs is dominated by large clusters, and hides the rows with a single weak match.
        """
        pairs = self._select_pairs(self._nearest, threshold)
        _, starts, counts = np.unique(pairs.query_indices, return_index=True, return_counts=True)
        group = np.argsort(pairs.gains[starts], kind="stable")[:group_size]
        added_pairs = pairs.take(pairs.gains < self._sign * self.threshold)
        all_pairs = SampledPairs.concatenate([self.pairs, added_pairs])
        return [
            pairs.take(starts[group]),
            pairs.take((starts + counts - 1)[group]),
            all_pairs.take(np.s_[:: len(all_pairs.rows) // _MAX_TEST_PAIRS + 1]),
        ]

    def _select_pairs(self, result: SearchResult, threshold: float, first_rank: int = 0) -> SampledPairs:
        """The entries of `result` from `first_rank` on that pass `threshold`, by query and then by rank."""
        gains = self._sign * result.scores[:, first_rank:]
        is_pair = gains >= self._sign * threshold
        rows = result.rows[:, first_rank:][is_pair]
        return SampledPairs(np.nonzero(is_pair)[0], rows, gains[is_pair], np.ones(len(rows)))

    def _take_queries(self, indices: np.ndarray, threshold: float) -> QueryBatch:
        return replace(self.queries.take(indices), thresholds=np.full(len(indices), threshold))

    def _create_initial_plan(self, pairs: SampledPairs, threshold: float, options: PlanOptions) -> Plan:
        """A plan whose probes are predicted from the buckets of `pairs`, which have distinct queries."""
        queries = self._take_queries(pairs.query_indices, threshold)
        truth = SearchResult.from_lists(pairs.rows[:, None], self._sign * pairs.gains[:, None])
        sample = SearchSample(queries, truth, pairs.query_indices, self.searcher, threads=self.threads)
        # A search from both rows already has the second chance that a spilled copy gives.
        spill_queries = (options.total_users or 0) if options.spill and self.query_rows is None else 0
        plan = Plan(1, complete_short_lists=False)
        plan = choose_scan_options(sample.take(slice(_OPTION_QUERIES)), plan, options.recall, spill_queries)
        # Pairs outside the sample may be in any bucket, and may all be at the threshold, as copies are at 1.
        plan = replace(plan, k=FIRST_DEPTH, last_label=ANY_LABEL, shrink=1.0)
        plan = replace(plan, screen=plan.screen and max(plan.screen, _MIN_SCREEN))
        neighbours = sample.locate_neighbours(plan)
        ranks = np.minimum(neighbours.ranks[:, 0], self._rank_reversed_pairs(pairs, plan))
        probes = min(int(compute_quantile(ranks, options.recall)) + 1, len(neighbours.router.labels))
        return replace(plan, probes=probes, min_signal=compute_min_signal(neighbours))

    def _rank_reversed_pairs(self, pairs: SampledPairs, plan: Plan) -> np.ndarray:
        """For each pair, the probes of its item that precede the bucket of its query."""
        if self.query_rows is None or not len(pairs.rows):
            return np.full(len(pairs.rows), UNRANKED)
        items = QueryBatch(self.searcher.packed_index.vectors[pairs.rows])
        return self.searcher.locate_items(items, plan, self.query_rows[pairs.query_indices, None])[1][:, 0]

    def _flag_found_pairs(self, pairs: SampledPairs, threshold: float, plan: Plan) -> np.ndarray:
        """A mask of the `pairs` that the join finds under `plan`."""
        indices = np.unique(pairs.query_indices)
        keys = pairs.query_indices << 32 | pairs.rows
        is_found = np.zeros(len(keys), bool)
        for block in search_pairs(self.searcher, self._take_queries(indices, threshold), plan):
            is_found |= np.isin(keys, indices[block.query_indices] << 32 | block.rows)
        is_found[~is_found] = self._rank_reversed_pairs(pairs.take(~is_found), plan) < (plan.probes or 0)
        return is_found


def _bound_loss(pairs: SampledPairs, is_found: np.ndarray) -> float:
    """The fraction of `pairs` missed, plus two standard errors over queries and one more missed query."""
    true_counts = np.bincount(pairs.query_indices, pairs.weights)
    missed_counts = np.bincount(pairs.query_indices, pairs.weights * ~is_found)
    loss = missed_counts.sum() / true_counts.sum()
    standard_error = np.linalg.norm(missed_counts - loss * true_counts) / true_counts.sum()
    return float(loss + 2 * standard_error + 1 / np.count_nonzero(true_counts))
