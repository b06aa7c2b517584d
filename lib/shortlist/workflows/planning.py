"""Combining an index, requests, rules and a join into a `PlannedRun`."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shortlist.dataflow.progress import Progress
from shortlist.errors import InputError, format_option
from shortlist.incremental.join import IncrementalJoin
from shortlist.indexing.item_index import ItemIndex
from shortlist.indexing.placement import choose_join
from shortlist.inputs.columns import resolve_column
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.joins.broadcast import build_broadcast_join
from shortlist.joins.fallback import read_fallback
from shortlist.joins.interface import JoinInput
from shortlist.joins.layout import OutputLayout
from shortlist.joins.requests import Requests, add_item_query_rules, build_item_requests, build_user_requests
from shortlist.joins.self_join import plan_self_join
from shortlist.joins.shard import ListRules
from shortlist.joins.sharded import build_sharded_join
from shortlist.joins.tasks import TaskContext
from shortlist.options import RecommendOptions, SearchOptions, get_matches
from shortlist.results.planned_run import PlannedRun
from shortlist.results.summary import Summary
from shortlist.rules.attributes import (
    ItemAttributes,
    RuleTables,
    check_matches_overlap,
    estimate_rule_bytes,
    read_attributes,
)

A = TypeVar("A")
B = TypeVar("B")


def run_concurrently(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Run two steps at once. If both fail, the first one's error is raised."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(second)
        return first(), future.result()


def prepare_index_for_search(index: ItemIndex, options: SearchOptions) -> ItemIndex:
    """The index in memory, if it will be broadcast."""
    index.check_options(options)
    return (
        index.load_into_memory()
        if choose_join(index.engine, index.size_bytes, options).name == "broadcast"
        else index
    )


def plan_recommendations(
    index: ItemIndex,
    users: EmbeddingTable,
    tables: RuleTables,
    options: RecommendOptions,
    progress: Progress,
    incremental: IncrementalJoin | None = None,
) -> PlannedRun:
    index = prepare_index_for_search(index, options)
    with progress.track_stage("Preparing requests"):
        requests = build_user_requests(users, index, tables, options)
    return _plan_join(index, requests, tables, options, progress, incremental)


def plan_similar_items(
    index: ItemIndex,
    tables: RuleTables,
    options: SearchOptions,
    progress: Progress,
    incremental: IncrementalJoin | None = None,
) -> PlannedRun:
    with progress.track_stage("Preparing requests"):
        index = index.persist_for_run()
        requests = add_item_query_rules(build_item_requests(index), index, tables, options)
    return _plan_join(index, requests, tables, options, progress, incremental)


def _plan_join(
    index: ItemIndex,
    requests: Requests,
    tables: RuleTables,
    options: SearchOptions,
    progress: Progress,
    incremental: IncrementalJoin | None = None,
) -> PlannedRun:
    engine = index.engine
    space = index.partitioner.space
    rule_bytes = estimate_rule_bytes(tables, index, options)
    join = choose_join(engine, index.size_bytes + rule_bytes, options)
    if join.name == "sharded":  # The quality gate reads the buckets again after the join.
        index = index.persist_for_run()
    summary_fields: Summary = {"join": join.name, "join_reason": join.reason, "columns": {}}
    threshold = _get_threshold(options, space.metric)
    fallback = None
    with progress.track_stage("Preparing rules"):
        attributes = read_attributes(
            tables, index, requests.frame.schema, options, in_memory=join.name == "broadcast"
        )
        negated = tuple(match[2] for match in get_matches(options))
        rules = ListRules(
            options.k,
            options.cap or 0,
            attributes.max_groups_per_item if attributes else 1,
            negated,
            threshold,
        )
        if attributes:
            check_matches_overlap(engine, requests.frame, requests.sample, attributes, options)
        if tables.fallback and isinstance(options, RecommendOptions):
            fallback = read_fallback(tables.fallback, index, attributes, rules, options)
            summary_fields |= {"fallback_items": fallback.rows, "columns": {"fallback": fallback.columns}}
    context = TaskContext(
        index.format,
        space,
        rules,
        _create_layout(index, requests, attributes, options, marks_fallback=fallback is not None),
        requests.decoder,
        requests.has_audience,
        attributes.text_matches if attributes else (),
        requests.lookups,
        engine.share(fallback.shard) if fallback else None,
    )
    join_input = JoinInput(index, attributes, requests, context, options, rule_bytes)
    plan_join = build_broadcast_join if join.name == "broadcast" else build_sharded_join
    if requests.users is None:
        plan_join = partial(plan_self_join, is_sharded=join.name == "sharded")
    if incremental:
        return incremental.plan_run(join_input, summary_fields, progress, plan_join)
    return PlannedRun(join_input, plan_join(join_input, progress), summary_fields)


def _get_threshold(options: SearchOptions, metric: str) -> float:
    threshold = options.max_distance if metric == "euclidean" else options.min_score
    inapplicable = options.min_score if metric == "euclidean" else options.max_distance
    if inapplicable is not None:
        raise InputError(
            f"Euclidean lists are cut by {format_option('max_distance')}, and those of other metrics by "
            f"{format_option('min_score')}. This index has the {metric} metric."
        )
    return np.nan if threshold is None else threshold


def _create_layout(
    index: ItemIndex,
    requests: Requests,
    attributes: ItemAttributes | None,
    options: SearchOptions,
    marks_fallback: bool,
) -> OutputLayout:
    schema = requests.frame.schema
    user_fields = []
    query_column, item_column = ("user_id", "item_id") if requests.users else ("item_id", "similar_item_id")
    if requests.users and isinstance(options, RecommendOptions):
        names = [resolve_column(requests.users.table, name, "user_columns") for name in options.user_columns]
        user_fields = [schema.field(f"column_{n}").with_name(name) for n, name in enumerate(names)]
    layout = OutputLayout(
        options.layout == "long",
        pa.field(query_column, schema.field("id").type),
        pa.field(item_column, index.id_type),
        attributes.copied_fields if attributes else (),
        tuple(user_fields),
        marks_fallback,
    )
    levels = [
        [*layout.schema.names, "run_date"],
        ["item_id", "score", *(f.name for f in layout.item_columns)],
    ]
    for names in levels[: 1 if layout.is_long else 2]:
        if duplicates := [name for name, count in Counter(map(str.lower, names)).items() if count > 1]:
            raise InputError(
                f"The output would have two columns named {duplicates[0]!r}. Leave it out of "
                f"{format_option('item_columns')} or {format_option('user_columns')}, or rename it in its "
                "table."
            )
    return layout
