"""The profile of an output: how often each item is listed, and a sample of the lists.

Queries are sampled by id hash, so consecutive runs sample the same ones.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_single_batch, find_run_bounds, make_list_array
from shortlist.columnar.ids import compute_hashes
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.table import Table
from shortlist.errors import InputError
from shortlist.joins.interface import JoinInput
from shortlist.joins.layout import OutputLayout
from shortlist.results.summary import Summary
from shortlist.results.tasks import SAMPLE_DEPTH, ListProfiler, SampleBounds, compute_fingerprints

SAMPLED_WARM_USERS = 1_000
MAX_SAMPLED_LISTS = 4_000  # Including those of cold users.
FULL_LIST_ENTRIES = 20_000  # Entries of the lists that are sampled in full, if that is at least:
MIN_FULL_LISTS = 10
INTEGER_ID_LISTS = 250
BYTES_PER_COUNT = 32  # Of one task's count of one item, in transit to the driver.


@dataclass(frozen=True)
class ListSample:
    """The non-empty lists within `bounds`, in rank order. Independent of the layout and of the id types."""

    bounds: SampleBounds
    query_hashes: np.ndarray  # (lists,), sorted.
    lists: pa.ListArray  # Item fingerprints, for each of `query_hashes`.
    integer_ids: pa.ListArray  # The leading item ids of the first `INTEGER_ID_LISTS` lists, if integers.

    def get_lists(self, query_hashes: np.ndarray, depth: int) -> pa.ListArray:
        """The first `depth` items of each query, or null for a query that is not in the sample."""
        indices = pc.index_in(pa.array(query_hashes), pa.array(self.query_hashes))
        return pc.list_slice(self.lists, 0, depth).take(indices)


class Baseline(NamedTuple):
    """The previous output, which a run is compared with."""

    summary: Summary
    sample: ListSample


class ListProfile(NamedTuple):
    counts: pa.RecordBatch  # `item` and `count`, by descending count.
    entries: pa.RecordBatch  # `query`, `item` and `score` of the sampled lists, by query hash and rank.
    sample: ListSample


def create_profiler(join_input: JoinInput) -> ListProfiler:
    """The profiler of this join's output rows."""
    user_count = join_input.requests.user_count
    max_hash = _compute_hash_bound(MAX_SAMPLED_LISTS / user_count)
    warm_hashes = np.sort(join_input.sample["hash"].to_numpy())
    if len(warm_hashes) > SAMPLED_WARM_USERS:
        max_hash = min(max_hash, int(warm_hashes[SAMPLED_WARM_USERS - 1]))
    full_list_count = max(FULL_LIST_ENTRIES / join_input.options.k, MIN_FULL_LISTS)
    bounds = SampleBounds(max_hash, min(max_hash, _compute_hash_bound(full_list_count / user_count)))
    layout = join_input.context.layout
    return ListProfiler(layout.query_id_field, layout.item_id_field, layout.is_long, bounds)


def _compute_hash_bound(share: float) -> int:
    """The int64 below which `share` of all hashes lie."""
    return min(int((2 * share - 1) * 2**63), 2**63 - 1)


def can_collect_counts(engine: Engine, entry_count: int) -> bool:
    """Whether the driver can hold the counts of all tasks at once, even if no task sees an item twice."""
    return entry_count * BYTES_PER_COUNT <= engine.resources.collect_bytes


def merge_profile(profiler: ListProfiler, parts: Iterable[pa.RecordBatch]) -> ListProfile:
    rows = as_single_batch(pa.Table.from_batches(profiler.sum_counts(parts), profiler.schema))
    counts = (
        rows.select(["item", "count"]).drop_null().sort_by([("count", "descending"), ("item", "ascending")])
    )
    entries = rows.filter(rows["count"].is_null())
    hashes = compute_hashes(entries["query"])
    order = np.lexsort((entries["rank"].to_numpy(), hashes))
    entries = entries.take(order)
    offsets = find_run_bounds(hashes[order])
    lists = make_list_array(np.diff(offsets), compute_fingerprints(entries["item"]))
    integer_ids = pa.nulls(len(lists), pa.list_(pa.int64()))
    if pa.types.is_integer(profiler.item_field.type):
        id_lists = make_list_array(np.diff(offsets), entries["item"].cast(pa.int64()))[:INTEGER_ID_LISTS]
        leading_ids = pc.list_slice(id_lists, 0, SAMPLE_DEPTH)
        integer_ids = pa.concat_arrays([leading_ids, integer_ids[len(leading_ids) :]])
    sample = ListSample(profiler.bounds, hashes[order][offsets[:-1]], lists, integer_ids)
    return ListProfile(counts, entries, sample)


def read_profile(engine: Engine, profiler: ListProfiler, table: Table, entry_count: int) -> ListProfile:
    """Profile a written output, whose layout and id types may differ from those of `profiler`."""
    table = declare_json_schema(engine, table, profiler.query_field, profiler.item_field)
    is_long = "recommendations" not in table.schema.names
    names = [
        profiler.query_field.name,
        *([profiler.item_field.name, "rank", "score"] if is_long else ["recommendations"]),
    ]
    rows = table.scan({name: name for name in names})
    item_field = rows.schema[1] if is_long else rows.schema[1].type.value_type.field("item_id")
    profiler = ListProfiler(rows.schema[0], item_field, is_long, profiler.bounds)
    parts = rows.map(profiler.compute_profile, profiler.schema)
    if engine.name == "spark" and not can_collect_counts(engine, entry_count):  # The local engine streams.
        parts = parts.shuffle(engine.resources.cores, ["item"]).map(profiler.sum_counts, profiler.schema)
    profile = merge_profile(profiler, parts.stream())
    if (read_count := profile.counts["count"].to_numpy().sum()) != entry_count:
        raise InputError(
            f"Found {read_count:,} recommendations in {table.label}, where {entry_count:,} were written."
        )
    return profile


def declare_json_schema(engine: Engine, table: Table, query_field: pa.Field, item_field: pa.Field) -> Table:
    """Give a JSON Lines output, which stores no types, these id types. Other formats are unchanged."""
    if not table.files or not table.files.data_files[0].file.name.endswith(".json"):
        return table
    is_empty = not any(part.size for part in table.files.data_files)
    layout = OutputLayout(is_empty or "recommendations" not in table.schema.names, query_field, item_field)
    return Table.from_files(engine, replace(table.files, declared_schema=layout.schema))
