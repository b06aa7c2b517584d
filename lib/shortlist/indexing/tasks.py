"""Items to bucket rows, and bucket rows back to items.

A bucket row has `bucket` (its label), `size`, and for its items `ids`, `keys` (see `columnar.ids`) and
`vectors` (stored rows, as one binary value). An item before bucketing has `id`, and a stored row in `vector`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    Batches,
    as_lists,
    as_single_batch,
    combine_chunks,
    compute_offsets,
    encode_blobs,
    find_run_bounds,
    get_list_sizes,
    with_columns,
)
from shortlist.columnar.ids import compute_hashes, compute_keys
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.indexing.vector_format import VectorFormat
from shortlist.ivf.index.space import find_zero_vectors
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.partitioning.prefixes import assign_bucket_labels

BATCH_BYTES = 8 << 20
BUCKET_INDICES_SCHEMA = pa.schema({"bucket": pa.int64(), "indices": pa.list_(pa.int64())})


def make_item_runs_schema(id_type: pa.DataType, **first: pa.DataType) -> pa.Schema:
    return pa.schema(first | {"ids": pa.list_(id_type), "keys": pa.list_(pa.int64()), "vectors": pa.binary()})


def make_bucket_schema(id_type: pa.DataType) -> pa.Schema:
    return make_item_runs_schema(id_type, bucket=pa.int64(), size=pa.int64())


@dataclass(frozen=True)
class IndexedItems:
    """Indexed items in memory, in any order."""

    ids: pa.Array
    keys: np.ndarray  # (items,) int64
    labels: np.ndarray  # (items,) int64 bucket labels
    rows: np.ndarray  # (items, VectorFormat.width)
    codes: np.ndarray | None = None  # (items, bits / 8) uint8, if an update already has them

    @classmethod
    def from_bucket_rows(cls, buckets: Iterable[pa.RecordBatch], format: VectorFormat, count: int) -> Self:
        """From bucket rows that hold `count` items. Only one batch of them is held at a time."""
        rows = np.empty((count, format.width), format.dtype)
        parts = []
        filled = 0
        for batch in buckets:
            batch_rows = format.read_rows(batch["vectors"])
            rows[filled : filled + len(batch_rows)] = batch_rows
            filled += len(batch_rows)
            parts.append(list_bucket_assignments(batch))
        ids, keys, labels = map(combine_chunks, pa.Table.from_batches(parts).columns)
        return cls(ids, keys.to_numpy(), labels.to_numpy(), rows[:filled])

    def to_bucket_rows(self) -> Batches:
        """Bucket rows, in batches of about `BATCH_BYTES`."""
        return map(self.gather_bucket_rows, self.group_by_bucket())

    def group_by_bucket(self) -> Batches:
        """Each bucket's label and item indices, in the batches of `to_bucket_rows`."""
        order = np.lexsort((self.keys, self.labels))
        bounds = find_run_bounds(self.labels[order])
        batches = bounds[:-1] * self.rows.shape[1] * self.rows.itemsize // BATCH_BYTES
        for first, last in pairwise(find_run_bounds(batches)):
            offsets = bounds[first : last + 1] - bounds[first]
            rows = order[bounds[first] : bounds[last]]
            labels = self.labels[rows[offsets[:-1]]]
            yield pa.record_batch([labels, pa.ListArray.from_arrays(offsets, rows)], BUCKET_INDICES_SCHEMA)

    def gather_bucket_rows(self, buckets: pa.RecordBatch) -> pa.RecordBatch:
        """The bucket rows for a batch of `group_by_bucket`."""
        sizes = get_list_sizes(buckets["indices"]).astype(np.int64)
        columns = self.make_run_columns(buckets["indices"].flatten().to_numpy(), compute_offsets(sizes))
        return pa.record_batch({"bucket": buckets["bucket"], "size": sizes} | columns)

    def make_run_columns(self, order: np.ndarray, bounds: np.ndarray) -> dict[str, pa.Array]:
        return {
            "ids": pa.ListArray.from_arrays(bounds, self.ids.take(order)),
            "keys": pa.ListArray.from_arrays(bounds, self.keys[order]),
            "vectors": encode_blobs(self.rows[order], bounds),
        }


