"""Building an index: fit on a sample, encode the items and cut them into buckets.

Items in memory are bucketed on the driver's threads. Otherwise the executors encode them with the fitted
partitioner, and one shuffle groups adjacent bucket keys.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.columnar.ids import compute_hashes, compute_keys
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.tasks import MapBatches
from shortlist.indexing import tasks
from shortlist.indexing.histograms import compute_norm_histogram
from shortlist.indexing.item_diff import ItemDiff
from shortlist.indexing.item_index import IndexMetadata, ItemIndex
from shortlist.indexing.item_table import ItemTable
from shortlist.indexing.tasks import IndexedItems
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.ivf.index.space import find_zero_vectors
from shortlist.ivf.partitioning import build
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.partitioning.prefixes import find_prefix_starts
from shortlist.options import BuildOptions

BLOCK_BYTES = 8 << 20  # A block is cut into buckets in one piece, in memory.
PARTITION_BYTES = 32 << 20
_HISTOGRAM_ITEMS = 20_000

FIT_OPTIONS = {"metric", "buckets", "gamma", "bits", "seed", "bias_column", "boost_column"}


def build_index(
    engine: Engine,
    items: ItemTable,
    users: EmbeddingTable | None,
    options: BuildOptions,
    *,
    one_run: bool = False,
    query_count: int | None = None,
    reuse: ItemIndex | None = None,
    diff: ItemDiff | None = None,
) -> ItemIndex:
    """Index the items, tuned to a sample of the users, or else under the partitioner of the index to `reuse`.

    An index for `one_run` is never stored, so its fitting cost is limited to what that run's users amortise.
    Without `users`, the items are that run's queries. It searches `query_count` of them, by default all.
    `diff` compares `items` with `reuse`, whose stored codes then serve the unchanged items.
    """
    format = items.format
    threads = engine.resources.threads
    fit_options: dict[str, Any] = options.model_dump(include={"metric", "buckets", "gamma", "bits", "seed"})
    fit_options["threads"] = threads
    if users is not None:
        users.require_dimension(format.dimension)
        sample = format.fold_users(users.get_sample_vectors())
        fit_options["users"] = sample if len(sample) else None

    if items.ids is not None and items.rows is not None:
        vectors = format.fold_items(items.rows)
        hashes = compute_hashes(items.ids)
        codes = None
        if reuse and diff and reuse.stored_codes is not None:
            partitioner, labels, codes = diff.assign_buckets(reuse.stored_codes, vectors, hashes, threads)
        elif reuse:
            partitioner, labels = build.assign_buckets(reuse.partitioner, vectors, hashes, threads=threads)
        else:
            total_users = (query_count or (users or items.table).row_count) if one_run else None
            partitioner, labels = build.fit_and_assign(
                vectors, hashes, total_users=total_users, **fit_options
            )
        in_memory = IndexedItems(items.ids, compute_keys(items.ids), labels, items.rows, codes)
        lowest = np.argpartition(hashes, min(_HISTOGRAM_ITEMS, len(hashes)) - 1)[:_HISTOGRAM_ITEMS]
        metadata = _make_metadata(
            items, options, reuse, vectors[lowest], int(find_zero_vectors(vectors).sum())
        )
        return ItemIndex(engine, partitioner, format, metadata, items.ids.type, in_memory)

    vectors, hashes = items.draw_sample()
    partitioner = (
        reuse.partitioner if reuse else Partitioner.fit(vectors, items.table.row_count, **fit_options)
    )
    measure = partial(tasks.measure_items, partitioner=engine.share(partitioner), format=format)
    valid_rows = items.scan_valid_rows(has_counters=True)
    counters = valid_rows.map(measure, pa.schema({"id": pa.int64()}), has_counters=True).run()
    items.check_invalid_rows(counters)
    partitioner = partitioner.with_max_norms(np.max(counters.attachments, axis=0))
    metadata = _make_metadata(items, options, reuse, vectors[:_HISTOGRAM_ITEMS], counters.counts["zeros"])
    index = ItemIndex(engine, partitioner, format, metadata, items.table.ids.type, is_stored=False)

    block_items = max(BLOCK_BYTES / format.row_bytes, 4 * partitioner.bucket_size)
    sample_keys = np.sort(partitioner.compute_keys(vectors, hashes))
    starts = find_prefix_starts(sample_keys, max(1, int(block_items * len(vectors) / metadata.item_count)))
    shared = engine.share(partitioner)
    split = partial(tasks.split_by_block, partitioner=shared, format=format, starts=starts)
    cut = partial(
        tasks.split_blocks_into_buckets, format=format, starts=starts, bucket_size=partitioner.bucket_size
    )
    block_schema = tasks.make_item_runs_schema(
        index.id_type, block=pa.int64(), bucket_keys=pa.list_(pa.int64())
    )
    # A file holds consecutive blocks, so that a shard is read from few files.
    partition_count = math.ceil(metadata.item_count * format.row_bytes / PARTITION_BYTES)
    add_partition = partial(tasks.add_partition_index, partitions_per_block=partition_count / len(starts))
    bucket_rows = (
        items.scan_valid_rows()
        .map(split, block_schema)
        .map(MapBatches(add_partition), block_schema.append(pa.field("partition", pa.int32())))
        .shuffle(partition_count, ["partition", "block"], numbered=True)
        .map(cut, tasks.make_bucket_schema(index.id_type))
    )
    return replace(index, bucket_rows=bucket_rows)


def _make_metadata(
    items: ItemTable, options: BuildOptions, reuse: ItemIndex | None, sample: np.ndarray, zero_count: int
) -> IndexMetadata:
    return IndexMetadata(
        item_count=items.table.valid_row_count,
        zero_item_count=zero_count,
        fitted_item_count=reuse.metadata.fitted_item_count if reuse else items.table.valid_row_count,
        model_version=options.model_version,
        parameters=options.model_dump(include=FIT_OPTIONS),
        item_norms=compute_norm_histogram(sample),
        columns=items.table.columns,
        id_name=items.table.ids.name,
        rejected_counts=items.table.rejected_counts or {},
    )
