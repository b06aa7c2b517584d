"""Counts the items of output rows and samples their lists, in one pass.

The pass gives rows of two types. A *count* has `item` and `count`. An *entry* of a sampled list has `item`,
`query`, `rank` and `score`, and a null `count`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    Batches,
    as_numpy_mask,
    as_single_batch,
    compute_offsets,
    encode_blobs,
    get_list_sizes,
    get_parent_indices,
)
from shortlist.columnar.ids import compute_hashes
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.indexing.vector_format import VectorFormat

SAMPLE_DEPTH = 10  # Leading entries that every sampled list keeps.
MAX_PENDING_COUNTS = 500_000  # Rows of partial counts that accumulate before they are summed.


class SampleBounds(NamedTuple):
    """The highest id hashes of the sampled queries, and of those whose list is kept beyond `SAMPLE_DEPTH`."""

    max_hash: int
    max_full_list_hash: int

    def get_max_hash(self, depth: int) -> int:
        return self.max_hash if depth <= SAMPLE_DEPTH else self.max_full_list_hash


class PartialProfile(NamedTuple):
    """The counter attachment of `ListProfiler.attach_profile`: counts or entries, without null columns."""

    rows: pa.RecordBatch


@dataclass(frozen=True)
class ListProfiler:
    """Tasks on output rows, which have the nested `recommendations`, or one entry in each row."""

    query_field: pa.Field
    item_field: pa.Field
    is_long: bool
    bounds: SampleBounds

    @property
    def schema(self) -> pa.Schema:
        types = {"item": self.item_field.type, "count": pa.int64(), "query": self.query_field.type}
        return pa.schema(types | {"rank": pa.int64(), "score": pa.float64()})

    def attach_profile(self, batches: Batches) -> TaskOutputs:
        """Pass the rows through unchanged, and attach their counts and entries to the counters."""
        counters = TaskCounters()
        counts = CountAccumulator()
        for batch in batches:
            counts.add(self._count_items(batch))
            counters.attachments.append(PartialProfile(self._sample_entries(batch)))
            yield batch
        counters.attachments += map(PartialProfile, counts.get_totals())
        yield counters

    def compute_profile(self, batches: Batches) -> Batches:
        """Replace the rows with their counts and entries."""
        steps = (self._count_items, self._sample_entries)
        return self.sum_counts(step(batch) for batch in batches for step in steps)

    def sum_counts(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """The entries unchanged, and then one count for each item. Memory is linear in the item count."""
        counts = CountAccumulator()
        for batch in (conform_to_schema(batch, self.schema) for batch in batches):
            is_count = as_numpy_mask(batch["count"].is_valid())
            yield batch.filter(~is_count)
            counts.add(batch.select(["item", "count"]).filter(is_count))
        yield from (conform_to_schema(totals, self.schema) for totals in counts.get_totals())

    def _count_items(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        items = (
            batch[self.item_field.name]
            if self.is_long
            else batch["recommendations"].flatten().field("item_id")
        )
        counted = pc.value_counts(items.drop_null())
        return pa.record_batch({"item": counted.field("values"), "count": counted.field("counts")})

    def _sample_entries(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        query_ids = batch[self.query_field.name]
        if self.is_long:  # Each distinct id is hashed once.
            encoded = query_ids.dictionary_encode(null_encoding="encode")
            hashes = compute_hashes(encoded.dictionary)[encoded.indices.to_numpy()]
        else:
            hashes = compute_hashes(query_ids)
        indices = np.flatnonzero(hashes <= self.bounds.max_hash)
        if self.is_long:
            entries = batch.select([self.item_field.name, "rank", "score"]).take(indices)
            items, ranks, scores = entries.columns
            ranks = ranks.to_numpy()
        else:
            lists = batch["recommendations"].take(indices)
            sizes = get_list_sizes(lists)
            list_indices = get_parent_indices(sizes)
            indices = indices[list_indices]
            items = lists.flatten().field("item_id")
            ranks = np.arange(1, len(indices) + 1) - compute_offsets(sizes)[list_indices]
            scores = lists.flatten().field("score")
        sampled = pa.record_batch(
            {"item": items, "query": query_ids.take(indices), "rank": ranks, "score": scores}
        )
        return sampled.filter((ranks <= SAMPLE_DEPTH) | (hashes[indices] <= self.bounds.max_full_list_hash))


class CountAccumulator:
    """Sums batches of `item` and `count` by item."""

    def __init__(self) -> None:
        self._parts: list[pa.RecordBatch] = []

    def add(self, counts: pa.RecordBatch) -> None:
        self._parts.append(counts)
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]) + MAX_PENDING_COUNTS:
            self._parts = self.get_totals()

    def get_totals(self) -> list[pa.RecordBatch]:
        """One batch, or none if nothing was added."""
        if not self._parts:
            return []
        rows = as_single_batch(pa.Table.from_batches(self._parts))
        encoded = rows["item"].dictionary_encode()
        counts = np.bincount(encoded.indices.to_numpy(), rows["count"].to_numpy(), len(encoded.dictionary))
        return [pa.record_batch({"item": encoded.dictionary, "count": counts.astype(np.int64)})]


def compute_fingerprints(ids: pa.Array) -> np.ndarray:
    """The low 32 bits of each id's hash, which does not depend on the id's type."""
    return compute_hashes(ids).astype(np.int32)


def find_fingerprints(ids: pa.Array, fingerprints: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The indices and the fingerprints of the `ids` that have one of `fingerprints`."""
    all_fingerprints = compute_fingerprints(ids)
    indices = np.flatnonzero(as_numpy_mask(pc.is_in(pa.array(all_fingerprints), fingerprints)))
    return indices, all_fingerprints[indices]


def select_bucket_items(
    buckets: pa.RecordBatch, format: VectorFormat, fingerprints: pa.Array
) -> pa.RecordBatch:
    """The `fingerprint` and the stored `row`, as bytes, of the items that have one of `fingerprints`."""
    indices, found = find_fingerprints(buckets["ids"].flatten(), fingerprints)
    blobs = encode_blobs(format.read_rows(buckets["vectors"])[indices], np.arange(len(indices) + 1))
    return pa.record_batch({"fingerprint": found, "row": blobs})


def filter_by_values(batch: pa.RecordBatch, column: str, values: pa.Array) -> pa.RecordBatch:
    return batch.filter(as_numpy_mask(pc.is_in(batch[column], values)))
