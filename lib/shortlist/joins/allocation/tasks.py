"""Executor code that converts the allocated lists to output rows."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, make_list_array
from shortlist.columnar.ids import compute_keys
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.joins.tasks import AT_LIST_LIMIT, COLD, TaskContext
from shortlist.kernels.allocation import UserLists
from shortlist.kernels.topk.sets import KeyIndex


class Allocation(NamedTuple):
    user_index: KeyIndex  # From a user's key to its row.
    lists: UserLists  # With the scores of the output.
    is_shortened: np.ndarray  # (users,) whether the list is shorter than it is without the limit
    entries: pa.RecordBatch  # For each item row, the fields of a list entry other than the score.


def make_allocated_rows(batches: Batches, context: TaskContext, shared: Shared[Allocation]) -> TaskOutputs:
    counters = TaskCounters()
    entry = context.layout.entry_type
    for users in context.slice_batches(batches):
        allocation = shared.get()
        requests = context.prepare_requests(users, counters)
        rows = allocation.user_index.find(compute_keys(requests["id"]))
        sizes = allocation.lists.sizes[rows]
        is_filled = np.arange(context.rules.k) < sizes[:, None]
        items = allocation.entries.take(allocation.lists.items[rows][is_filled])
        scores = allocation.lists.scores[rows][is_filled]
        fields = [scores if field.name == "score" else items[field.name] for field in entry]
        lists = make_list_array(sizes, pa.StructArray.from_arrays(fields, fields=list(entry)))
        causes = context.find_short_list_causes(requests).to_numpy().copy()
        causes[allocation.is_shortened[rows] & (causes != COLD)] = AT_LIST_LIMIT
        yield context.make_output_rows(requests, lists, pa.array(causes), counters)
    yield counters
