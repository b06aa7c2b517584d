"""Reads one data file as Arrow batches: Parquet, Arrow, NumPy, CSV or JSON Lines."""

import codecs
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shortlist.columnar.arrays import Batches, as_lists, make_list_array, with_columns
from shortlist.storage.formats.csv import profile_csv, read_csv
from shortlist.storage.formats.text_types import TEXT, ValueForms, classify_values
from shortlist.storage.locations import Location
from shortlist.storage.sql import connect

BATCH_ROW_COUNT = 16_384
_BATCH_VALUES = 1 << 21
_SUFFIXES = {
    "parquet": ("parquet", "parq", "pq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "npy": ("npy",),
    "csv": ("csv", "tsv", "txt"),
    "json": ("jsonl", "ndjson", "json"),
}
_MAGIC = {b"PAR1": "parquet", b"ARRO": "arrow", b"\x93NUM": "npy"}


class FileDescription(NamedTuple):
    format: str
    schema: pa.Schema
    row_count: int | None = None  # If known without reading them.
    row_group_sizes: tuple[int, ...] = ()  # Of each Parquet row group, which can be read by itself.
    footer: Any = None  # Parquet's metadata.
    layout: Any = None  # The `CsvLayout`.
    forms: Mapping[str, ValueForms] = {}  # Of a text file's string columns. The table assigns their types.

    def list_row_groups(self) -> Sequence[int | None]:
        """The values of `group` with which `read_file` covers the file."""
        return range(len(self.row_group_sizes)) if self.format == "parquet" else [None]


def infer_format_from_name(name: str) -> str | None:
    suffix = name.lower().removesuffix(".gz").removesuffix(".zst").rpartition(".")[2]
    return next((format for format, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def describe_file(file: Location, declared: pa.Schema | None = None) -> FileDescription:
    """A file's format and columns. JSON has the `declared` columns, if they are given.

    Raises `ValueError` or `OSError` if it is not a table.
    """
    with file.filesystem.open_input_file(file.path) as source:
        format = _MAGIC.get(source.read(4)) or infer_format_from_name(file.name)
        source.seek(0)
        if format == "parquet":
            return _describe_parquet(pq.ParquetFile(source))
        if format == "arrow":
            return FileDescription(format, _open_arrow(source).schema)
    if format == "npy":
        with _open_local_path(file) as path:
            array = np.load(path, mmap_mode="r")
            return FileDescription(format, _make_numbered_batch(array[:0], 0).schema, len(array))
    if format is None:
        raise ValueError("it is not Parquet, Arrow or .npy, nor named .csv, .tsv, .json or .jsonl")
    if format == "json":
        return _describe_json(file) if declared is None else FileDescription(format, declared)
    with _open_local_path(file) as path:
        layout, row_count, forms = profile_csv(path)
    schema = pa.schema(dict.fromkeys(layout.names, pa.string()))
    return FileDescription(format, schema, row_count, layout=layout, forms=forms)


def read_file(
    file: Location, description: FileDescription, columns: list[str], group: int | None = None
) -> Batches:
    """Read `columns` in batches of bounded size. `group` selects one Parquet row group."""
    if description.format == "csv":
        with _open_local_path(file) as path:
            for batch in read_csv(path, description.layout, columns):
                yield from split_batch(batch)
    elif description.format == "json":
        yield from _read_json(file, pa.schema(map(description.schema.field, columns)))
    elif description.format == "npy":
        with _open_local_path(file) as path:
            array = np.load(path, mmap_mode="r")
            size = _compute_batch_size(array[:1].size)
            for start in range(0, len(array), size):
                yield _make_numbered_batch(array[start : start + size], start).select(columns)
    else:
        with file.filesystem.open_input_file(file.path) as source:
            if description.format == "parquet":
                yield from _read_parquet(source, description, columns, group)
                return
            reader = _open_arrow(source)
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                yield from split_batch(batch.select(columns))


def split_batch(batch: pa.RecordBatch) -> Batches:
    size = _compute_batch_size(batch.nbytes / 4 / max(len(batch), 1))
    return (batch[start : start + size] for start in range(0, len(batch), size))


def _compute_batch_size(values_per_row: float) -> int:
    """The rows per batch. Narrow tables, such as interaction tables, get more."""
    max_rows = BATCH_ROW_COUNT if values_per_row > 6 else 16 * BATCH_ROW_COUNT
    return int(np.clip(_BATCH_VALUES / max(values_per_row, 1), 256, max_rows))


def _describe_parquet(file: pq.ParquetFile) -> FileDescription:
    footer = file.metadata
    schema = file.schema_arrow
    for column in file.schema:  # Spark's timestamps are instants, though this old type does not say so.
        if column.physical_type == "INT96" and column.path in schema.names:
            field = pa.field(column.path, pa.timestamp("us", "UTC"))
            schema = schema.set(schema.get_field_index(column.path), field)
    # Some writers leave the footer's own row count at 0.
    group_rows = tuple(footer.row_group(index).num_rows for index in range(footer.num_row_groups))
    if index := _find_range_index(schema, sum(group_rows)):
        schema = schema.append(pa.field(index["name"], pa.int64()))
    return FileDescription("parquet", schema, sum(group_rows), group_rows, footer)


def _find_range_index(schema: pa.Schema, rows: int) -> dict[str, Any] | None:
    """A named index of consecutive numbers, which pandas keeps only in the metadata."""
    indexes = json.loads((schema.metadata or {}).get(b"pandas", b"{}")).get("index_columns", [])
    ranges = (index for index in indexes if isinstance(index, dict) and index.get("name"))
    return next((r for r in ranges if len(range(r["start"], r["stop"], r["step"])) == rows), None)


def _read_parquet(
    source: pa.NativeFile, description: FileDescription, columns: list[str], group: int | None
) -> Batches:
    # Without a buffer, a whole column chunk is read at once, and one row group may hold gigabytes.
    file = pq.ParquetFile(
        source,
        metadata=description.footer,
        buffer_size=1 << 20,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Nanoseconds overflow after the year 2262.
    )
    stored = [name for name in columns if name in file.schema_arrow.names]
    index = (
        _find_range_index(file.schema_arrow, sum(description.row_group_sizes)) if stored != columns else None
    )
    for number in range(file.num_row_groups) if group is None else [group]:
        chunks = file.metadata.row_group(number)
        row = sum(description.row_group_sizes[:number])
        column_chunks = (chunks.column(n) for n in range(chunks.num_columns))
        values = sum(c.num_values for c in column_chunks if c.path_in_schema.startswith(tuple(stored)))
        size = _compute_batch_size(values / max(chunks.num_rows, 1))
        size = math.ceil(chunks.num_rows / max(round(chunks.num_rows / size), 1)) or 1  # Equal batches.
        for batch in file.iter_batches(size, [number], stored, use_threads=False):
            if index:
                numbers = index["start"] + index["step"] * np.arange(row, row := row + len(batch))
                batch = with_columns(batch, **{index["name"]: numbers})
            yield batch


def _open_arrow(source: pa.NativeFile) -> Any:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def _make_numbered_batch(array: np.ndarray, first_row: int) -> pa.RecordBatch:
    """The rows of `array`, (n, d) or (n, m, d), with ids that count from `first_row`."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiu":
        raise ValueError(
            f"it holds {array.dtype} in {array.ndim} dimensions, not a row of numbers for each id"
        )
    vectors = as_lists(array.astype(array.dtype.newbyteorder("="), order="C").reshape(-1, array.shape[-1]))
    if array.ndim == 3:
        vectors = make_list_array(np.full(len(array), array.shape[1]), vectors)
    return pa.record_batch({"row_number": np.arange(first_row, first_row + len(array)), "vector": vectors})


@contextmanager
def _open_local_path(file: Location) -> Iterator[str]:
    """A local path to the file's bytes, without the characters that DuckDB treats as wildcards."""
    if file.is_local and not set(file.path) & set("*?["):
        yield file.path
        return
    suffix = "." + file.name.rpartition(".")[2]
    with tempfile.NamedTemporaryFile(suffix=suffix if suffix[1:].isalnum() else "") as copy:
        with file.filesystem.open_input_stream(file.path, compression=None) as source:
            shutil.copyfileobj(source, copy)
        copy.flush()
        yield copy.name


@contextmanager
def _open_json(file: Location) -> Iterator[tuple[Any, str]]:
    """A DuckDB connection, and the path by which it reads the file."""
    import duckdb

    with _open_local_path(file) as path, connect() as database:
        try:
            with pa.input_stream(path) as source:
                has_byte_order_mark = source.read(3) == codecs.BOM_UTF8
                if has_byte_order_mark:  # DuckDB rejects it.
                    with tempfile.NamedTemporaryFile() as copy:
                        shutil.copyfileobj(source, copy)
                        copy.flush()
                        yield database, copy.name
                    return
            yield database, path
        except (duckdb.Error, OSError) as error:
            lines = str(error).replace(path, file.name).splitlines()
            causes = [line[:200].rstrip(". ") for line in lines if re.search("Error|unicode", line)] or lines
            raise ValueError(
                f"{'. '.join(causes[:2])}. JSON Lines must be UTF-8, and have one record in each line"
            ) from None


def _describe_json(file: Location) -> FileDescription:
    # Without the thresholds, a record with a key for each of many dimensions becomes one map.
    options = {"sample_size": -1, "map_inference_threshold": -1, "field_appearance_threshold": 0.0}
    with _open_json(file) as (database, path):
        relation = database.read_json(path, hive_partitioning=False, **options)
        inferred = relation.limit(0).to_arrow_table().schema
    schema = pa.schema((field.name, _restore_strings(field.type)) for field in inferred)
    # JSON has no dates, so ISO strings stand for them. Other strings stay text, even if they are numeric.
    forms = {field.name: TEXT for field in inferred if field.type == pa.string()}
    temporal_schema = pa.schema((f.name, pa.string()) for f in inferred if pa.types.is_temporal(f.type))
    for batch in _read_json(file, temporal_schema) if temporal_schema else ():
        for name in temporal_schema.names:
            forms[name] = forms.get(name, frozenset()) | classify_values(batch[name])
    return FileDescription("json", schema, forms=forms)


def _restore_strings(data_type: pa.DataType) -> pa.DataType:
    """Replace the temporal types that DuckDB infers for JSON strings."""
    if pa.types.is_list(data_type):
        return pa.list_(_restore_strings(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _restore_strings(field.type)) for field in data_type])
    return pa.string() if pa.types.is_temporal(data_type) else data_type


def _read_json(file: Location, schema: pa.Schema) -> Batches:
    with _open_json(file) as (database, path):
        types = map(str, database.from_arrow(schema.empty_table()).types)
        columns = dict(zip(schema.names, types, strict=True))
        relation = database.read_json(path, columns=columns, hive_partitioning=False)
        yield from relation.to_arrow_reader(BATCH_ROW_COUNT)
