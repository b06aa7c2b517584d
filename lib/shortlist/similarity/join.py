"""The driver side of the similarity join: the pair limit, the plan, the lazy pairs and their summary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.errors import InputError, format_option
from shortlist.ivf.tuning.pairs import FIRST_DEPTH
from shortlist.ivf.tuning.planner import PlanOptions
from shortlist.joins.broadcast import share_packed_index
from shortlist.joins.interface import check_eligible_items
from shortlist.joins.sharded import ShardStream
from shortlist.joins.sharded_tasks import RoundTasks
from shortlist.results.summary import Summary, summarize_index
from shortlist.rules.columns import EXCLUDED, MATCH_COLUMNS
from shortlist.similarity.distinct import map_to_distinct_pairs
from shortlist.similarity.inputs import PairInput
from shortlist.similarity.tasks import PairSearch, ShardPlan

# An exact search of the sample costs as much as the whole join if it has about 1% of the left rows.
_SAMPLE_FRACTION = 0.005
_MIN_SAMPLE_ROWS = 2_000
_MIN_TASK_ROWS = 20_000  # Left rows that amortize a task's shuffle, or its packing of a shard.
_SUGGESTED_LIMIT_FRACTION = 0.8  # A suggested threshold leaves a margin for the error of the estimate.
_SUGGESTED_DIGITS = 4


@dataclass(frozen=True)
class PairJoin:
    """Nothing is searched until an action computes `rows`. Pass its counters to `verify_and_summarize`."""

    pair_input: PairInput
    search: PairSearch
    shards: Sequence[ShardPlan]
    rows: Frame
    local_counters: Sequence[TaskCounters] = ()  # See `map_to_distinct_pairs`.

    def summarize_plan(self) -> Summary:
        join_input, join, left, _, is_self_join = self.pair_input
        summary = summarize_index(join_input.index, None if is_self_join else left)
        plans = [shard.planned for shard in self.shards]
        approximate = [each for each in plans if each.plan.search != "exact"]
        true_count = sum(each.true_pairs for each in approximate)
        return summary | {
            "users": left.valid_row_count,
            "eligible_items": sum(shard.item_count for shard in self.shards),
            "columns": summary["columns"] | join_input.requests.columns,
            "threshold": join_input.context.rules.threshold,
            "pairs": None,
            "pairs_estimated": round(sum(shard.estimate.weights.sum() for shard in self.shards)),
            "clusters": None,
            "join": join.name,
            "join_reason": join.reason,
            "shards": len(plans),
            "search": "buckets" if approximate else "exact",
            "search_reason": (approximate or plans)[0].reason,
            "recall_target": join_input.options.recall,
            "recall_measured": sum(each.found_pairs for each in plans) / true_count if approximate else 1.0,
        }

    def verify_and_summarize(self, counters: TaskCounters) -> Summary:
        counters = TaskCounters(counters.counts.copy(), [*counters.attachments])
        for each in self.local_counters:
            counters.add(each)
        counts = counters.counts
        if self.search.keeps_both_directions:
            counts["pairs"] = counts["distinct_pairs"]
        self.pair_input.left.check_invalid_rows(counters)
        _check_single_vectors(self.pair_input, counts["multi_vector_rows"] > 0)
        summary = self.summarize_plan()
        if counts["users"] != summary["users"]:
            raise InputError(
                f"{self.pair_input.left.table.label} had {summary['users']:,} valid rows, but "
                f"{counts['users']:,} were searched. An input must have changed during the run: run again."
            )
        if counts["pairs"] > self.search.max_pairs:
            raise InputError(
                f"The join found {counts['pairs']:,} pairs, more than "
                f"{format_option('max_pairs', self.search.max_pairs)}, so they were not kept. Use a stricter "
                f"threshold, or raise {format_option('max_pairs')}."
            )
        cold_counts = counters.get_counts_by_name("cold")
        searched_count = max(counts["users"] - sum(cold_counts.values()), 1)
        if read_count := self.pair_input.join_input.requests.pair_counts.get(EXCLUDED):
            directions = 1 + self.search.is_self_join
            read, matched = read_count // directions, counts[EXCLUDED] // directions
            summary["excluded_pairs"] = {"read": read, "matched": matched, "dropped": read - matched}
        return summary | {
            "pairs": counts["pairs"],
            "cold_users": sum(cold_counts.values()),
            "cold_users_by_cause": cold_counts,
            "scanned_fraction": counts["scanned"] / searched_count / summary["eligible_items"],
            "work": counts["work"] / searched_count,
        }


def plan_pair_join(pair_input: PairInput, max_pairs: int, progress: Progress) -> PairJoin:
    """Raise `InputError` if the sample predicts more than `max_pairs` pairs."""
    join_input = pair_input.join_input
    requests = join_input.requests
    _check_single_vectors(pair_input, join_input.single_vector_sample is not join_input.sample)
    sample = join_input.sample[: max(int(_SAMPLE_FRACTION * requests.user_count), _MIN_SAMPLE_ROWS)]
    # The sample omits cold and invalid rows, which precede its last row in hash order.
    drawn_ids = requests.sample["id"]
    drawn_count = drawn_ids.index(sample["id"][-1]).as_py() + 1 if len(sample) else 1
    weight = requests.user_count / (drawn_count if len(sample) >= _MIN_SAMPLE_ROWS else len(drawn_ids))
    options = PlanOptions(
        FIRST_DEPTH, join_input.options.recall, join_input.options.search, requests.user_count
    )
    is_broadcast = pair_input.join.name == "broadcast"
    search = PairSearch(join_input.context, pair_input.is_self_join, is_broadcast, options, max_pairs)
    plan_join = _plan_broadcast_join if is_broadcast else _plan_sharded_join
    join = plan_join(pair_input, search, sample, weight, progress)
    check_eligible_items(sum(shard.item_count for shard in join.shards))
    _check_pair_estimate(join)
    return join


def _plan_broadcast_join(
    pair_input: PairInput, search: PairSearch, sample: pa.RecordBatch, weight: float, progress: Progress
) -> PairJoin:
    join_input = pair_input.join_input
    engine = join_input.index.engine
    shard = share_packed_index(join_input, progress)
    with progress.track_stage("Planning"):
        shard_plan = search.plan_shard(0, shard.get(), sample, weight, engine.resources.threads)
    left_rows = join_input.requests.frame
    if join_input.requests.user_count > _MIN_TASK_ROWS:
        left_rows = left_rows.repartition(2 * engine.resources.cores, "id")
    task = partial(PairSearch.search_broadcast, shard=shard, plan=shard_plan.planned.plan)
    return _create_join(pair_input, search, [shard_plan], left_rows, task)


def _plan_sharded_join(
    pair_input: PairInput, search: PairSearch, sample: pa.RecordBatch, weight: float, progress: Progress
) -> PairJoin:
    """Each shard has its own plan, which meets the target on its own pairs, and searches every left row."""
    join_input = pair_input.join_input
    engine = join_input.index.engine
    search = replace(search, options=replace(search.options, spill=False))  # A shard fills its task's memory.
    stream = ShardStream(join_input)
    shard_count = len(stream.shards.sizes)
    plan = partial(search.plan_shards, shards=stream.shards, sample=engine.share(sample), weight=weight)
    shard_rows = stream.shuffle_with(RoundTasks(np.ones(shard_count, np.int64)))
    with progress.track_stage("Planning"):
        attachments = shard_rows.map(plan, search.schema, has_counters=True).run().attachments
    shards = sorted(each for each in attachments if isinstance(each, ShardPlan))

    tasks_per_shard = min(
        engine.resources.cores / shard_count, join_input.requests.user_count / _MIN_TASK_ROWS
    )
    tasks = RoundTasks(np.full(shard_count, math.ceil(tasks_per_shard)))
    names = ["id", "vector", EXCLUDED, *MATCH_COLUMNS.filter_names(sample.schema.names)]
    fields = [field for field in sample.schema if field.name in names]
    message = pa.schema([("task", pa.int32()), ("message_type", pa.int32()), *fields])
    route = partial(search.route_requests, tasks=tasks, message=message)
    messages = join_input.requests.frame.map(route, message, has_counters=True)
    plans = [shard.planned.plan for shard in shards]
    task = partial(PairSearch.search_shards, shards=stream.shards, tasks=tasks, plans=plans)
    return _create_join(pair_input, search, shards, stream.shuffle_with(tasks, messages), task)


def _create_join(
    pair_input: PairInput,
    search: PairSearch,
    shards: Sequence[ShardPlan],
    rows: Frame,
    method: Callable[[PairSearch, Batches], TaskOutputs],
) -> PairJoin:
    """Apply a `method` of `search` to `rows`.

    An approximate self-join keeps a pair that either of its rows finds, which takes about a third of the
    probes that one direction needs for the same recall.
    """
    if not search.is_self_join or all(shard.planned.plan.search == "exact" for shard in shards):
        return PairJoin(
            pair_input, search, shards, rows.map(partial(method, search), search.schema, has_counters=True)
        )
    search = replace(search, keeps_both_directions=True)
    estimated_count = sum(shard.estimate.weights.sum() for shard in shards)
    engine = pair_input.join_input.index.engine
    pairs, counters = map_to_distinct_pairs(
        engine, rows, partial(method, search), search.schema, estimated_count
    )
    return PairJoin(pair_input, search, shards, pairs, counters)


def _check_single_vectors(pair_input: PairInput, has_multiple_vectors: bool) -> None:
    if has_multiple_vectors:
        raise InputError(
            f"A row of {pair_input.left.table.label} has several vectors, and a similarity join compares one "
            "vector per row. Give each vector its own row and id."
        )


def _check_pair_estimate(join: PairJoin) -> None:
    max_pairs = join.search.max_pairs
    gains, weights = map(np.concatenate, zip(*(shard.estimate for shard in join.shards), strict=True))
    if weights.sum() <= max_pairs:
        return
    order = np.argsort(-gains)
    fitting_count = np.searchsorted(np.cumsum(weights[order]), _SUGGESTED_LIMIT_FRACTION * max_pairs, "right")
    excess_gain = float(gains[order[fitting_count]])  # A threshold must exclude this gain.
    decimals = _SUGGESTED_DIGITS - 1 - math.floor(math.log10(abs(excess_gain) or 1))
    gain = round((math.floor(excess_gain * 10**decimals) + 1) / 10**decimals, decimals)
    is_euclidean = join.search.context.space.is_euclidean
    option, threshold = ("max_distance", abs(gain)) if is_euclidean else ("min_score", gain)
    remedy = f"{format_option(option, threshold)} would fit. Use it,"
    if gain > gains.max():
        remedy = "No threshold with any sampled pair would fit. Remove identical vectors from the input,"
    raise InputError(
        f"The join would have about {weights.sum():,.0f} pairs, more than "
        f"{format_option('max_pairs', max_pairs)}. {remedy} or raise {format_option('max_pairs')}."
    )
