"""From the tables of a similarity join to a `JoinInput`. With one table, its rows are both sides."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.table import Table
from shortlist.indexing.build import build_index
from shortlist.indexing.item_table import read_item_table
from shortlist.indexing.placement import JoinChoice, choose_join
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.inputs.interactions import open_interaction_table
from shortlist.joins.interface import JoinInput
from shortlist.joins.layout import OutputLayout
from shortlist.joins.requests import add_pairs, build_user_requests, read_users
from shortlist.joins.shard import ListRules
from shortlist.joins.tasks import TaskContext
from shortlist.options import RunOptions, get_matches
from shortlist.rules.attributes import RuleTables, check_matches_overlap, estimate_rule_bytes, read_attributes
from shortlist.rules.columns import EXCLUDED

ID_COLUMNS = ("left_id", "right_id")


class PairInput(NamedTuple):
    join_input: JoinInput
    join: JoinChoice
    left: EmbeddingTable
    right: EmbeddingTable
    is_self_join: bool


def prepare_input(
    engine: Engine,
    left_table: Table | None,
    right_table: Table,
    exclusions: Sequence[Table],
    options: RunOptions,
    progress: Progress,
) -> PairInput:
    """`options` has exactly one of `min_score` and `max_distance`. A self-join has no `left_table`."""
    is_self_join = left_table is None
    with progress.track_stage("Reading"):
        items = read_item_table(engine, right_table, options)
        if left_table is None:
            left_table = right_table.where(engine, options.item_filter, "the item filter")
            columns = items.table.columns
            update: dict[str, str | int] = {
                "user_id_column": columns["id"],
                "user_vector_column": columns["vector"],
            }
            options = options.model_copy(update=update)
            if options.item_filter:  # `max_invalid` is a fraction of the whole table, which `items` checks.
                update["max_invalid"] = 1
            left = read_users(left_table, options.model_copy(update=update))
        else:
            left = read_users(left_table, options)
    with progress.track_stage("Building the index"):
        index = build_index(engine, items, left, options, one_run=True)
    with progress.track_stage("Preparing rules"):
        tables = RuleTables(indexed=right_table)
        rule_bytes = estimate_rule_bytes(tables, index, options)
        join = choose_join(engine, index.size_bytes + rule_bytes, options)
        is_broadcast = join.name == "broadcast"
        index = index.load_into_memory() if is_broadcast else index.persist_for_run()
        requests = build_user_requests(left, index, tables, options)

        interactions = []
        for table in exclusions:
            names = options.exclude_user_column, options.exclude_item_column
            if not any(names) and {*ID_COLUMNS} <= {*table.schema.names}:
                names = ID_COLUMNS
            interactions.append(open_interaction_table(table, "exclude", names, left.ids, index.ids))
        if is_self_join:  # A pair has no direction, so an exclusion applies in both.
            for table, opened in zip(exclusions, interactions.copy(), strict=True):
                names = opened.columns["item"], opened.columns["user"]
                interactions.append(open_interaction_table(table, "exclude", names, left.ids, index.ids))
        if interactions:
            requests = add_pairs(requests, EXCLUDED, [*interactions], index, left.ids)
            requests = replace(requests, columns=dict([*requests.columns.items()][: len(exclusions)]))

        attributes = read_attributes(tables, index, requests.frame.schema, options, in_memory=is_broadcast)
        if attributes:
            check_matches_overlap(engine, requests.frame, requests.sample, attributes, options)
    threshold = options.max_distance if options.min_score is None else options.min_score
    assert threshold is not None
    id_types = requests.frame.schema.field("id").type, index.id_type
    context = TaskContext(
        format=index.format,
        space=index.partitioner.space,
        rules=ListRules(k=1, negated=tuple(match[2] for match in get_matches(options)), threshold=threshold),
        layout=OutputLayout(True, *map(pa.field, ID_COLUMNS, id_types)),
        decoder=requests.decoder,
        has_audience=False,
        text_matches=attributes.text_matches if attributes else (),
        lookups=requests.lookups,
        fallback=None,
    )
    join_input = JoinInput(index, attributes, requests, context, options, rule_bytes)
    return PairInput(join_input, join, left, items.table, is_self_join)
