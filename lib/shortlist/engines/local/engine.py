"""The local engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import pyarrow as pa
from pyarrow import fs

from shortlist.dataflow.engine import Partition, Resources
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import InProcessShared, Shared
from shortlist.engines.local import delta
from shortlist.engines.local.frame import LocalFrame
from shortlist.errors import InputError, SparkRequiredError
from shortlist.limits import count_usable_cores, get_memory_budget
from shortlist.storage.filesets import FileSet, read_data_file
from shortlist.storage.locations import Location, get_scheme
from shortlist.storage.sql import install_sigterm_handler

T = TypeVar("T")


class LocalEngine:
    """Implements `dataflow.engine.Engine`."""

    name = "local"

    def __init__(self, threads: int | None = None) -> None:
        install_sigterm_handler()  # DuckDB is used from worker threads, which cannot install it.
        threads = threads or count_usable_cores()
        budget = get_memory_budget()
        self.resources = Resources(
            threads, threads, budget.index_bytes, "half of the memory budget", budget.table_bytes, 0
        )

    def resolve_location(self, address: str) -> Location:
        scheme = get_scheme(address)
        if scheme in ("", "file"):
            return Location.local(address)
        if scheme not in ("s3", "s3a"):
            raise SparkRequiredError(f"Only Spark reads {scheme}: paths, such as {address}.")
        path = address.partition("://")[2].rstrip("/")
        try:
            filesystem = fs.FileSystem.from_uri(f"s3://{path.partition('/')[0]}")[0]
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot use the path {address!r}: {error}. Check it, and the AWS_ variables."
            ) from None
        return Location("s3://", path, filesystem)

    def read_files(self, files: FileSet, columns: Sequence[str]) -> LocalFrame:
        schema = files.project_schema(columns)
        readers = [
            partial(read_data_file, part, description, schema, files.label, group)
            for part, description in files.file_descriptions
            for group in description.list_row_groups()
        ]
        return LocalFrame.from_partitions(readers, schema, self.resources.threads, files.row_count)

    def open_delta(self, location: Location, version: int, label: str) -> Table:
        table = delta.load_table(location, version)
        if (files := delta.get_plain_files(table, location, label)) is not None:
            return Table.from_files(self, files)
        schema = delta.get_schema(table)

        def read_columns(columns: list[str]) -> LocalFrame:
            projection = pa.schema(map(schema.field, columns))
            reader = partial(delta.scan_table, table, location, projection)
            return LocalFrame(projection, [reader], self.resources.threads)

        return Table(label, lambda: schema, read_columns)

    def open_catalog_table(self, address: str, as_of: datetime | None, label: str) -> NoReturn:
        raise SparkRequiredError(f"Only Spark has a catalog, for {address}.")

    def require_delta(self, table: Location) -> None:
        delta.require_writable(table)

    def commit_delta(self, rows: Frame, table: Location, partition: Partition | None, metadata: str) -> None:
        delta.overwrite_table(table, rows.schema, rows.stream(), partition, metadata)

    def create_frame(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> LocalFrame:
        return LocalFrame.from_batches(list(batches), schema, self.resources.threads)

    def persist(self, frame: Frame) -> Frame:
        return cast(LocalFrame, frame).materialize()[0]

    def share(self, value: T) -> Shared[T]:
        return InProcessShared(value)

    def resource_scope(self) -> AbstractContextManager[None]:
        return nullcontext()

    def retain_shared(self, shared: Shared[Any], referent: object) -> None:
        pass

    def get_task_progress(self) -> tuple[int, int]:
        return 0, 0
