"""Choosing the cheapest plan that meets a recall target. The package has the overview."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shortlist.ivf.search.request import EVERY_BUCKET, Plan, ProbeOverride, QueryBatch, SearchResult
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.pool_strategy import PoolModel, PoolStrategy, is_pooling_feasible
from shortlist.ivf.tuning.probes import ProbeStrategy, ShardedProbeStrategy
from shortlist.ivf.tuning.recall import compute_precision_at_k, compute_rmse_at_k, compute_user_recalls
from shortlist.ivf.tuning.samples import (
    COST_USERS,
    Cost,
    Sample,
    SampleSearch,
    SearchSample,
    search_in_parallel,
)
from shortlist.ivf.tuning.strategy import Curve, ExactStrategy, Strategy, tune_strategy

SAMPLE_USERS = 4_000
# A sample has at least `_MIN_SAMPLE_USERS`, enough users to expect `_MIN_SAMPLE_MISSES`, and as many as can
# be searched exactly with `_NEGLIGIBLE_WORK`, which takes a few hundredths of a second.
_MIN_SAMPLE_USERS = 600
_MIN_SAMPLE_MISSES = 20
_NEGLIGIBLE_WORK = 3e9
_MARGIN_COST = 0.035  # Fitted: the work that the sampling margin adds, relative to that of the ground truth.
MAX_WORK_RATIO = 0.9  # A less accurate strategy must save a tenth of the work, which is only an estimate.
_DEFAULT_TOTAL_USERS = 1_000_000  # Assumed for a plan that is kept.
# The measured cost of tuning probes: `_PROBE_TUNING_WORK`, plus `_PROBE_TUNING_SEARCHES` exact searches.
_PROBE_TUNING_WORK = 1.2e10
_PROBE_TUNING_SEARCHES = 1_500


@dataclass(frozen=True)
class PlanOptions:
    k: int
    recall: float
    search: str = "auto"  # Or "exact", or "buckets" for probes even where they cost more.
    total_users: int | None = None  # That will be searched, and amortize the planning. None for a kept plan.
    probe_override: ProbeOverride | None = None
    spill: bool = True  # Whether the plan may add a copy with each item in two buckets to the searcher.

    @property
    def exact_reason(self) -> str:
        """Why no approximate plan is considered, or an empty string."""
        if self.recall >= 1 or self.search == "exact":
            return "Exact search was asked for."
        if self.search == "auto" and self.total_users is not None and self.total_users <= SAMPLE_USERS:
            return "With so few users, exact search costs less than planning."
        return ""


@dataclass(frozen=True)
class TuningResult:
    """A plan, and its measurements on the validation set, which precede `Strategy.finalize_plan`."""

    plan: Plan
    reason: str
    scanned_fraction: float
    work: float  # For each user: see `count_work`.
    exact_work: float
    recalls: np.ndarray = field(default_factory=lambda: np.zeros(0))  # Of each validation user.
    recall: float | None = 1.0  # None where only the join itself can measure it.
    precision: float | None = 1.0
    rmse: float | None = 0.0
    curve: Curve = field(default_factory=list)  # With scanned fractions.
    validation_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # Into the sample.

    def add_accuracy(self, found: SearchResult, truth: SearchResult, metric: str) -> "TuningResult":
        """A copy with the accuracy of the validation users' lists. No list of `truth` is empty."""
        recalls = compute_user_recalls(found.scores, truth.scores, metric)
        return replace(
            self,
            recalls=recalls,
            recall=float(recalls.mean()),
            precision=compute_precision_at_k(found.rows, truth.rows),
            rmse=compute_rmse_at_k(found.scores, truth.scores),
        )


def plan_search(
    searcher: Searcher,
    users: QueryBatch,
    *,
    threads: int = 1,
    merged_search: SampleSearch | None = None,
    **keywords: Any,
) -> TuningResult:
    """Plan for a whole index, from `users` in random order. `keywords` are those of `PlanOptions`.

    The searcher may gain a spilled copy, so share it after planning. See `SearchSample` for `merged_search`.
    """
    options = PlanOptions(**keywords)
    if users.candidates is not None:
        options = replace(options, search="exact")
    return choose_plan(create_sample(searcher, users, options, threads, merged_search), options)


def create_sample(
    searcher: Searcher,
    users: QueryBatch,
    options: PlanOptions,
    threads: int,
    merged_search: SampleSearch | None = None,
) -> SearchSample:
    """Search exactly as many of the first `users` as planning needs."""
    exact = Plan.exact(options.k)
    truth = search_in_parallel(searcher, users.take(slice(COST_USERS)), exact, threads)
    if len(users) and not options.exact_reason:
        rest = users.take(slice(COST_USERS, choose_sample_size(options, truth.work.mean())))
        truth = SearchResult.concatenate([truth, search_in_parallel(searcher, rest, exact, threads)])
    indices = np.arange(len(truth.rows))
    return SearchSample(users.take(indices), truth, indices, searcher, merged_search, threads=threads)


