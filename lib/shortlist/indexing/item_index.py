"""An index of items: in the driver's memory, or as a frame of bucket rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, keep_columns
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError, format_command, format_option
from shortlist.indexing import tasks
from shortlist.indexing.tasks import IndexedItems
from shortlist.indexing.vector_format import VectorFormat
from shortlist.inputs.id_columns import IdColumn
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.options import ModelOptions


@dataclass(frozen=True)
class IndexMetadata:
    """What is known about an index without reading its tables. Plain JSON values, kept in the manifest."""

    item_count: int
    zero_item_count: int
    fitted_item_count: int
    model_version: str | None
    parameters: dict[str, Any]
    item_norms: dict[str, list[float]]
    columns: dict[str, str] = field(default_factory=dict)  # The source table's `id` and `vector` columns.
    id_name: str | None = None  # The item id column's name in interaction tables.
    rejected_counts: dict[str, int] = field(default_factory=dict)
    # Items added, changed or deleted since the last fit or drift measurement.
    unmeasured_change_count: int = 0


@dataclass(frozen=True, eq=False)
class ItemIndex:
    """One of `in_memory` and `bucket_rows` is given. Unless `stored`, each read rebuilds the rows."""

    engine: Engine
    partitioner: Partitioner
    format: VectorFormat
    metadata: IndexMetadata
    id_type: pa.DataType
    in_memory: IndexedItems | None = None
    bucket_rows: Frame | None = None
    is_stored: bool = True
    shared_shards: dict[str, Any] | None = None  # If it is searched many times: its shared shard, by engine.
    stored_codes: Frame | None = None  # Each item's `id` and `code`, if an update can reuse them.

    @property
    def size_bytes(self) -> int:
        """Bytes in memory while it is searched."""
        return self.metadata.item_count * self.format.item_bytes

    def load_items(self) -> IndexedItems:
        if self.in_memory is not None:
            return self.in_memory
        return IndexedItems.from_bucket_rows(
            self.scan_buckets().stream(self.size_bytes), self.format, self.metadata.item_count
        )

    def load_into_memory(self) -> "ItemIndex":
        if self.in_memory is not None:
            return self
        return replace(self, in_memory=self.load_items(), bucket_rows=None, stored_codes=None)

    def persist_for_run(self) -> "ItemIndex":
        """The index with its bucket rows persisted until the run ends."""
        if self.is_stored:
            return self
        return replace(self, bucket_rows=self.engine.persist(self.scan_buckets()), is_stored=True)

    def materialize(self) -> "ItemIndex":
        """The index with its bucket rows cached beyond this run, if the engine supports that."""
        if self.is_stored or (cached := self.scan_buckets().materialize()) is None:
            return self
        return replace(self, bucket_rows=cached[0], is_stored=True)

    def scan_buckets(self) -> Frame:
        """Bucket rows: see `indexing.tasks`."""
        if self.bucket_rows is not None:
            return self.bucket_rows
        items = self.load_items()
        schema = tasks.make_bucket_schema(self.id_type)
        if self.engine.name != "local":
            return self.engine.create_frame(items.to_bucket_rows(), schema)
        # Each thread gathers one batch of vectors at a time, so no second copy of them is allocated.
        buckets = self.engine.create_frame(items.group_by_bucket(), tasks.BUCKET_INDICES_SCHEMA)
        return buckets.map(MapBatches(items.gather_bucket_rows), schema)

    def scan_bucket_assignments(self) -> Frame:
        """Each item's `id`, `key` and `bucket`."""
        schema = pa.schema({"id": self.id_type, "key": pa.int64(), "bucket": pa.int64()})
        if (items := self.in_memory) is not None:
            return self.engine.create_frame(
                [pa.record_batch([items.ids, items.keys, items.labels], schema)], schema
            )
        return keep_columns(self.scan_buckets(), "bucket", "size", "ids", "keys").map(
            MapBatches(tasks.list_bucket_assignments), schema
        )

    @property
    def ids(self) -> IdColumn:
        array = self.in_memory.ids if self.in_memory else None
        return IdColumn("the index", self.metadata.id_name, self.id_type, self.scan_bucket_assignments, array)

    def check_options(self, options: ModelOptions) -> None:
        """Raise InputError if `options` has another metric or model version than the index."""
        metric = self.partitioner.space.metric
        version = self.metadata.model_version
        if "metric" in options.model_fields_set and options.metric != metric:
            raise InputError(
                f"The index was built for the {metric} metric, not {options.metric}. "
                f"Remove {format_option('metric')}, or rebuild it with {format_command('build-index')}."
            )
        if options.model_version not in (None, version):
            built = "without a model version" if version is None else f"for model version {version!r}"
            raise InputError(
                f"The index was built {built}, but this run is for {options.model_version!r}. Vectors of "
                f"different models cannot be compared: run {format_command('build-index')} on this model's "
                f"items, with {format_option('model_version')}."
            )
