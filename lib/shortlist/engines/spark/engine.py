"""The Spark engine."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from shortlist.dataflow.engine import Partition, Resources
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import Shared
from shortlist.engines.local import delta
from shortlist.engines.local.engine import LocalEngine
from shortlist.engines.local.frame import LocalFrame
from shortlist.engines.spark import compat
from shortlist.engines.spark.catalog_table import CatalogTable
from shortlist.engines.spark.data_types import to_arrow_type
from shortlist.engines.spark.errors import get_first_line, translate_spark_errors
from shortlist.engines.spark.files import filesystems, reading
from shortlist.engines.spark.frame import RANGE_SCHEMA, SparkFrame
from shortlist.engines.spark.internals import list_scanned_files
from shortlist.engines.spark.launch.session import require_delta
from shortlist.engines.spark.resources import compute_resources, get_executor_heap_bytes
from shortlist.engines.spark.sharing import SharedFile
from shortlist.engines.spark.worker import take_batches
from shortlist.errors import InputError
from shortlist.storage.filesets import FileSet
from shortlist.storage.locations import Location

T = TypeVar("T")


class SparkEngine:
    """Implements `dataflow.engine.Engine`."""

    name = "spark"

    def __init__(self, spark: SparkSession) -> None:
        if compat.is_connect(spark) and compat.SERIES == "3.5":
            raise InputError(
                "Through Spark Connect, Shortlist needs Spark 4.0 or later. On 3.5, use a classic session."
            )
        if find_spec("pandas") is None:
            raise InputError("Spark's mapInArrow requires pandas on the driver. Run: pip install pandas")
        self.spark = spark
        self._shared: list[Shared[Any]] = []
        self._persisted: list[DataFrame] = []

    @cached_property
    def resources(self) -> Resources:
        return compute_resources(self.spark)

    def resolve_location(self, address: str) -> Location:
        return filesystems.resolve_location(self.spark, address)

    def read_files(self, files: FileSet, columns: Sequence[str]) -> SparkFrame:
        schema = files.project_schema(columns)
        driver_frame = self._read_on_driver(files, columns)
        if reading.can_read_natively(files, schema, get_executor_heap_bytes(self.spark)):
            frame = self._create_frame(partial(reading.read_natively, self.spark, files, schema), schema)
        else:
            source, source_schema, task = reading.read_with_arrow(self.spark, files, schema)
            frame = self._create_frame(lambda: source, source_schema).map(task, schema)
        get_splits = partial(reading.list_splits, files) if files.root.is_local else None
        return replace(frame, driver_frame=driver_frame, row_count=files.row_count, get_splits=get_splits)

    def open_delta(self, location: Location, version: int, label: str) -> Table:
        require_delta(self.spark, label)
        if location.is_local:  # Delta's own reader runs extra jobs for each action, and has no driver frame.
            with suppress(Exception):  # Spark reads what deltalake cannot. Its errors have no base class.
                files = delta.get_plain_files(delta.load_table(location, version), location, label)
                if files and files.data_files:
                    return Table.from_files(self, files)
        try:
            frame = self.spark.read.format("delta").option("versionAsOf", version).load(location.uri)
            return self.wrap_dataframe(frame, label)
        except PySparkException as error:
            raise InputError(f"Cannot read {label} as Delta: {get_first_line(error)}") from None

    def wrap_dataframe(self, frame: DataFrame, label: str) -> Table:
        schema = pa.schema((field.name, to_arrow_type(field.dataType)) for field in frame.schema)
        uris = None if compat.is_connect(self.spark) else list_scanned_files(frame)
        files = reading.open_local_files(uris or [], label)

        def read_columns(columns: list[str]) -> SparkFrame:
            rows = SparkFrame.from_dataframe(frame, columns, self.resources.collect_bytes)
            with suppress(InputError):  # Spark fills in a column that some files lack.
                driver_frame = files and self._read_on_driver(files, columns)
                if driver_frame and driver_frame.schema == rows.schema:
                    return replace(rows, driver_frame=driver_frame)
            return rows

        return Table(label, lambda: schema, read_columns, is_file_scan=uris is not None)

    def open_catalog_table(self, address: str, as_of: datetime | None, label: str) -> Table:
        table = CatalogTable.parse(self.spark, address)
        if not table.exists():
            raise InputError(
                f"Cannot find {label} in the catalog. Check its name, and Spark's metastore settings."
            )
        dataframe, version, location = table.read_pinned(as_of, label)
        return replace(self.wrap_dataframe(dataframe, label), version=version, location=location)

    def require_delta(self, table: Location) -> None:
        require_delta(self.spark, str(table))

    def commit_delta(self, rows: Frame, table: Location, partition: Partition | None, metadata: str) -> None:
        frame = cast(SparkFrame, rows).dataframe
        if partition:
            column, value = partition
            writer = frame.withColumn(column, F.lit(value)).write.partitionBy(column)
            writer = writer.option("replaceWhere", f"{column} = DATE'{value}'")
        else:
            writer = frame.write.option("overwriteSchema", True)
        with translate_spark_errors():
            writer.option("userMetadata", metadata).save(table.uri, "delta", "overwrite")

    def create_frame(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> SparkFrame:
        batches = list(batches)
        partition_count = max(min(len(batches), self.resources.cores), 1)
        get_indices = partial(self.spark.range, len(batches), numPartitions=partition_count)
        task = partial(take_batches, shared_batches=self.share(batches))
        frame = self._create_frame(get_indices, RANGE_SCHEMA).map(task, schema)
        return replace(frame, driver_frame=self._driver_engine.create_frame(batches, schema))

    def persist(self, frame: Frame) -> Frame:
        with suppress(PySparkException):  # Some servers do not support caching.
            self._persisted.append(cast(SparkFrame, frame).dataframe.persist(StorageLevel.DISK_ONLY))
        return cast(SparkFrame, frame).flush_tasks()

    def share(self, value: T) -> Shared[T]:
        shared = SharedFile(self.spark, value)
        self._shared.append(shared)
        return shared

    @contextmanager
    def resource_scope(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._persisted:
                self._persisted.pop().unpersist()
            while self._shared:
                self._shared.pop().release()

    def retain_shared(self, shared: Shared[Any], referent: object) -> None:
        self._shared.remove(shared)
        weakref.finalize(referent, shared.release)

    def get_task_progress(self) -> tuple[int, int]:
        if compat.is_connect(self.spark):
            return 0, 0
        tracker = self.spark.sparkContext.statusTracker()
        stages = list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds())))
        return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)

    @cached_property
    def _driver_engine(self) -> LocalEngine:
        return LocalEngine(self.resources.threads)

    def _read_on_driver(self, files: FileSet, columns: Sequence[str]) -> LocalFrame | None:
        """Return the `SparkFrame.driver_frame` of `files`, or None if they are remote or large."""
        is_small = sum(part.size for part in files.data_files) <= self.resources.index_bytes
        return self._driver_engine.read_files(files, columns) if files.root.is_local and is_small else None

    def _create_frame(self, get_source: Callable[[], DataFrame], schema: pa.Schema) -> SparkFrame:
        return SparkFrame(self.spark, self.resources.collect_bytes, schema, cache(get_source), schema)
