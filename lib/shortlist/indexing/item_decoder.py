"""Decoding of item batches into stored rows, with their boost and bias."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, encode_blobs
from shortlist.columnar.values import parse_numbers
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.indexing.vector_format import VectorFormat
from shortlist.inputs.validation import MAX_EXAMPLE_COUNT, VectorDecoder


@dataclass(frozen=True)
class ItemDecoder:
    """Decodes items to stored rows. Counts non-finite weights, and attaches example ids."""

    decoder: VectorDecoder
    format: VectorFormat

    def decode_rows(self, batch: pa.RecordBatch, counters: TaskCounters) -> tuple[pa.Array, np.ndarray]:
        """The ids and stored rows of the valid items."""
        items, decoded = self.decoder.select_valid_rows(batch, counters)
        if not self.format.weighted:
            return items["id"], decoded.vectors
        boost, bias = (_read_weights(items, *default) for default in (("boost", 1.0), ("bias", 0.0)))
        is_invalid = ~(np.isfinite(boost) & np.isfinite(bias))
        counters.counts["invalid weights"] += int(is_invalid.sum())
        examples = items["id"].filter(is_invalid)[:MAX_EXAMPLE_COUNT].to_pylist()
        counters.attachments = [*counters.attachments, *examples][:MAX_EXAMPLE_COUNT]
        return items["id"].filter(~is_invalid), np.column_stack([decoded.vectors, boost, bias])[~is_invalid]

    def __call__(self, batches: Batches) -> TaskOutputs:
        """The task that gives `id`, and a stored row as the bytes of `vector`."""
        counters = TaskCounters()
        for ids, rows in (self.decode_rows(batch, counters) for batch in batches):
            yield pa.record_batch({"id": ids, "vector": encode_blobs(rows, np.arange(len(rows) + 1))})
        yield counters


def _read_weights(items: pa.RecordBatch, name: str, default: float) -> np.ndarray:
    if name not in items.schema.names:
        return np.full(len(items), default)
    column = items[name]
    numbers = parse_numbers(column) if column.type == pa.string() else column.cast(pa.float64(), safe=False)
    return numbers.to_numpy(zero_copy_only=False)
