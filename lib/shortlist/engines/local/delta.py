"""Delta tables through the `deltalake` library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from shortlist.columnar.arrays import Batches
from shortlist.columnar.types import conform_to_schema, get_portable_type
from shortlist.dataflow.engine import Partition
from shortlist.errors import InputError, SparkRequiredError
from shortlist.storage.delta_log import DELTA_LOG
from shortlist.storage.filesets import DataFile, FileSet
from shortlist.storage.locations import Location

_PLAIN_READER_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_SUPPORTED_READER_FEATURES = _PLAIN_READER_FEATURES | {"columnMapping", "deletionVectors", "variantType"}
_PLAIN_WRITER_FEATURES = _PLAIN_READER_FEATURES | {"appendOnly", "invariants"}


def load_table(location: Location, version: int | None = None) -> Any:
    from deltalake import DeltaTable

    with _translate_delta_errors(location):
        table = DeltaTable(_uri(location), version)
        features = set(table.protocol().reader_features or ()) - _SUPPORTED_READER_FEATURES
    if features:
        raise SparkRequiredError(
            f"Only Spark can read the Delta table {location}, which uses {', '.join(sorted(features))}."
        )
    return table


def get_schema(table: Any) -> pa.Schema:
    return pa.schema((f.name, get_portable_type(f.type)) for f in pa.schema(table.schema().to_arrow()))


def get_plain_files(table: Any, location: Location, label: str) -> FileSet | None:
    """Return the table's Parquet files, or None if they need a Delta reader, as with deletion vectors."""
    protocol = table.protocol()
    actions = pa.table(table.get_add_actions(flatten=False))
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    if (
        protocol.min_reader_version == 2
        or not set(protocol.reader_features or ()) <= _PLAIN_READER_FEATURES
        or any(":/" in path or path.startswith("/") for path in paths)  # Absolute in a shallow clone.
    ):
        return None
    schema = get_schema(table)
    keys = table.metadata().partition_columns
    values = actions["partition"].to_pylist() if keys and paths else [{}] * len(paths)
    rows = sorted(zip(paths, actions["size_bytes"].to_pylist(), values, strict=True), key=lambda row: row[0])
    parts = [
        DataFile(location / path, size, None, value or dict.fromkeys(keys)) for path, size, value in rows
    ]
    return FileSet(location, label, parts, pa.schema(map(schema.field, keys)), schema)


def scan_table(table: Any, location: Location, schema: pa.Schema) -> Batches:
    with _translate_delta_errors(location):
        for batch in pa.RecordBatchReader.from_stream(table.scan(columns=schema.names)):
            yield conform_to_schema(batch, schema)


def require_writable(location: Location) -> None:
    _uri(location)
    if not (location / DELTA_LOG).list_children("0"):
        return
    protocol = load_table(location).protocol()
    features = set(protocol.writer_features or ()) - _PLAIN_WRITER_FEATURES
    if features or 2 < protocol.min_writer_version < 7:
        feature_names = ", ".join(sorted(features)) or f"writer version {protocol.min_writer_version}"
        raise SparkRequiredError(
            f"Only Spark can write the Delta table {location}, which uses {feature_names}."
        )


def write_table(location: Location, schema: pa.Schema, batches: Batches, **options: Any) -> None:
    from deltalake import write_deltalake

    uri = _uri(location)
    errors: list[Exception] = []

    def read_and_record_error() -> Batches:
        try:
            yield from batches
        except Exception as error:
            errors.append(error)
            raise

    try:
        write_deltalake(uri, pa.RecordBatchReader.from_batches(schema, read_and_record_error()), **options)
    except Exception as error:  # The library has no common base class, and wraps the errors of its input.
        raise errors[0] if errors else OSError(f"Cannot write the Delta table {location}: {error}") from None


def overwrite_table(
    location: Location, schema: pa.Schema, batches: Batches, partition: Partition | None, metadata: str
) -> None:
    from deltalake import CommitProperties

    options: dict[str, Any] = {"schema_mode": "overwrite"}
    if partition:
        column, value = partition
        options = {"partition_by": [column], "predicate": f"{column} = '{value}'"}
        schema = schema.append(pa.field(column, pa.date32()))
        batches = (batch.append_column(column, pa.repeat(value, len(batch))) for batch in batches)
    properties = CommitProperties(custom_metadata={"userMetadata": metadata})
    write_table(location, schema, batches, mode="overwrite", commit_properties=properties, **options)


def _uri(location: Location) -> str:
    if set(location.path) & set("[]|"):  # deltalake panics on these.
        raise SparkRequiredError(
            f"Only Spark can use a Delta table with [, ] or | in its path, as in {location}."
        )
    return ("file://" if location.is_local else location.prefix) + quote(location.path)


@contextmanager
def _translate_delta_errors(location: Location) -> Iterator[None]:
    from deltalake.exceptions import DeltaError, DeltaProtocolError

    try:
        yield
    except (DeltaError, pa.ArrowInvalid) as error:
        cause = str(error).splitlines()[0]
        # The library has no error class for a table feature that it lacks.
        if isinstance(error, DeltaProtocolError) or re.search(r"Unsupported|Feature '", cause):
            raise SparkRequiredError(f"Only Spark can read the Delta table {location}: {cause}.") from None
        raise InputError(f"Cannot read the Delta table {location}: {cause}") from None
