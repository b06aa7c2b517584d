"""A frame as partitions to read, and tasks to apply to each of their batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, find_in_sorted, take_rows
from shortlist.columnar.ids import compute_hashes, find_duplicates
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.frame import (
    ErrorFactory,
    FrameProfile,
    JoinType,
    get_grouped_schema,
    get_joined_schema,
)
from shortlist.dataflow.tasks import MapBatches, Task, TaskCounters, run_chain
from shortlist.engines.local import delta, sql
from shortlist.engines.local.threads import PartitionReader, Position, map_concurrently
from shortlist.engines.local.writers import PartWriter
from shortlist.errors import SparkRequiredError
from shortlist.storage.formats.readers import split_batch
from shortlist.storage.locations import Location
from shortlist.storage.sql import quote_identifier

T = TypeVar("T")

_MIN_SPLIT_ROWS = 1_024  # A search of fewer queries reuses too little of each bucket that it loads.
_EFFICIENT_ROWS = 8_192  # A smaller batch pays only if a thread would otherwise have none.
_BATCHES_PER_THREAD = 8
_SAMPLE_MARGIN = 6  # In standard deviations of the number of hashes below a bound.


@dataclass(frozen=True)
class LocalFrame:
    """Implements `dataflow.frame.Frame`."""

    schema: pa.Schema
    partitions: Sequence[PartitionReader]
    thread_count: int
    row_count: int | None = None  # If it is known without reading the rows.
    tasks: tuple[Task, ...] = ()

    @classmethod
    def from_batches(cls, batches: Sequence[pa.RecordBatch], schema: pa.Schema, thread_count: int) -> Self:
        readers = [partial(split_batch, conform_to_schema(batch, schema)) for batch in batches if len(batch)]
        return cls.from_partitions(readers, schema, thread_count, sum(map(len, batches)))

    @classmethod
    def from_partitions(
        cls,
        partitions: Sequence[PartitionReader],
        schema: pa.Schema,
        thread_count: int,
        row_count: int | None,
    ) -> Self:
        """Batches are split further if there are too few to keep `thread_count` threads busy to the end."""
        if row_count:
            rows_per_thread = math.ceil(row_count / thread_count)
            min_rows = min(max(rows_per_thread, _MIN_SPLIT_ROWS), _EFFICIENT_ROWS)
            max_rows = max(rows_per_thread // _BATCHES_PER_THREAD, min_rows)
            partitions = [partial(_read_split_batches, partition, max_rows) for partition in partitions]
        return cls(schema, partitions, thread_count, row_count)

    def select(self, columns: Mapping[str, str]) -> Self:
        schema = pa.schema(self.schema.field(old).with_name(new) for new, old in columns.items())
        task = MapBatches(lambda batch: pa.record_batch([batch[n] for n in columns.values()], schema=schema))
        return replace(self, schema=schema, tasks=(*self.tasks, task))

    def where(self, condition: str, error_factory: ErrorFactory) -> Self:
        from shortlist.engines.local.conditions import create_row_filter  # sqlglot is slow to import.

        return self.map(MapBatches(create_row_filter(condition, self.schema, error_factory)), self.schema)

    def map(self, task: Task, schema: pa.Schema, has_counters: bool = False) -> Self:
        cast = MapBatches(lambda batch: batch if batch.schema == schema else conform_to_schema(batch, schema))
        return replace(self, schema=schema, row_count=None, tasks=(*self.tasks, task, cast))

    def join(self, other: Self, key: str, how: JoinType, small: bool = False) -> Self:
        schema = get_joined_schema(self.schema, other.schema, key, how)
        added_columns = "".join(f", b.{quote_identifier(name)}" for name in schema.names[len(self.schema) :])
        key = quote_identifier(key)
        query = f"SELECT a.*{added_columns} FROM a {how} JOIN b ON a.{key} = b.{key}"
        return self._with_source(lambda: self._run_query(query, schema, a=self, b=other), schema)

    def group_by(self, key: str) -> Self:
        schema = get_grouped_schema(self.schema, key)
        row_schema = pa.schema(map(self.schema.field, schema.names))
        columns = ", ".join(map(quote_identifier, schema.names))
        source = f"{columns} FROM a WHERE {quote_identifier(key)} IS NOT NULL"
        if len(schema) == 1:
            return self._with_source(
                lambda: self._run_query(f"SELECT DISTINCT {source}", schema, a=self), schema
            )
        sort_rows = partial(self._run_query, f"SELECT {source} ORDER BY 1", row_schema, a=self)
        return self._with_source(lambda: sql.collect_sorted_groups(sort_rows(), schema), schema)

    def union(self, other: Self) -> Self:
        schema = pa.unify_schemas([self.schema, other.schema], promote_options="permissive")
        return replace(self, partitions=[self.stream, other.stream], tasks=()).map(iter, schema)

    def shuffle(self, partition_count: int, by: Sequence[str], numbered: bool = False) -> Self:
        raise SparkRequiredError("Only Spark can shuffle an index that does not fit in memory.")

    def repartition(self, partition_count: int, key: str) -> Self:
        return self

    def list_splits(self, columns: Sequence[str]) -> None:
        return None

    def count(self) -> int:
        return sum(count for _, count in self._execute(len)) if self.row_count is None else self.row_count

    def head(self, row_count: int) -> pa.Table:
        batches: list[pa.RecordBatch] = []
        for read_partition in self.partitions:
            for batch in run_chain(self.tasks, read_partition(), TaskCounters()):
                batches.append(batch)
                if sum(map(len, batches)) >= row_count:
                    return pa.Table.from_batches(batches, self.schema)[:row_count]
        return pa.Table.from_batches(batches, self.schema)

    def stream(self, size_bytes: float = 0, counters: TaskCounters | None = None) -> Batches:
        return (batch for _, batch in self._execute(lambda batch: batch, counters))

    def compute_profile(self, sample_size: int, key: str) -> FrameProfile:
        # Hashes are uniform, so a known row count predicts the highest hash in the sample.
        share = min((sample_size + _SAMPLE_MARGIN * math.sqrt(sample_size)) / (self.row_count or 1), 1)
        max_hash = int(share * 2**64) - 2**63 - (share == 1)
        row_count = 0
        samples = [self.schema.empty_table()]
        sample_hashes = [np.zeros(0, np.int64)]

        def hash_batch(batch: pa.RecordBatch) -> tuple[int, np.ndarray, np.ndarray, pa.RecordBatch]:
            keyed_rows = batch.filter(batch[key].is_valid()) if batch[key].null_count else batch
            hashes = compute_hashes(keyed_rows[key])
            indices = np.flatnonzero(hashes <= max_hash)[: None if sample_size else 0]
            return len(batch), hashes, hashes[indices], take_rows(keyed_rows, indices)

        def sample_and_yield_hashes() -> Iterator[np.ndarray]:
            nonlocal row_count, max_hash
            for _, (batch_size, hashes, candidate_hashes, candidates) in self._execute(hash_batch):
                row_count += batch_size
                samples.append(pa.Table.from_batches([candidates]))
                sample_hashes.append(candidate_hashes)
                if sum(map(len, sample_hashes)) > 2 * sample_size > 0:
                    merged_hashes = np.concatenate(sample_hashes)
                    lowest = np.argpartition(merged_hashes, sample_size)[:sample_size]
                    samples[:] = [pa.concat_tables(samples).take(lowest)]
                    sample_hashes[:] = [merged_hashes[lowest]]
                    max_hash = int(merged_hashes[lowest].max())
                yield hashes

        def select_colliding_keys(batch: pa.RecordBatch) -> pa.Array:
            return batch[key].filter(find_in_sorted(compute_hashes(batch[key]), repeated_hashes) >= 0)

        repeated_hashes = sql.find_repeated_hashes(sample_and_yield_hashes(), self.thread_count)
        if share < 1 and sum(map(len, sample_hashes)) < sample_size:  # Many keys are null or repeated.
            return replace(self, row_count=None).compute_profile(sample_size, key)
        chunks = [keys for _, keys in self._execute(select_colliding_keys)] if len(repeated_hashes) else []
        duplicates = find_duplicates(pa.chunked_array(chunks, self.schema.field(key).type))
        duplicates = duplicates.rename_columns([key, "count"])
        return FrameProfile(row_count, pa.concat_tables(samples), duplicates, len(duplicates))

    def run(self, consume_batch: Callable[[pa.RecordBatch], object] = len) -> TaskCounters:
        counters = TaskCounters()
        for _ in self._execute(consume_batch, counters):
            pass
        return counters

    def write(self, directory: Location, format: str) -> TaskCounters:
        if format == "delta":
            counters = TaskCounters()
            delta.write_table(directory, self.schema, self.stream(counters=counters))
            return counters
        directory.create_directory()
        with PartWriter(directory, self.schema, format) as writer:
            counters = self.run(writer.write_batch)
            writer.ensure_file()
        return counters

    def materialize(self) -> tuple[Self, TaskCounters]:
        table, counters = self.collect_in_order()
        return self.from_batches(table.to_batches(), self.schema, self.thread_count), counters

    def collect_in_order(self) -> tuple[pa.Table, TaskCounters]:
        counters = TaskCounters()
        results = sorted(self._execute(lambda batch: batch, counters), key=lambda result: result[0])
        return pa.Table.from_batches([batch for _, batch in results], self.schema), counters

    def _execute(
        self, function: Callable[[pa.RecordBatch], T], counters: TaskCounters | None = None
    ) -> Iterator[tuple[Position, T]]:
        """Apply `tasks` and then `function` to every batch, on the worker threads."""

        def process_batch(batch: pa.RecordBatch) -> tuple[list[T], TaskCounters]:
            batch_counters = TaskCounters()
            return [*map(function, run_chain(self.tasks, iter([batch]), batch_counters))], batch_counters

        with closing(map_concurrently(self.partitions, process_batch, self.thread_count)) as completed:
            for position, (results, batch_counters) in completed:
                if counters is not None:
                    counters.add(batch_counters)
                yield from ((position, result) for result in results)

    def _with_source(self, read_partition: PartitionReader, schema: pa.Schema) -> Self:
        return type(self)(schema, [read_partition], self.thread_count)

    def _run_query(self, query: str, schema: pa.Schema, **frames: "LocalFrame") -> Batches:
        inputs = {name: (frame.schema, frame.stream()) for name, frame in frames.items()}
        return sql.run_query(query, inputs, schema, self.thread_count)


def _read_split_batches(read_partition: PartitionReader, max_rows: int) -> Batches:
    for batch in read_partition():
        if len(batch) <= max_rows:
            yield batch
        else:
            size = math.ceil(len(batch) / math.ceil(len(batch) / max_rows))
            yield from (batch[start : start + size] for start in range(0, len(batch), size))
