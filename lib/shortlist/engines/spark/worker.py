"""The function that `mapInArrow` runs: a chain of tasks, adapted to Spark's worker protocol."""

import gc
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import chain

import pyarrow as pa

from shortlist.columnar.arrays import Batches
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.frame import SplitReader
from shortlist.dataflow.tasks import Shared, Task, TaskCounters, run_chain
from shortlist.engines.spark.errors import INSTALL_ON_EXECUTORS
from shortlist.errors import InputError, serialize_error

# A row with a value in this column holds a task's pickled counters, and its other columns are null.
COUNTERS_COLUMN = "_counters"


@cache
def get_installed_version() -> str | None:
    """Return Shortlist's version, or None if it was imported from a source directory."""
    return next((package.version for package in metadata.distributions(name="shortlist")), None)


@cache
def _freeze_imports(module_count: int) -> None:
    """Exclude the imported modules from the full garbage collection that PySpark runs after each task."""
    gc.freeze()


@dataclass(frozen=True)
class Worker:
    tasks: tuple[Task, ...]
    input_schema: pa.Schema
    output_schema: pa.Schema  # Ends with `COUNTERS_COLUMN` if the driver needs the counters.
    use_large_types: bool  # Whether Spark expects string and binary arrays with 64-bit offsets.
    driver_version: str | None

    def __call__(self, batches: Batches) -> Batches:
        _freeze_imports(len(sys.modules))
        try:
            self._check_version()
            yield from self._run_tasks(batches)
        except InputError as error:  # Only the text of an exception reaches the driver.
            raise RuntimeError(serialize_error(error)) from None

    def _check_version(self) -> None:
        version = get_installed_version()
        if version and self.driver_version and version != self.driver_version:
            raise InputError(
                f"The driver has Shortlist {self.driver_version}, but an executor has {version}. "
                f"{INSTALL_ON_EXECUTORS}"
            )

    def _run_tasks(self, batches: Batches) -> Batches:
        counters = TaskCounters()
        input_exhausted = threading.Event()

        def read_input() -> Batches:
            for batch in batches:
                if COUNTERS_COLUMN in batch.schema.names and batch[COUNTERS_COLUMN].null_count < len(batch):
                    for pickled in batch[COUNTERS_COLUMN].drop_null().to_pylist():
                        counters.add(pickle.loads(pickled))
                    batch = batch.filter(batch[COUNTERS_COLUMN].is_null())
                yield conform_to_schema(batch, self.input_schema)
            input_exhausted.set()

        def emit_counters() -> Batches:
            if COUNTERS_COLUMN in self.output_schema.names:
                yield pa.record_batch({COUNTERS_COLUMN: [pickle.dumps(counters)]})

        schema = self.output_schema
        if self.use_large_types:
            schema = pa.schema(column.with_type(_to_large_type(column.type)) for column in schema)
        inputs = read_input()
        results = chain(run_chain(self.tasks, inputs, counters), emit_counters())
        outputs = (conform_to_schema(batch, self.output_schema).cast(schema) for batch in results)
        yield from _spool_outputs(outputs, schema, inputs, input_exhausted)


def _spool_outputs(
    outputs: Batches, schema: pa.Schema, inputs: Batches, input_exhausted: threading.Event
) -> Batches:
    """Buffer `outputs` on disk until all `inputs` have been read.

    A worker that writes while its receive buffer is full can deadlock a loopback TCP connection: Linux drops
    the packets that carry the acknowledgements.
    """
    directory = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    with tempfile.TemporaryFile(dir=directory if os.path.isdir(directory) else None) as file:
        with pa.ipc.new_stream(file, schema) as writer:
            while not input_exhausted.is_set() and (batch := next(outputs, None)) is not None:
                writer.write_batch(batch)
        for _ in inputs:  # A task may return without reading all of its input.
            pass
        file.seek(0)
        yield from pa.ipc.open_stream(file)
    yield from outputs


def _to_large_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_map(data_type):
        return pa.map_(_to_large_type(data_type.key_type), _to_large_type(data_type.item_type))
    if pa.types.is_list(data_type):
        return pa.list_(_to_large_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([child.with_type(_to_large_type(child.type)) for child in data_type])
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(data_type, data_type)


def read_splits(indices: Batches, splits: Sequence[SplitReader]) -> Batches:
    """The task that reads files with PyArrow. The only column of `indices` selects the `splits`."""
    for batch in indices:
        for index in batch.column(0).to_pylist():
            yield from splits[index]()


def take_batches(indices: Batches, shared_batches: Shared[list[pa.RecordBatch]]) -> Batches:
    """The task that loads the driver's batches into Spark. The only column of `indices` selects them."""
    return (shared_batches.get()[index] for batch in indices for index in batch.column(0).to_pylist())
