"""A frame backed by a Spark DataFrame, using only the API that Spark 3.5 and Spark Connect share."""

import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from shortlist.columnar.arrays import Batches
from shortlist.columnar.types import conform_to_schema, get_portable_type
from shortlist.dataflow.frame import (
    ErrorFactory,
    FrameProfile,
    JoinType,
    SplitReader,
    get_grouped_schema,
    get_joined_schema,
)
from shortlist.dataflow.tasks import Task, TaskCounters
from shortlist.engines.local.frame import LocalFrame
from shortlist.engines.spark import compat, internals, write_options
from shortlist.engines.spark.conditions import filter_in_utc
from shortlist.engines.spark.data_types import to_arrow_type, to_portable_column, to_spark_schema
from shortlist.engines.spark.errors import get_first_line, translate_spark_errors
from shortlist.engines.spark.worker import COUNTERS_COLUMN, Worker, get_installed_version, read_splits
from shortlist.storage.locations import Location

RANGE_SCHEMA = pa.schema({"id": pa.int64()})  # Of `SparkSession.range`.
_SPLITS_PER_TASK = 8
_LARGE_TYPES_KEY = "spark.sql.execution.arrow.useLargeVarTypes"


def quote_column(name: str) -> Column:
    """Return the column `name`, which may contain dots, spaces or backticks."""
    return F.col("`" + name.replace("`", "``") + "`")


