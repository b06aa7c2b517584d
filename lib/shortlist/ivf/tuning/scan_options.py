"""Parameters of a probing plan that hardly depend on its width, and so are chosen once, before tuning."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from shortlist.ivf.search.pools import select_ranks
from shortlist.ivf.search.request import Plan
from shortlist.ivf.search.spilling import estimate_spill_work
from shortlist.ivf.search.work import count_screening_work, count_work
from shortlist.ivf.tuning.samples import Cost, Sample, SearchSample
from shortlist.limits import get_memory_budget

_PROBE_WEIGHTS = (0.0, 0.15, 0.3, 0.55, 1.0)  # Candidates for `Plan.probe_weight`.
_MAX_PROBE_RATIO = 1.3  # A weight that needs this many times the fewest probes cannot be the cheapest.
_BOUND_DEVIATIONS = (0.5, 1, 2, 4, 8)  # Candidate error bounds, in standard deviations of a byte score.
_SHRINK_LOSS_SHARE = 0.1  # Of the allowed loss. Probes use the rest, which saves more work.
_PRUNING_LOSS_SHARE = 0.2  # The same, for shrinking and screening together.
MIN_SCREEN_WIDTH = 128  # With fewer dimensions, 1-bit estimates are so noisy that most tiles pass.
_MIN_SCREEN_SAVING = 0.15  # Of the work, which is only an estimate.
_MIN_TILES_PER_RESULT = 5  # The fewest measured to pass a screen, for k = 10.
# The narrowest screen drops an item at the threshold with this multiple of the allowed loss as probability,
# if no other item of its tile passes. That also protects the users whom the sample does not represent.
_SCREEN_TAIL_FACTOR = 2
_MIN_SCREEN = 1.0  # A narrower one hardly saves more.
_SCREEN_FACTORS = (1, 1.4)  # Candidates for `Plan.screen`, relative to the narrowest.
_MIN_SPILL_SAVING = 0.25  # Of the scan's work. Less does not justify the memory.
_MAX_SPILL_SAVING = 0.6  # The most that was measured, on sentence embeddings.
_MAX_SPILL_BYTES = 1 << 30


def choose_probe_weight(sample: Sample, plan: Plan, recall: float) -> Plan:
    """`plan` with its `last_label`, the best `probe_weight`, and the `probes` that alone reach `recall`."""
    plan = _limit_ranked_buckets(sample, plan)
    plans = [_set_probes(sample, replace(plan, probe_weight=weight), recall) for weight in _PROBE_WEIGHTS]
    max_probes = _MAX_PROBE_RATIO * min(plan.probes or 0 for plan in plans)
    plans = [plan for plan in plans if (plan.probes or 0) <= max_probes]
    return plans[np.argmin([cost.work for _, cost in sample.measure_plans(plans)]) if plans[1:] else 0]


def choose_scan_options(sample: Sample, plan: Plan, recall: float, spill_users: int) -> Plan:
    """`choose_probe_weight`, and for a whole index `shrink`, `screen` and `spill`.

    `spill_users` amortize the spilled copy.
    """
    if not isinstance(sample, SearchSample):
        return _choose_first_probe_weight(sample, plan, recall)
    deviation = sample.searcher.packed_index.space.error_deviation
    plan = choose_probe_weight(sample, replace(plan, shrink=deviation), recall)
    cost = sample.estimate_cost(plan)
    plan = _choose_pruning(sample, plan, recall, _may_screening_pay(sample, cost))
    if plan.screen and sample.estimate_cost(plan).work > (1 - _MIN_SCREEN_SAVING) * cost.work:
        plan = replace(plan, screen=0.0)
    if _is_spill_amortized(
        sample, plan, recall, spill_users, sample.estimate_cost(plan) if plan.screen else cost
    ):
        sample.searcher.build_spilled_copy(sample.threads)
        plan = _set_probes(sample, replace(plan, spill=True), recall)
        if plan.screen:
            sample.searcher.build_sign_codes(plan, sample.threads)
    return plan


def _choose_first_probe_weight(sample: Sample, plan: Plan, recall: float) -> Plan:
    """`choose_probe_weight` for the sharded join: the weight whose first bucket has the most true neighbours.

    That bucket selects the first shard, and a low k-th score there sends the user to most other shards.
    """
    plan = _limit_ranked_buckets(sample, plan)
    # A weight of 0 ignores the radius. On ALS factors it has the most hits, but takes 40% more work.
    plans = [replace(plan, probe_weight=weight) for weight in _PROBE_WEIGHTS if weight]
    hit_counts = [np.count_nonzero(sample.locate_neighbours(plan).ranks == 0) for plan in plans]
    return _set_probes(sample, plans[np.argmax(hit_counts)], recall)


def _limit_ranked_buckets(sample: Sample, plan: Plan) -> Plan:
    """Labels rise as item norms fall, so buckets after the last true neighbour's are not ranked."""
    if plan.probe_override:
        return plan
    return replace(plan, last_label=int(sample.locate_neighbours(plan).labels.max()))


