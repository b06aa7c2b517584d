"""Attaches each user's stored list: from memory, or one hash partition of the lists at a time."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, as_numpy_mask, as_single_batch, find_run_bounds, with_columns
from shortlist.columnar.ids import compute_hashes, compute_keys
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, get_joined_schema
from shortlist.kernels.topk.sets import KeyIndex

_MAX_PARTITIONS = 200  # Each is an open file, and some systems allow only 256.
_BATCH_BYTES = 2 << 20


class ListLookup(NamedTuple):
    """Stored lists in memory. A lookup replaces the shuffle that a join to the users needs."""

    lists: pa.RecordBatch
    user_index: KeyIndex

    @classmethod
    def from_lists(cls, lists: pa.RecordBatch) -> "ListLookup":
        return cls(lists.drop_columns("id"), KeyIndex(compute_keys(lists["id"])))

    def add_lists(self, users: pa.RecordBatch) -> pa.RecordBatch:
        """Add the columns of the stored lists, which are null for a new user."""
        indices = np.full(len(users), -1)
        indices[as_numpy_mask(users["id"].is_valid())] = self.user_index.find(
            compute_keys(users["id"].drop_null())
        )
        lists = self.lists.take(pa.array(indices, mask=indices < 0))
        return with_columns(users, **dict(zip(lists.schema.names, lists.columns, strict=True)))


def join_by_partition(
    engine: Engine, users: Frame, lists: Frame, partition_count: int, directory: Path
) -> Frame:
    """The left join of `users` with `lists`, for the local engine, whose own join fills its memory budget.

    Both are written to `directory` now, in hash partitions. Each thread later loads one partition of `lists`.
    """
    partition_count = min(partition_count, _MAX_PARTITIONS)
    for name, frame in (("lists", lists), ("users", users)):
        _write_partitions(frame, [directory / f"{name}-{number}" for number in range(partition_count)])
    numbers = [pa.record_batch({"partition": [number]}) for number in range(partition_count)]
    schema = get_joined_schema(users.schema, lists.schema, "id", "left")
    return engine.create_frame(numbers, numbers[0].schema).map(partial(_join_partitions, directory), schema)


def _write_partitions(frame: Frame, paths: list[Path]) -> None:
    with ExitStack() as stack:
        writers = [stack.enter_context(pa.ipc.new_stream(str(path), frame.schema)) for path in paths]
        for batch in frame.stream():
            numbers = compute_hashes(batch["id"]) % len(paths)
            order = np.argsort(numbers)
            batch = batch.take(order)
            for start, stop in pairwise(find_run_bounds(numbers[order])):
                writers[numbers[order[start]]].write_batch(batch[start:stop])


def _join_partitions(directory: Path, batches: Batches) -> Batches:
    for number in (number for batch in batches for number in batch["partition"].to_pylist()):
        with pa.OSFile(str(directory / f"lists-{number}")) as file:
            lookup = ListLookup.from_lists(as_single_batch(pa.ipc.open_stream(file).read_all()))
        with pa.OSFile(str(directory / f"users-{number}")) as file:
            yield from map(lookup.add_lists, _coalesce_batches(pa.ipc.open_stream(file)))


def _coalesce_batches(batches: Batches) -> Batches:
    """Partitioning leaves batches that are too small to amortise a search's overhead."""
    pending = []
    size_bytes = 0
    for batch in batches:
        pending.append(batch)
        size_bytes += batch.nbytes
        if size_bytes >= _BATCH_BYTES:
            yield as_single_batch(pa.Table.from_batches(pending))
            pending.clear()
            size_bytes = 0
    if pending:
        yield as_single_batch(pa.Table.from_batches(pending))
