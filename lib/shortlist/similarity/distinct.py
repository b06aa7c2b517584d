"""Removing the second copy of each pair that a self-join found from both of its rows."""

from functools import partial

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, as_single_batch, find_run_bounds
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.tasks import MapBatches, Task, TaskCounters, TaskOutputs, run_chain

_PAIRS_PER_TASK = 5_000_000


def map_to_distinct_pairs(
    engine: Engine, rows: Frame, task: Task, schema: pa.Schema, estimated_count: float
) -> tuple[Frame, list[TaskCounters]]:
    """The distinct pairs that `task` yields for `rows`, which count themselves as `distinct_pairs`.

    The local engine cannot shuffle, and its `group_by` drops counters. There, an action appends the counters
    of `task` to the returned list.
    """
    task_counters: list[TaskCounters] = []
    if engine.name == "local":
        groups = rows.map(partial(_record_counters, task=task, records=task_counters), schema).group_by(
            "left_id"
        )
        pairs = groups.map(MapBatches(partial(_merge_groups, schema=schema)), schema)
    else:
        task_count = max(engine.resources.cores, int(estimated_count // _PAIRS_PER_TASK))
        pairs = rows.map(task, schema, has_counters=True).shuffle(task_count, schema.names)
    return pairs.map(_drop_repeated_pairs, schema, has_counters=True), task_counters


def _record_counters(batches: Batches, task: Task, records: list[TaskCounters]) -> Batches:
    records.append(counters := TaskCounters())
    return run_chain([task], batches, counters)


def _merge_groups(groups: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The distinct pairs of `groups`, which has one row for each `left_id`."""
    left_ids = groups["left_id"].take(groups["right_id"].value_parent_indices())
    pairs = pa.table([left_ids, groups["right_id"].flatten(), groups["score"].flatten()], schema=schema)
    merged = pairs.group_by(["left_id", "right_id"], use_threads=False).aggregate([("score", "min")])
    return as_single_batch(merged.rename_columns(schema.names).cast(schema))


def _drop_repeated_pairs(batches: Batches) -> TaskOutputs:
    """Keep the first row of each pair in `batches`, whose copies are adjacent."""
    counters = TaskCounters()
    previous: list[pa.RecordBatch] = []  # The last row of the previous batch.
    for batch in batches:
        rows = as_single_batch(pa.Table.from_batches([*previous, batch]))
        is_first = np.zeros(len(rows), bool)
        for name in ("left_id", "right_id"):
            is_first[find_run_bounds(rows[name])[:-1]] = True
        pairs = batch.filter(is_first[len(previous) :])
        previous = [batch[-1:]]
        counters.counts["distinct_pairs"] += len(pairs)
        yield pairs
    yield counters
