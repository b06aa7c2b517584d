"""The join for similar items: over a neighbour graph where that is possible and cheaper."""

from dataclasses import replace
from functools import partial

import numpy as np

from shortlist.dataflow.progress import Progress
from shortlist.ivf.self_join.planning import MAX_GRAPH_K, plan_graph_search
from shortlist.ivf.tuning.planner import PlanOptions, create_sample
from shortlist.joins.broadcast import build_broadcast_join, share_packed_index
from shortlist.joins.interface import JoinInput, JoinResult
from shortlist.joins.sharded import build_sharded_join
from shortlist.joins.tasks import search_batches


def plan_self_join(join_input: JoinInput, progress: Progress, is_sharded: bool) -> JoinResult:
    """`join_input.requests` are items of the index, each of which excludes itself."""
    options = PlanOptions(**join_input.planner_options)
    obstacle = _find_graph_obstacle(join_input, is_sharded)
    if not obstacle and not options.exact_reason:
        return _plan_graph_join(join_input, options, progress)
    result = (build_sharded_join if is_sharded else build_broadcast_join)(join_input, progress)
    if options.exact_reason:
        return result
    reason = f"{result.planned.reason} A neighbour graph is not used {obstacle}."
    return replace(result, planned=replace(result.planned, reason=reason))


def _find_graph_obstacle(join_input: JoinInput, is_sharded: bool) -> str:
    """Return what rules out the graph, or an empty string. It needs nearness to be mutual."""
    index = join_input.index
    requests = join_input.requests
    rules = join_input.context.rules
    if is_sharded or index.engine.name != "local":
        return "on Spark or in the sharded join"
    if join_input.context.space.metric == "dot":
        return "under the dot metric, a bias or a boost"
    if rules.cap or rules.negated or not np.isnan(rules.threshold):
        return "under a cap, a match or a score threshold"
    if requests.pair_counts or requests.has_audience or requests.user_count < index.metadata.item_count:
        return "with exclusions, or for only some of the items"
    if join_input.options.has_list_limit:
        return "under a limit on the lists for each item"
    if join_input.options.search != "auto" or join_input.options.routing != "summaries":
        return "when the search or the routing is given"
    if rules.k > MAX_GRAPH_K:
        return f"for k above {MAX_GRAPH_K}"
    if attributes := join_input.attributes:
        assert attributes.in_memory is not None
        if not np.isin(index.load_items().keys, attributes.in_memory["key"].to_numpy()).all():
            return "unless every item is eligible"
    return ""


def _plan_graph_join(join_input: JoinInput, options: PlanOptions, progress: Progress) -> JoinResult:
    engine = join_input.index.engine
    context = join_input.context
    shard = replace(share_packed_index(join_input, progress).get(), rules=context.rules)
    with progress.track_stage("Planning"):
        items = shard.make_query_batch(join_input.sample, context.get_user_vectors(join_input.sample))
        sample = create_sample(shard.searcher, items, options, engine.resources.threads)
        planned, searcher = plan_graph_search(sample, options)
    shard = replace(shard, searcher=searcher)
    shared = engine.share(shard)
    task = partial(search_batches, context=context, index=shared, plan=planned.plan)
    rows = join_input.requests.frame.map(task, context.layout.schema, has_counters=True)
    return JoinResult(rows, planned, searcher.packed_index.bucket_stats.sizes, shard=shard)
