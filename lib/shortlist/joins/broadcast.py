"""The broadcast join: the driver packs the whole index, and users stream past one copy on each machine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shortlist.dataflow.frame import Frame
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import Shared, TaskCounters
from shortlist.ivf.search.request import Plan, SearchResult
from shortlist.ivf.tuning.planner import TuningResult, plan_search
from shortlist.joins.interface import JoinInput, JoinResult, check_eligible_items
from shortlist.joins.shard import Shard, select_eligible_items
from shortlist.joins.tasks import search_batches

# Above this many multiply-adds per user, a shuffle costs little relative to the search, and distributes the
# work over all cores even if the users are in one unsplittable file.
MIN_WORK_FOR_SHUFFLE = 1_000_000


def build_broadcast_join(join_input: JoinInput, progress: Progress) -> JoinResult:
    index = join_input.index
    context = join_input.context
    shared = share_packed_index(join_input, progress)
    with progress.track_stage("Planning"):
        shard = replace(shared.get(), rules=context.rules)
        planned = choose_plan(join_input, shard)
    if planned.plan.spill and join_input.attributes is None and index.shared_shards is not None:
        # The shared file of an earlier run may lack the spilled copy, which each worker would then build.
        shared = _share_shard(join_input, "spilled", shared.get)

    users = distribute_users(join_input, join_input.requests.frame, planned.work)
    serving_context, plan = context.add_lookahead(planned.plan)
    task = partial(search_batches, context=serving_context, index=shared, plan=plan)
    rows = users.map(task, context.layout.schema, has_counters=True)
    return JoinResult(rows, planned, shard.searcher.packed_index.bucket_stats.sizes, shard=shard)


def share_packed_index(join_input: JoinInput, progress: Progress) -> Shared[Shard]:
    with progress.track_stage("Packing the index"):
        return _share_shard(join_input, "packed", lambda: _pack_index(join_input))


def distribute_users(join_input: JoinInput, users: Frame, work: float) -> Frame:
    """Repartition `users` if the search, at `work` multiply-adds for each, amortises a shuffle."""
    user_count = join_input.requests.user_count
    if work <= MIN_WORK_FOR_SHUFFLE or user_count <= len(join_input.sample):
        return users
    return users.repartition(max(2 * join_input.index.engine.resources.cores, user_count // 250_000), "id")


def _share_shard(join_input: JoinInput, variant: str, get_shard: Callable[[], Shard]) -> Shared[Shard]:
    """Share a shard with the executors. A reusable index caches it, unless it has this run's attributes."""
    index = join_input.index
    if join_input.attributes is not None or index.shared_shards is None:
        return index.engine.share(get_shard())
    key = f"{index.engine.name}:{variant}"
    if key not in index.shared_shards:
        index.shared_shards[key] = index.engine.share(get_shard())
        index.engine.retain_shared(index.shared_shards[key], index.metadata)
    return index.shared_shards[key]


def _pack_index(join_input: JoinInput) -> Shard:
    index = join_input.index
    attributes = join_input.attributes and join_input.attributes.in_memory
    rows, items = select_eligible_items(index.load_items(), attributes)
    check_eligible_items(len(items))
    context = join_input.context
    threads = index.engine.resources.threads
    shard = Shard.pack(context.space, index.format.fold_items(rows), items, context.rules, threads=threads)
    check_eligible_items(len(shard.searcher.packed_index))
    return shard


def choose_plan(join_input: JoinInput, shard: Shard) -> TuningResult:
    context = join_input.context
    sample = join_input.single_vector_sample
    users = shard.make_query_batch(sample, context.get_user_vectors(sample))
    is_merged = sample is not join_input.sample or context.rules.max_groups_per_item > 1
    return plan_search(
        shard.searcher,
        users,
        threads=join_input.index.engine.resources.threads,
        merged_search=partial(_search_merged, join_input, shard) if is_merged else None,
        **join_input.planner_options,
    )


def _search_merged(join_input: JoinInput, shard: Shard, indices: np.ndarray, plan: Plan) -> SearchResult:
    """The final lists of these sampled users, who have several vectors or a cap on an array column."""
    requests = join_input.sample.take(indices)
    counters = TaskCounters()
    ranking = shard.rank_items(requests, join_input.context.get_user_vectors(requests), plan, counters)
    result = SearchResult.empty(len(requests), plan.k)
    is_filled = np.arange(plan.k) < ranking.sizes[:, None]
    result.rows[is_filled] = ranking.rows
    result.scores[is_filled] = ranking.scores
    result.scanned[:] = counters.counts["scanned"] / len(requests)  # Only the totals are known.
    result.work[:] = counters.counts["work"] / len(requests)
    return result
