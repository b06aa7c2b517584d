"""Queries over streams of batches, run by DuckDB, which spills to disk what does not fit in memory."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import Batches, as_single_batch
from shortlist.columnar.types import conform_to_schema
from shortlist.limits import get_memory_budget
from shortlist.storage.formats.readers import BATCH_ROW_COUNT
from shortlist.storage.sql import connect

# Up to this many, NumPy sorts them, in less time and memory than DuckDB's aggregation. DuckDB can spill.
MAX_HASHES_IN_MEMORY = 1 << 24
_SORTED_HASH_BYTES = 17  # In its chunk, in the sorted copy, and in the comparison mask.


def run_query(
    query: str, inputs: Mapping[str, tuple[pa.Schema, Batches]], schema: pa.Schema, thread_count: int
) -> Batches:
    """Run `query`, which must read each input once. An error in an input is raised unwrapped."""
    import duckdb

    errors: list[Exception] = []
    with connect(thread_count, preserve_insertion_order=False) as database:
        for name, (input_schema, batches) in inputs.items():
            reader = pa.RecordBatchReader.from_batches(input_schema, _capture_error(batches, errors))
            database.register(name, reader)
        try:
            for batch in database.sql(query).to_arrow_reader(BATCH_ROW_COUNT):
                if not errors:
                    yield conform_to_schema(batch, schema)
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from None
    if errors:
        raise errors[0]


def _capture_error(batches: Batches, errors: list[Exception]) -> Batches:
    try:
        yield from batches
    except Exception as error:
        errors.append(error)


def collect_sorted_groups(batches: Batches, schema: pa.Schema) -> Batches:
    """Group `batches`, which are sorted by their first column. The other columns become lists.

    DuckDB spills a sort to disk, but not its `list` aggregate.
    """
    pending: list[pa.RecordBatch] = []  # Rows whose last group may continue in the next batch.
    for batch in batches:
        if last_start := int(_find_group_offsets(batch.column(0))[-2]) if len(batch) else 0:
            yield _collect_groups([*pending, batch[:last_start]], schema)
            pending = []
        elif pending and len(batch) and batch.column(0)[0] != pending[0].column(0)[0]:
            yield _collect_groups(pending, schema)
            pending = []
        if len(batch):
            pending.append(batch[last_start:])
    if pending:
        yield _collect_groups(pending, schema)


def _collect_groups(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    keys, *columns = as_single_batch(pa.Table.from_batches(batches)).columns
    offsets = _find_group_offsets(keys)
    lists = [pa.ListArray.from_arrays(offsets, column) for column in columns]
    return pa.record_batch([keys.take(offsets[:-1]), *lists], schema=schema)


def _find_group_offsets(keys: pa.Array) -> np.ndarray:
    changes = pc.indices_nonzero(pc.not_equal(keys[1:], keys[:-1])).to_numpy()
    return np.concatenate([[0], changes + 1, [len(keys)]]).astype(np.int32)


def find_repeated_hashes(chunks: Iterator[np.ndarray], thread_count: int) -> np.ndarray:
    """Return the sorted values that occur more than once in `chunks`, each an int64 array of shape (n,)."""
    buffered = [np.zeros(0, np.int64)]
    hash_count = 0
    max_count = min(MAX_HASHES_IN_MEMORY, get_memory_budget().sql_bytes / _SORTED_HASH_BYTES)
    for chunk in chunks:
        buffered.append(chunk)
        hash_count += len(chunk)
        if hash_count > max_count:
            schema = pa.schema({"hash": pa.int64()})
            batches = (pa.record_batch([hashes], schema=schema) for hashes in chain(buffered, chunks))
            query = "SELECT hash FROM hashes GROUP BY hash HAVING count(*) > 1"
            repeated = run_query(query, {"hashes": (schema, batches)}, schema, thread_count)
            return np.sort(pa.Table.from_batches(repeated, schema)["hash"].to_numpy())
    hashes = np.concatenate(buffered)
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
