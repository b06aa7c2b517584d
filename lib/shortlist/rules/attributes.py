"""Item attributes: applies the item filter, and reads the copied columns and those of `match` and `cap`."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import as_single_batch
from shortlist.columnar.types import conform_to_schema
from shortlist.columnar.values import HASH_LIST_TYPE
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches, TaskCounters, run_chain
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.inputs.columns import resolve_column, select_id_column
from shortlist.inputs.id_columns import check_no_duplicate_ids, scan_with_ids
from shortlist.options import (
    InputOptions,
    RecommendOptions,
    SearchOptions,
    get_matches,
    list_item_rule_columns,
)
from shortlist.rules import cap, list_limit, match, tasks
from shortlist.rules.columns import (
    COPIED_COLUMNS,
    GROUPS,
    LIST_LIMIT,
    MATCH_COLUMNS,
    get_copied_fields,
    resolve_compared_column,
)

# Attributes exist three times at the peak: as read, concatenated, and gathered in index order.
_ATTRIBUTE_COPIES = 3
_HASH_BYTES = 8
_ITEM_ATTRIBUTE_BYTES = 96  # An item's key, its entry in the table that joins it to the index, and offsets.


@dataclass(frozen=True)
class RuleTables:
    """`indexed` is the table that the index was just built from; `items`, if given, is a newer one."""

    indexed: Table | None = None
    items: Table | None = None
    exclude: tuple[Table, ...] = ()
    candidates: Table | None = None
    audience: Table | None = None
    fallback: Table | None = None


@dataclass(frozen=True)
class ItemAttributes:
    """The rule columns of the items that pass the filter. The broadcast join also has them `in_memory`."""

    label: str
    id_name: str
    frame: Frame
    in_memory: pa.RecordBatch | None
    text_matches: tuple[bool, ...]
    copied_fields: tuple[pa.Field, ...]
    max_groups_per_item: int
    match_hashes: dict[str, np.ndarray] = field(repr=False)  # The sorted hashes of each match column.


class _RuleColumns(NamedTuple):
    table: Table  # With the item filter applied.
    id_name: str
    copied_names: list[str]
    frame: Frame  # `id` and the rule columns, before hashing.


def _open_rule_columns(tables: RuleTables, index: ItemIndex, options: SearchOptions) -> _RuleColumns | None:
    table = tables.items or tables.indexed
    has_rules = options.item_filter or list_item_rule_columns(options)
    if table is None and has_rules:
        raise InputError(
            "These options read the items' columns, which the index does not keep. Give the current item "
            f"table with {format_option('items')}."
        )
    if table is None or not (tables.items or has_rules):
        return None

    vector = [name for name in table.schema.names if name == index.metadata.columns.get("vector")]
    id_name = select_id_column(
        table, "item", "item_id_column", options.item_id_column, index.metadata.columns.get("id"), vector
    )
    columns = {GROUPS: resolve_compared_column(table, options.cap_by, "cap_by")} if options.cap_by else {}
    columns |= match.select_item_columns(table, get_matches(options))
    if options.max_lists_column:
        columns[LIST_LIMIT] = list_limit.resolve_limit_column(table, options.max_lists_column)
    copied = [resolve_column(table, name, "item_columns") for name in options.item_columns]
    columns |= COPIED_COLUMNS.assign_names(copied)
    passing = table.where(index.engine, options.item_filter, "the item filter")
    frame = scan_with_ids(passing, id_name, columns, index.ids if tables.items else None)
    return _RuleColumns(passing, id_name, copied, frame)


def scan_query_item_values(tables: RuleTables, index: ItemIndex, options: SearchOptions) -> Frame | None:
    """The `id` and the query-side match columns of the items, including those that fail the item filter."""
    if not get_matches(options) or (opened := _open_rule_columns(tables, index, options)) is None:
        return None
    table = tables.items or tables.indexed
    assert table is not None
    columns = match.select_user_columns(table, get_matches(options), tables.audience)
    return scan_with_ids(table, opened.id_name, columns, index.ids if tables.items else None)


def estimate_rule_bytes(tables: RuleTables, index: ItemIndex, options: SearchOptions) -> int:
    """An upper bound on the peak memory that the item columns of the rules add to `index.size_bytes`."""
    if not list_item_rule_columns(options) or (opened := _open_rule_columns(tables, index, options)) is None:
        return 0
    counters = opened.frame.map(tasks.measure_columns, opened.frame.schema, has_counters=True).run()
    value_counts = Counter(counters.get_counts_by_name("values"))
    item_count = counters.counts["rows"]
    return (
        _ITEM_ATTRIBUTE_BYTES * item_count * len(opened.frame.schema.names[1:])
        + _ATTRIBUTE_COPIES * (counters.counts["copied bytes"] + _HASH_BYTES * value_counts.total())
        + cap.BYTES_PER_GROUP_VALUE * value_counts[GROUPS]
        + match.estimate_index_bytes(
            get_matches(options), value_counts, item_count, index.format.folded_dimension
        )
    )


def read_attributes(
    tables: RuleTables, index: ItemIndex, users: pa.Schema, options: SearchOptions, in_memory: bool
) -> ItemAttributes | None:
    """None if every item of the index is eligible, and no rule reads their columns."""
    if (opened := _open_rule_columns(tables, index, options)) is None:
        return None
    table, id_name, copied, raw = opened
    if tables.items:
        ids = scan_with_ids(tables.items, id_name, {}, index.ids)
        check_no_duplicate_ids(ids.compute_profile(0, "id"), table.label, format_option("items_where"))

    text_matches = match.find_text_matches(users, raw.schema)
    encode = partial(tasks.encode_attributes, text_matches=text_matches)
    types = dict.fromkeys(raw.schema.names[1:], HASH_LIST_TYPE)
    types |= {
        name: raw.schema.field(name).type
        for name in types
        if name.startswith((COPIED_COLUMNS.prefix, LIST_LIMIT))
    }
    frame = raw.map(MapBatches(encode), pa.schema({"key": pa.int64(), **types}))
    batch = None
    if in_memory:
        # Hashed batch by batch, so that the text of a whole column is never in memory.
        batches = [conform_to_schema(encode(rows), frame.schema) for rows in raw.stream()]
        counters = TaskCounters()
        list(run_chain([tasks.profile_attributes], iter(batches), counters))
        batch = as_single_batch(pa.Table.from_batches(batches, frame.schema))
    else:
        counters = frame.map(tasks.profile_attributes, frame.schema, has_counters=True).run()
    if not counters.counts["items"] and not raw.count():
        raise table.make_no_rows_error()
    max_groups = int(max(counters.get_counts_by_name("groups"), default=0))
    if options.cap_by and counters.counts["items"]:
        cap.check_groups_exist(max_groups, options.cap_by, table.label)
    hashes = match.merge_hashes(counters.attachments, MATCH_COLUMNS.filter_names(types))
    fields = get_copied_fields(raw.schema, copied)
    return ItemAttributes(table.label, id_name, frame, batch, text_matches, fields, max_groups or 1, hashes)


def check_matches_overlap(
    engine: Engine, users: Frame, sample: pa.RecordBatch, attributes: ItemAttributes, options: SearchOptions
) -> None:
    """Raise InputError for a match in which no user shares a value with an item."""
    for index, spec in enumerate(get_matches(options)):
        if spec[2] and options.item_filter:  # The filter may have removed all that a negated match blocks.
            continue
        name = MATCH_COLUMNS.get_name(index)
        hashes = engine.share(attributes.match_hashes[name])
        match.check_overlap(
            spec, name, attributes.text_matches[index], users, sample, hashes, attributes.label
        )


def select_user_rule_columns(table: Table, options: InputOptions, audience: Table | None) -> dict[str, str]:
    """The match columns and copied columns to read from the user `table`."""
    names = options.user_columns if isinstance(options, RecommendOptions) else ()
    copied = COPIED_COLUMNS.assign_names(resolve_column(table, name, "user_columns") for name in names)
    return match.select_user_columns(table, get_matches(options), audience) | copied
