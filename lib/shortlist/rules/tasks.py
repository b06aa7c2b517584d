"""Executor code that reads the item columns of the rules."""

from collections import defaultdict

import pyarrow as pa

from shortlist.columnar.arrays import Batches, get_list_sizes
from shortlist.columnar.ids import compute_keys
from shortlist.columnar.types import is_list
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.rules import cap, match
from shortlist.rules.columns import COPIED_COLUMNS, GROUPS, MATCH_COLUMNS


def encode_attributes(batch: pa.RecordBatch, text_matches: tuple[bool, ...]) -> pa.RecordBatch:
    """Replace `id` with `key`, and hash the columns of the cap and the matches."""
    if batch["id"].null_count:
        batch = batch.filter(batch["id"].is_valid())
    columns = {"key": compute_keys(batch["id"])} | {name: batch[name] for name in batch.schema.names[1:]}
    if GROUPS in columns:
        columns[GROUPS] = cap.hash_groups(batch[GROUPS])
    return pa.record_batch(columns | match.hash_columns(batch, text_matches))


def measure_columns(batches: Batches) -> TaskOutputs:
    """Count the `rows`, the `copied bytes`, and the `values` (array elements) of each compared column."""
    counters = TaskCounters()
    for batch in batches:
        counters.counts["rows"] += len(batch)
        for name in batch.schema.names[1:]:
            column = batch[name]
            if name.startswith(COPIED_COLUMNS.prefix):
                counters.counts["copied bytes"] += column.nbytes
            else:
                value_count = get_list_sizes(column).sum() if is_list(column.type) else len(column)
                counters.counts["values", name] += int(value_count)
    yield counters


def profile_attributes(batches: Batches) -> TaskOutputs:
    """Count the `items`, record each batch's maximum of `groups`, and attach each match's distinct hashes."""
    counters = TaskCounters()
    hashes = defaultdict(list)
    for batch in batches:
        counters.counts["items"] += len(batch)
        if GROUPS in batch.schema.names:
            counters.counts["groups", int(get_list_sizes(batch[GROUPS]).max())] = 1
        for name in MATCH_COLUMNS.filter_names(batch.schema.names):
            hashes[name].append(batch[name].flatten().unique())
    counters.attachments = [
        (name, pa.concat_arrays(parts).unique().to_numpy()) for name, parts in hashes.items()
    ]
    yield counters