def _set_probes(sample: Sample, plan: Plan, recall: float) -> Plan:
    two_standard_errors = 2 * (recall * (1 - recall) / len(sample)) ** 0.5
    return replace(plan, probes=sample.locate_neighbours(plan).count_probes(recall + two_standard_errors))


def _is_spill_amortized(sample: SearchSample, plan: Plan, recall: float, user_count: int, cost: Cost) -> bool:
    """Predicted from the second buckets of the true neighbours, before anything is packed."""
    searcher = sample.searcher
    index = searcher.packed_index
    copy_bytes = 2 * len(index) * (index.space.width + 48)
    max_bytes = min(_MAX_SPILL_BYTES, get_memory_budget().index_bytes - index.nbytes)
    if copy_bytes > max_bytes or plan.probe_override or not plan.probes or not searcher.supports_copies:
        return False
    bucket_size = cost.scanned / plan.probes

    def count_scan_work(probes: int, size: float) -> float:
        screening_work = count_screening_work(index.space, probes * size, 0) if plan.screen else 0
        return float(count_work(index.space, 0, probes, probes * size, 0, 0) + screening_work)

    neighbours = sample.locate_neighbours(plan)
    work = count_scan_work(neighbours.count_probes(recall), bucket_size)
    max_saving = _MAX_SPILL_SAVING * (work - count_scan_work(0, 0))
    if max_saving < _MIN_SPILL_SAVING * cost.work / 2 or max_saving * user_count < estimate_spill_work(index):
        return False
    second_labels = searcher.find_spill_labels(sample.truth.rows[:, select_ranks(sample.k)], sample.threads)
    ranks = np.minimum(neighbours.ranks, searcher.rank_buckets(sample.users, plan, second_labels))
    saving = work - count_scan_work(neighbours.count_probes(recall, ranks), 2 * bucket_size)
    return saving > _MIN_SPILL_SAVING * work and saving * user_count > estimate_spill_work(index)


def _may_screening_pay(sample: SearchSample, cost: Cost) -> bool:
    """Whether the sign codes fit in memory, and would save enough if the fewest possible tiles passed."""
    index = sample.searcher.packed_index
    space = index.space
    if index.nbytes + index.arrays.tiles.nbytes // 4 > get_memory_budget().index_bytes:
        return False
    saving = -count_screening_work(space, cost.scanned, _MIN_TILES_PER_RESULT * sample.k)
    return space.width >= MIN_SCREEN_WIDTH and bool(saving > _MIN_SCREEN_SAVING * cost.work)


def _choose_pruning(sample: SearchSample, plan: Plan, recall: float, tries_screen: bool) -> Plan:
    """`plan` with the narrowest `shrink` and `screen` that lose little on a quarter of its probes."""
    trial = replace(plan, probes=(plan.probes or 0) // 4 + 1, complete_short_lists=False)
    lossless = replace(sample, truth=sample.search(replace(trial, shrink=1.0)))

    def is_acceptable(candidate: Plan, loss_share: float) -> bool:
        return np.nansum(1 - lossless.measure_recalls(candidate)) <= loss_share * (1 - recall) * len(sample)

    shrinks = (min(deviations * plan.shrink, 1.0) for deviations in _BOUND_DEVIATIONS)
    shrink = next((s for s in shrinks if is_acceptable(replace(trial, shrink=s), _SHRINK_LOSS_SHARE)), 1.0)
    if tries_screen:
        sample.searcher.build_sign_codes(plan, sample.threads)
        min_screen = max(-NormalDist().inv_cdf(min(_SCREEN_TAIL_FACTOR * (1 - recall), 0.5)), _MIN_SCREEN)
        for screen in (factor * min_screen for factor in _SCREEN_FACTORS):
            if is_acceptable(replace(trial, shrink=shrink, screen=screen), _PRUNING_LOSS_SHARE):
                return replace(plan, shrink=shrink, screen=screen)
    return replace(plan, shrink=shrink)