def measure_items(batches: Batches, partitioner: Shared[Partitioner], format: VectorFormat) -> TaskOutputs:
    """Count `zeros`, and attach each band's greatest squared length as an array."""
    counters = TaskCounters()
    for items in batches:
        vectors = format.fold_items(format.read_rows(items["vector"]))
        counters.counts["zeros"] += int(find_zero_vectors(vectors).sum())
        counters.attachments = [
            np.max([partitioner.get().compute_band_max_norms(vectors), *counters.attachments], axis=0)
        ]
    yield counters


def split_by_block(
    batches: Batches, partitioner: Shared[Partitioner], format: VectorFormat, starts: np.ndarray
) -> Batches:
    """One row for each block that a batch touches. `starts` holds each block's lowest bucket key."""
    for batch in batches:
        rows = format.read_rows(batch["vector"])
        bucket_keys = partitioner.get().compute_keys(format.fold_items(rows), compute_hashes(batch["id"]))
        blocks = np.maximum(np.searchsorted(starts, bucket_keys, "right") - 1, 0)
        order = np.argsort(blocks)
        bounds = find_run_bounds(blocks[order])
        items = IndexedItems(batch["id"], compute_keys(batch["id"]), blocks, rows)
        key_lists = pa.ListArray.from_arrays(bounds, bucket_keys[order])
        columns = {"block": blocks[order][bounds[:-1]], "bucket_keys": key_lists}
        yield pa.record_batch(columns | items.make_run_columns(order, bounds))


def add_partition_index(blocks: pa.RecordBatch, partitions_per_block: float) -> pa.RecordBatch:
    indices = blocks["block"].to_numpy() * partitions_per_block
    return with_columns(blocks, partition=indices.astype(np.int32))


def split_blocks_into_buckets(
    batches: Batches, format: VectorFormat, starts: np.ndarray, bucket_size: int
) -> Batches:
    """The bucket rows of each block, the same in whatever order its pieces arrived."""
    for number, parts in split_by_column(batches, "block"):
        pieces = as_single_batch(pa.Table.from_batches(list(parts)))
        floor = int(starts[number]) if number else 0
        labels = assign_bucket_labels(pieces["bucket_keys"].flatten().to_numpy(), bucket_size, floor=floor)
        ids = pieces["ids"].flatten()
        keys = pieces["keys"].flatten().to_numpy()
        yield from IndexedItems(ids, keys, labels, format.read_rows(pieces["vectors"])).to_bucket_rows()


def split_by_column(batches: Batches, column: str) -> Iterable[tuple[int, Batches]]:
    """Batches that are sorted by an integer column, as each value and its batches."""
    runs = (
        batch[start:stop] for batch in batches for start, stop in pairwise(find_run_bounds(batch[column]))
    )
    return groupby(runs, lambda run: run[column][0].as_py())


def list_bucket_assignments(buckets: pa.RecordBatch) -> pa.RecordBatch:
    """Each item's `id`, `key` and `bucket`."""
    labels = np.repeat(buckets["bucket"].to_numpy(), buckets["size"].to_numpy())
    return pa.record_batch(
        {"id": buckets["ids"].flatten(), "key": buckets["keys"].flatten(), "bucket": labels}
    )


def convert_items_to_queries(buckets: pa.RecordBatch, format: VectorFormat) -> pa.RecordBatch:
    """Each item as a query that excludes the item itself: `id`, `vector` and `excluded`."""
    vectors = format.read_rows(buckets["vectors"])[:, : format.dimension]
    vectors = vectors.astype(format.folded_dtype, copy=False)
    keys = as_lists(buckets["keys"].flatten().to_numpy()[:, None])
    return pa.record_batch({"id": buckets["ids"].flatten(), "vector": as_lists(vectors), "excluded": keys})


def compute_item_digests(buckets: pa.RecordBatch, format: VectorFormat) -> pa.RecordBatch:
    """Each item's `key`, and a `digest` of its vector and weights that does not depend on their type."""
    rows = format.read_rows(buckets["vectors"]).astype(np.float64)
    digests = compute_hashes(encode_blobs(rows, np.arange(len(rows) + 1)))
    return pa.record_batch({"key": buckets["keys"].flatten(), "digest": digests})


def compare_digests(batches: Batches) -> TaskOutputs:
    counters = TaskCounters()
    for batch in batches:
        changed = pc.sum(pc.not_equal(batch["old"], batch["new"])).as_py() or 0
        counters.counts.update(added=batch["old"].null_count, changed=changed)
    yield counters
