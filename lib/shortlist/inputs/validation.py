"""Separates the valid rows of an embedding table from the invalid ones, and counts both."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.inputs.vectors import DecodedVectors, decode_vectors, is_vector_column

MAX_EXAMPLE_COUNT = 5
REJECTS_SCHEMA = pa.schema({"table": pa.string(), "id": pa.string(), "reason": pa.string()})


@dataclass(frozen=True)
class VectorDecoder:
    """Decodes one table's vectors. Its counters are `read`, and `rejected` by reason."""

    role: str  # "users" or "items"
    dimension: int
    dtype: str
    is_multi_vector: bool = False

    def decode(self, batch: pa.RecordBatch) -> DecodedVectors:
        return decode_vectors(batch, self.dimension, self.dtype, self.is_multi_vector)

    def select_valid_rows(
        self, batch: pa.RecordBatch, counters: TaskCounters
    ) -> tuple[pa.RecordBatch, DecodedVectors]:
        """The valid rows without their vector columns, and their vectors."""
        decoded = self.decode(batch)
        batch = drop_vector_columns(batch)
        counters.counts["read"] += len(batch)
        if decoded.reject_reasons is None:
            return batch, decoded
        invalid = decoded.reject_reasons.astype(bool)
        counters.counts.update(("rejected", reason) for reason in decoded.reject_reasons[invalid])
        return batch.filter(~invalid), DecodedVectors(decoded.vectors, decoded.counts[~invalid], None)

    def count_rows(self, batches: Batches) -> TaskOutputs:
        counters = TaskCounters()
        for batch in batches:
            self.select_valid_rows(batch, counters)
        yield counters

    def list_rejects(self, batches: Batches) -> Batches:
        for batch in batches:
            if (reasons := self.decode(batch).reject_reasons) is not None:
                rows = np.flatnonzero(reasons)
                ids = batch["id"].take(rows).cast(pa.string())
                yield pa.record_batch([[self.role] * len(rows), ids, reasons[rows]], schema=REJECTS_SCHEMA)


def drop_vector_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.select([name for name in batch.schema.names if not is_vector_column(name)])
