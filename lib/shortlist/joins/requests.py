"""The users of a run, restricted to the audience and joined to their pairs, and a planning sample."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import combine_chunks, with_columns
from shortlist.columnar.ids import compute_hashes
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.frame import Frame, keep_columns
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches, Shared
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.indexing.tasks import convert_items_to_queries
from shortlist.inputs.columns import select_id_column
from shortlist.inputs.embeddings import EmbeddingTable, open_embeddings, take_lowest_hashes
from shortlist.inputs.id_columns import IdColumn, scan_with_ids
from shortlist.inputs.id_conversion import select_unconvertible_ids
from shortlist.inputs.interactions import SAMPLE_ROW_COUNT, InteractionTable, open_interaction_tables
from shortlist.inputs.validation import VectorDecoder
from shortlist.ivf.tuning.planner import SAMPLE_USERS
from shortlist.options import InputOptions, RecommendOptions, SearchOptions, get_matches
from shortlist.rules import match
from shortlist.rules.attributes import RuleTables, scan_query_item_values, select_user_rule_columns
from shortlist.rules.columns import CANDIDATES, EXCLUDED, OWN_KEY
from shortlist.rules.pair_lookup import PairLookup
from shortlist.rules.pairs import read_pairs, select_item_pair_columns

SAMPLED_USER_COUNT = 2 * SAMPLE_USERS  # The sample includes cold users, which the planner omits.


@dataclass(frozen=True)
class Requests:
    """`frame` has the columns that `joins.tasks` describes, except those that `lookups` supply."""

    frame: Frame
    decoder: VectorDecoder
    user_count: int
    sample: pa.RecordBatch  # The first users in id-hash order, with every column.
    users: EmbeddingTable | None = None  # None for similar items.
    has_audience: bool = False
    lookups: dict[str, Shared[PairLookup]] = field(default_factory=dict)
    pair_counts: dict[str, int] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # The selected columns of each table.


def read_users(table: Table, options: InputOptions, audience: Table | None = None) -> EmbeddingTable:
    """Count and sample the users. They are validated later, in the pass that serves them."""
    rule_columns = select_user_rule_columns(table, options, audience)
    users = open_embeddings(table, "user", options, extra_columns=rule_columns)
    users.compute_profile(SAMPLED_USER_COUNT)
    return users


def build_user_requests(
    users: EmbeddingTable, index: ItemIndex, tables: RuleTables, options: RecommendOptions
) -> Requests:
    users.require_dimension(index.format.dimension)
    users.validate_if_sample_invalid()
    requests = Requests(users.frame, users.decoder, users.row_count, users.sample, users)
    known_users = users.ids
    if tables.audience:
        users.validate_rows()  # The serving pass validates only the audience's users.
        requests, audience_users = _restrict_to_audience(requests, users.ids, tables.audience, options)
        if not len(requests.sample) and not tables.fallback:
            raise InputError(
                f"No user of {tables.audience.label} is in {users.table.label}, so every list would be "
                f"empty. Check the tables, or give {format_option('fallback')}."
            )
        known_users = replace(
            known_users, scan_ids=lambda: keep_columns(audience_users, "id").union(users.ids.scan_ids())
        )
    exclude = options.exclude_user_column, options.exclude_item_column
    candidates = options.candidates_user_column, options.candidates_item_column
    for column, option, option_tables, given in (
        (EXCLUDED, "exclude", tables.exclude, exclude),
        (CANDIDATES, "candidates", [*filter(None, [tables.candidates])], candidates),
    ):
        if option_tables:
            interactions = open_interaction_tables(option_tables, option, given, known_users, index.ids)
            requests = add_pairs(requests, column, interactions, index, known_users)
    return requests


def build_item_requests(index: ItemIndex) -> Requests:
    """One request for each item, which excludes the item itself."""
    format = index.format
    vector = pa.list_(pa.from_numpy_dtype(format.folded_dtype))
    schema = pa.schema({"id": index.id_type, "vector": vector, EXCLUDED: pa.list_(pa.int64())})
    frame = index.scan_buckets().map(MapBatches(partial(convert_items_to_queries, format=format)), schema)
    decoder = VectorDecoder("items", format.dimension, format.folded_dtype)
    if (items := index.in_memory) is None:
        sample = _draw_sample(frame)
    else:
        rows = np.argsort(compute_hashes(items.ids))[:SAMPLED_USER_COUNT]
        bucket = pa.record_batch(items.make_run_columns(rows, np.array([0, len(rows)])))
        sample = conform_to_schema(convert_items_to_queries(bucket, format), schema)
    return Requests(frame, decoder, index.metadata.item_count, sample)


def add_item_query_rules(
    requests: Requests, index: ItemIndex, tables: RuleTables, options: SearchOptions
) -> Requests:
    """Give the `requests` of `build_item_requests` their match values, audience and exclusions."""
    if values := scan_query_item_values(tables, index, options):
        frame = requests.frame.join(values, "id", "left")
        requests = replace(requests, frame=frame, sample=_draw_sample(frame))
    if tables.audience:
        requests, _ = _restrict_to_audience(requests, index.ids, tables.audience, options)
        if not len(requests.sample):
            raise InputError(
                f"No item of {tables.audience.label} is in the index, so every list would be empty. Check "
                "the table."
            )
    if tables.exclude:
        names = {OWN_KEY if name == EXCLUDED else name: name for name in requests.frame.schema.names}
        sample = pa.record_batch({new: requests.sample[old] for new, old in names.items()})
        requests = replace(requests, frame=requests.frame.select(names), sample=sample)
        given = options.exclude_user_column, options.exclude_item_column
        columns = select_item_pair_columns(tables.exclude, given, index.metadata.id_name)
        interactions = open_interaction_tables(tables.exclude, "exclude", columns, index.ids, index.ids)
        requests = add_pairs(requests, EXCLUDED, interactions, index, index.ids)
    return requests


def _draw_sample(frame: Frame) -> pa.RecordBatch:
    return take_lowest_hashes(frame.compute_profile(SAMPLED_USER_COUNT, "id").sample, SAMPLED_USER_COUNT)


def make_role_names(role: str, count: int) -> list[str]:
    """The summary keys of `count` tables with the same `role`."""
    return [role, *(f"{role} {number}" for number in range(2, count + 1))]


def add_pairs(
    requests: Requests, column: str, sources: list[InteractionTable | None], index: ItemIndex, users: IdColumn
) -> Requests:
    opened = [table for table in sources if table is not None]
    pairs = read_pairs(opened, index, users, requests.sample["id"])
    if pairs.frame is None:
        requests = replace(requests, lookups=requests.lookups | {column: index.engine.share(pairs.lookup)})
    else:
        lists = pairs.frame.select({"id": "id", column: "key"})
        requests = replace(requests, frame=requests.frame.join(lists, "id", "left"))
    names = make_role_names(opened[0].option, len(sources))
    columns = {name: table.columns for name, table in zip(names, sources, strict=True) if table}
    return replace(
        requests,
        sample=with_columns(requests.sample, **{column: pairs.lookup.get_item_lists(requests.sample["id"])}),
        pair_counts=requests.pair_counts | {column: pairs.read_count},
        columns=requests.columns | columns,
    )


def _restrict_to_audience(
    requests: Requests, user_ids: IdColumn, audience: Table, options: SearchOptions
) -> tuple[Requests, Frame]:
    """Requests for exactly the audience's users, and a frame of those users."""
    values = match.select_audience_columns(audience, get_matches(options))
    given = options.audience_id_column
    role = "user" if requests.users else "item"
    id_name = select_id_column(audience, role, "audience_id_column", given, user_ids.name, values.values())
    rows = scan_with_ids(audience, id_name, values, user_ids)
    raw_ids = scan_with_ids(audience, id_name, {})
    conversion = user_ids.make_conversion(audience, id_name)
    user_ids.check_rounding(combine_chunks(rows.head(SAMPLE_ROW_COUNT)["id"]), conversion)
    if raw_ids.schema.field("id").type != rows.schema.field("id").type:
        convert = partial(select_unconvertible_ids, conversion=conversion)
        if invalid_ids := raw_ids.map(MapBatches(convert), raw_ids.schema).head(5)["id"].to_pylist():
            raise InputError(
                f"{invalid_ids} in {audience.label} cannot be ids of {user_ids.label}. Check the table."
            )
    audience_users = rows.group_by("id")
    if values:
        merge = MapBatches(partial(match.merge_audience_values, label=audience.label))
        audience_users = audience_users.map(merge, rows.schema)
    if not (count := audience_users.count()):
        raise InputError(f"There are no {role}s in {audience.label}. Check the job that writes it.")
    sample = _draw_sample(requests.frame.join(audience_users, "id", "inner"))
    columns = requests.columns | {"audience": {"id": id_name}}
    frame = audience_users.join(requests.frame, "id", "left")
    requests = replace(
        requests, frame=frame, user_count=count, sample=sample, has_audience=True, columns=columns
    )
    return requests, audience_users