@dataclass(frozen=True)
class SparkFrame:
    """Implements `dataflow.frame.Frame`. Consecutive `tasks` are deferred to share one `mapInArrow`.

    `driver_frame` reads the same rows on the driver. A small local table has one, which saves a Spark job
    for each step before the search.
    """

    spark: SparkSession
    collect_bytes: float
    schema: pa.Schema
    get_source: Callable[[], DataFrame]
    source_schema: pa.Schema
    tasks: tuple[Task, ...] = ()
    has_counters: bool = False  # Whether `dataframe` has `COUNTERS_COLUMN`.
    driver_frame: LocalFrame | None = None
    row_count: int | None = None  # If it is known without a job.
    error_factory: ErrorFactory | None = None  # For a condition that fails on a value.
    get_splits: Callable[[Sequence[str]], Sequence[SplitReader]] | None = None  # See `list_splits`.

    @classmethod
    def from_dataframe(cls, dataframe: DataFrame, names: Sequence[str], collect_bytes: float) -> Self:
        """Select the columns `names` of any DataFrame, converted to portable types."""
        types = {name: dataframe.schema[name].dataType for name in names}
        schema = pa.schema((name, get_portable_type(to_arrow_type(types[name]))) for name in types)
        columns = [to_portable_column(quote_column(name), types[name]).alias(name) for name in types]
        return cls(dataframe.sparkSession, collect_bytes, schema, lambda: dataframe.select(*columns), schema)

    @cached_property
    def dataframe(self) -> DataFrame:
        if not self.tasks:
            return self.get_source()
        schema = self.schema
        if self.has_counters:
            schema = schema.append(pa.field(COUNTERS_COLUMN, pa.binary()))
        use_large_types = compat.get_setting(self.spark, _LARGE_TYPES_KEY).lower() == "true"
        worker = Worker(self.tasks, self.source_schema, schema, use_large_types, get_installed_version())
        return self.get_source().mapInArrow(worker, to_spark_schema(schema))

    def select(self, columns: Mapping[str, str]) -> Self:
        schema = pa.schema(self.schema.field(old).with_name(new) for new, old in columns.items())
        selected = [quote_column(old).alias(new) for new, old in columns.items()]
        if self.has_counters:
            selected.append(F.col(COUNTERS_COLUMN))
        return self._with_source(
            lambda: self.dataframe.select(*selected),
            schema,
            driver_frame=self.driver_frame and self.driver_frame.select(columns),
            row_count=self.row_count,
        )

    def where(self, condition: str, error_factory: ErrorFactory) -> Self:
        try:
            filtered = filter_in_utc(self.dataframe, condition)
        except PySparkException as error:
            raise error_factory(get_first_line(error).partition(" SQLSTATE")[0]) from None
        return self._with_source(lambda: filtered, self.schema, error_factory=error_factory)

    def map(self, task: Task, schema: pa.Schema, has_counters: bool = False) -> Self:
        frame = self
        if not self.tasks and (splits := self.list_splits(self.schema.names)):
            # The Python workers read the files, which saves the JVM's conversions to rows and to Arrow.
            min_task_count = min(len(splits), self.spark.sparkContext.defaultParallelism)
            task_count = max(len(splits) // _SPLITS_PER_TASK, min_task_count)
            frame = replace(
                self,
                get_source=cache(partial(self.spark.range, len(splits), numPartitions=task_count)),
                source_schema=RANGE_SCHEMA,
                tasks=(partial(read_splits, splits=splits),),
            )
        return replace(
            frame,
            schema=schema,
            tasks=(*frame.tasks, task),
            get_splits=None,
            has_counters=self.has_counters or has_counters,
            driver_frame=self.driver_frame and self.driver_frame.map(task, schema),
            row_count=None,
        )

    def join(self, other: Self, key: str, how: JoinType, small: bool = False) -> Self:
        schema = get_joined_schema(self.schema, other.schema, key, how)

        def join_rows() -> DataFrame:
            right = F.broadcast(other.dataframe) if small else other.dataframe
            return self.dataframe.join(right, key, how).select(*map(quote_column, schema.names))

        return self._with_source(
            join_rows,
            schema,
            driver_frame=self.driver_frame
            and other.driver_frame
            and self.driver_frame.join(other.driver_frame, key, how),
            error_factory=self.error_factory or other.error_factory,
        )

    def group_by(self, key: str) -> Self:
        schema = get_grouped_schema(self.schema, key)
        names = schema.names[1:]

        def group_rows() -> DataFrame:
            rows = self.dataframe.where(quote_column(key).isNotNull())
            if not names:
                return rows.distinct()
            # One list of structs, since `collect_list` drops nulls and would misalign separate lists.
            groups = rows.groupBy(key).agg(F.collect_list(F.struct(*names)).alias("entries"))
            return groups.select(key, *(F.col("entries")[name].alias(name) for name in names))

        driver_frame = self.driver_frame and self.driver_frame.group_by(key)
        return self._with_source(group_rows, schema, driver_frame=driver_frame)

    def union(self, other: Self) -> Self:
        schema = pa.unify_schemas([self.schema, other.schema], promote_options="permissive")

        def add_empty_lists(frame: "SparkFrame") -> DataFrame:
            """Spark takes quadratic time to send Python a batch in which a list column is all null."""
            missing = (f for f in schema if pa.types.is_list(f.type) and f.name not in frame.schema.names)
            empty = {f.name: F.array().cast(internals.to_spark_type(f.type)) for f in missing}
            return frame.dataframe.withColumns(empty) if empty else frame.dataframe  # Connect rejects {}.

        return self._with_source(
            lambda: add_empty_lists(self).unionByName(add_empty_lists(other), allowMissingColumns=True),
            schema,
            has_counters=self.has_counters or other.has_counters,
        )

    def shuffle(self, partition_count: int, by: Sequence[str], numbered: bool = False) -> Self:
        def shuffle_rows() -> DataFrame:
            key = self._create_partition_key(partition_count, by[0]) if numbered else F.col(by[0])
            return self.dataframe.repartition(partition_count, key).sortWithinPartitions(*by)

        return self._with_source(shuffle_rows, self.schema)

    def repartition(self, partition_count: int, key: str) -> Self:
        return self._with_source(lambda: self.dataframe.repartition(partition_count, key), self.schema)

    def list_splits(self, columns: Sequence[str]) -> Sequence[SplitReader] | None:
        return self.get_splits(columns) if self.get_splits else None

    def count(self) -> int:
        if self.driver_frame:
            return self.driver_frame.count()
        if self.row_count is not None:
            return self.row_count
        with translate_spark_errors(self.error_factory):
            return self.dataframe.count()

    def head(self, row_count: int) -> pa.Table:
        if self.driver_frame:
            return self.driver_frame.head(row_count)
        return self._collect_table(self.dataframe.limit(row_count), self.schema)

    def stream(self, size_bytes: float = 0) -> Batches:
        if self.driver_frame:
            yield from self.driver_frame.stream()
            return
        job_count = max(math.ceil(size_bytes / self.collect_bytes), 1)
        for job_index in range(job_count):
            rows = self.dataframe
            if job_count > 1:
                rows = rows.where(F.monotonically_increasing_id() % job_count == job_index)
            yield from self._collect_table(rows, self.schema).to_batches()

    def compute_profile(self, sample_size: int, key: str) -> FrameProfile:
        if self.driver_frame:
            return self.driver_frame.compute_profile(sample_size, key)
        counts = self.dataframe.groupBy(key).count()
        is_duplicate = F.col(key).isNotNull() & (F.col("count") > 1)
        totals = counts.agg(F.sum("count").alias("rows"), F.count_if(is_duplicate).alias("duplicates"))
        with ThreadPoolExecutor(1) as pool, translate_spark_errors(self.error_factory):
            future = pool.submit(self._sample_lowest_hashes, sample_size, key) if sample_size else None
            row_count, duplicate_count = totals.collect()[0]
        schema = pa.schema([self.schema.field(key), ("count", pa.int64())])
        duplicates = schema.empty_table()
        if duplicate_count:
            duplicates = self._collect_table(counts.where(is_duplicate).orderBy(key).limit(5), schema)
        sample = future.result() if future else self.schema.empty_table()
        return FrameProfile(row_count or 0, sample, duplicates, duplicate_count)

    def run(self) -> TaskCounters:
        return self.driver_frame.run() if self.driver_frame else self._collect_counters(self.dataframe)

    def write(self, directory: Location, format: str) -> TaskCounters:
        rows = self.dataframe
        observation = Observation()
        if self.has_counters:
            # One string, since Spark 3.5 cannot return an observed array.
            encoded = F.concat_ws(" ", F.collect_list(F.hex(COUNTERS_COLUMN))).alias("counters")
            rows = _drop_counters(rows.observe(observation, encoded))
        if format == "jsonl":
            writer = rows.write.format("json").options(**write_options.JSON_OPTIONS)
        else:
            writer = rows.write.format(format).options(**write_options.get_parquet_options(self.schema))
        with translate_spark_errors(self.error_factory):
            writer.save(directory.uri)
        if not self.has_counters:
            return TaskCounters()
        return _sum_counters(map(bytes.fromhex, observation.get["counters"].split()))

    def materialize(
        self, materialize: Callable[[DataFrame], DataFrame | None] = compat.create_checkpoint
    ) -> tuple[Self, TaskCounters] | None:
        with translate_spark_errors(self.error_factory):
            if (materialized := materialize(self.dataframe)) is None:
                return None
        rows = _drop_counters(materialized) if self.has_counters else materialized
        counters = self._collect_counters(materialized) if self.has_counters else TaskCounters()
        return self._with_source(lambda: rows, self.schema, has_counters=False), counters

    def flush_tasks(self) -> Self:
        """Return the same rows with no deferred tasks, so that later tasks read `dataframe` itself."""
        return self._with_source(lambda: self.dataframe, self.schema)

    def to_dataframe(self) -> DataFrame:
        """Return the data rows, without the counters."""
        return _drop_counters(self.dataframe) if self.has_counters else self.dataframe

    def _with_source(self, get_source: Callable[[], DataFrame], schema: pa.Schema, **changes: Any) -> Self:
        changes = {"tasks": (), "driver_frame": None, "row_count": None, "get_splits": None} | changes
        return replace(self, schema=schema, get_source=cache(get_source), source_schema=schema, **changes)

    def _collect_table(self, dataframe: DataFrame, schema: pa.Schema) -> pa.Table:
        with translate_spark_errors(self.error_factory):
            batches = internals.collect_arrow_batches(dataframe)
        return pa.Table.from_batches([conform_to_schema(batch, schema) for batch in batches], schema)

    def _sample_lowest_hashes(self, sample_size: int, key: str) -> pa.Table:
        """Return at least the `sample_size` rows with the lowest key hashes.

        Hashes are uniform, so if `row_count` is known, a threshold finds them without a sort.
        """
        rows = self.dataframe.where(F.col(key).isNotNull())
        hashes = F.xxhash64(F.col(key).cast("string"))
        if self.row_count and (fraction := (1.05 * sample_size + 500) / self.row_count) < 1:
            sample = self._collect_table(rows.where(hashes < int((fraction - 0.5) * 2**64)), self.schema)
            if len(sample) >= sample_size:
                return sample
        return self._collect_table(rows.orderBy(hashes).limit(sample_size), self.schema)

    def _collect_counters(self, dataframe: DataFrame) -> TaskCounters:
        rows = dataframe.where(F.col(COUNTERS_COLUMN).isNotNull()).select(COUNTERS_COLUMN)
        table = self._collect_table(rows, pa.schema({COUNTERS_COLUMN: pa.binary()}))
        return _sum_counters(table[COUNTERS_COLUMN].to_pylist())

    def _create_partition_key(self, partition_count: int, name: str) -> Column:
        """Map each partition index in the column `name` to a value that Spark hashes to that partition."""
        candidates = self.spark.range(30 * partition_count + 100, numPartitions=1).toDF("key")
        rows = candidates.select(F.pmod(F.hash("key"), F.lit(partition_count)), "key").collect()
        key_by_partition = {row[0]: row[1] for row in rows}
        keys = ",".join(f"{key_by_partition.get(index, index)}L" for index in range(partition_count))
        return F.expr(f"array({keys})[coalesce({name}, 0)]")  # The index is null in a row of counters.


def _drop_counters(dataframe: DataFrame) -> DataFrame:
    return dataframe.where(F.col(COUNTERS_COLUMN).isNull()).drop(COUNTERS_COLUMN)


def _sum_counters(pickles: Iterable[bytes]) -> TaskCounters:
    total = TaskCounters()
    for pickled in pickles:
        total.add(pickle.loads(pickled))
    return total