def choose_plan(sample: Sample, options: PlanOptions) -> TuningResult:
    """The cheapest plan that meets the target. For an exact plan, `validation_indices` is empty."""
    exact = Plan.exact(options.k)
    item_count = max(int(sample.get_router(exact).bucket_stats.sizes.sum()), 1)
    cost = sample.measure_cost(exact)
    planned = TuningResult(exact, options.exact_reason, cost.scanned / item_count, cost.work, cost.work)
    if planned.reason:
        return planned
    # No plan affects an empty list, or one that a threshold leaves short: those are searched exactly.
    is_tunable = sample.truth.rows[:, 0 if sample.users.thresholds is None else -1] >= 0
    if np.count_nonzero(is_tunable) < 2:
        plan = Plan(options.k, EVERY_BUCKET) if options.search == "buckets" else exact
        return replace(planned, plan=plan, reason="Too few sampled users have full lists to tune a plan.")
    fixed_cost = Cost(*np.multiply(sample.take(~is_tunable).measure_cost(exact), 1 - is_tunable.mean()))
    if options.search == "auto" and fixed_cost.work >= MAX_WORK_RATIO * cost.work:
        return replace(planned, reason="Nearly all lists are short, and a short list needs exact search.")
    sample = sample.take(is_tunable)
    return _Planner(
        options, sample, *sample.split(), fixed_cost, is_tunable.mean(), item_count
    ).choose_strategy()


def choose_sample_size(options: PlanOptions, exact_work: float) -> int:
    """The ground truth costs in proportion to the size n, and the plan's margin to total_users / √n."""
    if options.total_users is None:
        return SAMPLE_USERS
    allowed_loss = 1 - options.recall
    optimum = (_MARGIN_COST * options.total_users / allowed_loss**0.5) ** (2 / 3)
    minimum = max(_MIN_SAMPLE_USERS, _MIN_SAMPLE_MISSES / allowed_loss, _NEGLIGIBLE_WORK / max(exact_work, 1))
    return int(min(max(optimum, minimum), SAMPLE_USERS))


@dataclass(frozen=True)
class _Planner:
    options: PlanOptions
    sample: Sample
    tuning_set: Sample
    validation_set: Sample
    fixed_cost: Cost  # Of the users who were left out of `sample`, times their fraction of all users.
    tunable_fraction: float  # Of all users, those in `sample`.
    item_count: int

    def choose_strategy(self) -> TuningResult:
        """Tune exact search, pools that fall back on it, probes, and pools that fall back on those."""
        options = self.options
        tuning_set = self.tuning_set
        total_users = options.total_users or _DEFAULT_TOTAL_USERS
        pooled = exact = self._tune(ExactStrategy(options.k))
        model = None
        is_automatic = options.search == "auto" and not options.probe_override
        if is_automatic and isinstance(tuning_set, SearchSample) and is_pooling_feasible(tuning_set):
            model = PoolModel(tuning_set, options.recall)
            tuning_work = (_PROBE_TUNING_WORK + _PROBE_TUNING_SEARCHES * exact.work) / total_users
            max_work = MAX_WORK_RATIO * min(model.probing_work + tuning_work, exact.work)
            strategy = PoolStrategy(model, exact.plan, options.recall, max_work)
            pooled = self._tune(strategy)
            if pooled.plan.pools and strategy.get_fallback_work(pooled.plan.pools) < tuning_work:
                return self._select(exact, pooled)  # Tuning probes would cost more than it could save.

        probe_strategy = ProbeStrategy if isinstance(tuning_set, SearchSample) else ShardedProbeStrategy
        start = Plan(options.k, probe_override=options.probe_override)
        spill_users = total_users if options.spill and not pooled.plan.pools else 0
        probing = self._tune(probe_strategy(start, self.sample, tuning_set, options.recall, spill_users))
        best = self._select(exact, probing)
        if model and best.plan.probes:
            repooled = self._tune(PoolStrategy(model, best.plan, options.recall, MAX_WORK_RATIO * best.work))
            pooled = repooled if repooled.plan.pools else pooled
        is_cheaper = pooled.plan.pools and pooled.work < MAX_WORK_RATIO * best.work
        return self._select(exact, pooled) if is_cheaper else best

    def _tune(self, strategy: Strategy) -> TuningResult:
        """The strategy's plan, or else one that scans every bucket, with its measurements."""
        sample = self.validation_set
        tuned = tune_strategy(strategy, sample, self.options.recall)
        plan = tuned or Plan(self.options.k, EVERY_BUCKET)
        scanned, work = (
            self.tunable_fraction * np.array(sample.measure_cost(plan)) + self.fixed_cost
        ).tolist()
        curve: Curve = []
        for recall, items, curve_work in strategy.compute_curve():
            if not curve or (recall > curve[-1][0] and items / self.item_count > curve[-1][1]):
                curve.append((recall, items / self.item_count, curve_work))
        final_plan = strategy.finalize_plan(tuned) if tuned else plan
        planned = TuningResult(final_plan, "", scanned / self.item_count, work, work, curve=curve)
        if plan.search == "exact":
            return planned
        planned = replace(planned, recall=None, precision=None, rmse=None, validation_indices=sample.indices)
        if not isinstance(sample, SearchSample):
            return planned
        return planned.add_accuracy(
            sample.search(plan), sample.truth, sample.searcher.packed_index.space.metric
        )

    def _select(self, exact: TuningResult, approximate: TuningResult) -> TuningResult:
        """Exact search, unless `approximate` saves enough work or was requested."""
        cost = f"{approximate.work / max(exact.work, 1):.0%} of the work of exact search"
        if self.options.search != "buckets" and approximate.work >= MAX_WORK_RATIO * exact.work:
            reason = f"Meeting the target with probes would take {cost}."
            return replace(exact, reason=reason, curve=approximate.curve)
        scanned = f"each user's best {approximate.plan.probes} buckets, and more if its k-th score is low,"
        if approximate.plan.pools:
            scanned = "the items that similar users ranked highly, and more for unusual users,"
        elif approximate.plan.probes == EVERY_BUCKET:
            scanned = "every bucket"
        reason = f"Scanning {scanned} meets the target, for {cost}."
        return replace(approximate, reason=reason, exact_work=exact.work)
