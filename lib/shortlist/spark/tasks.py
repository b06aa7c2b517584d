"""A reduction between metrics, applied to batches of vectors."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, as_lists
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.inputs.validation import MAX_EXAMPLE_COUNT, VectorDecoder
from shortlist.reductions import Reduction


def measure_items(batches: Batches, decoder: VectorDecoder, reduction: Reduction) -> TaskOutputs:
    """Attach the φ² that the items need; or under cosine, count the `zeros` and attach a few of their ids."""
    for batch in batches:
        rows, decoded = decoder.select_valid_rows(batch, TaskCounters())
        counters = TaskCounters()
        if reduction.lifts:
            counters.attachments = [float(reduction.compute_min_phi_squared(decoded.vectors).max(initial=0))]
        elif reduction.source == "cosine":
            zeros = rows["id"].filter(~decoded.vectors.any(axis=1))
            counters.counts["zeros"] = len(zeros)
            counters.attachments = zeros[:MAX_EXAMPLE_COUNT].to_pylist()
        yield counters


def reduce_batch(
    batch: pa.RecordBatch, decoder: VectorDecoder, function: Callable[[np.ndarray], np.ndarray]
) -> pa.RecordBatch:
    rows, decoded = decoder.select_valid_rows(batch, TaskCounters())
    return pa.record_batch({"id": rows["id"], "vector": as_lists(function(decoded.vectors))})
